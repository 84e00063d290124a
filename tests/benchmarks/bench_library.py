"""Download speed beside curl's, memory at ten times the size, and listing a large library.

Parts: speed, memory, listing, scaling. The memory part needs 41 GB of free disk.
"""

import gc
import hashlib
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import time

import psutil

from fitroom.core.task import Task
from fitroom.core.units import MIB
from fitroom.models.library.collection import list_library
from fitroom.models.library.index import Index
from fitroom.storage.workspace import Workspace
from tests.rig.holes import extend
from tests.rig.hub import LoopbackHub
from tests.rig.small_models import model_file, projector_file

SIZE_BYTES = 4_000_000_000
ROUNDS = 2
FILES = 500
REPO, NAME = "bench/Zeros-GGUF", "Zeros-Q8_0.gguf"


def publish(hub, folder, size_bytes):
    """A sparse file, so that the server reads no disk. The client writes every byte."""
    path = model_file(folder / f"{size_bytes}.gguf")
    extend(path, size_bytes)
    with path.open("rb") as file:
        digest = hashlib.sha256(file.read(MIB))
    zeros = bytes(MIB)
    for start in range(MIB, size_bytes, MIB):
        digest.update(zeros[: size_bytes - start])
    return hub.add(REPO, NAME, path, digest.hexdigest())


def pull(hub, folder):
    """The whole `fitroom pull`, from its start to its exit: seconds, and its peak memory."""
    home = folder / "puller"
    env = os.environ | {"HF_ENDPOINT": hub.url, "FITROOM_HOME": str(home), "NO_PROXY": "127.0.0.1"}
    command = [sys.executable, "-m", "fitroom", "pull", REPO]
    began, peak_bytes = time.perf_counter(), 0
    with psutil.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
        while child.poll() is None:
            peak_bytes = max(peak_bytes, child.memory_info().rss)
            time.sleep(0.02)
        assert child.returncode == 0, child.stderr.read()
    seconds = time.perf_counter() - began
    shutil.rmtree(home)
    return seconds, peak_bytes / MIB


def curl(hub, folder, sha256, hasher):
    target = folder / "curled"
    fetch = f"curl -sSL --noproxy 127.0.0.1 {hub.address(REPO, NAME)}"
    began = time.perf_counter()
    printed = subprocess.check_output(
        f"{fetch} | tee {shlex.quote(str(target))} | {hasher}", shell=True, text=True
    )
    seconds = time.perf_counter() - began
    assert sha256 in printed
    target.unlink()
    return seconds


def speed(folder):
    with LoopbackHub() as hub:
        sha256 = publish(hub, folder, SIZE_BYTES).sha256
        ways = {
            "curl_sha256sum": lambda: curl(hub, folder, sha256, "sha256sum"),
            # Many builds of sha256sum lack the processor's SHA instructions, which OpenSSL uses.
            "curl_openssl": lambda: curl(hub, folder, sha256, "openssl sha256"),
            "fitroom": lambda: pull(hub, folder)[0],
        }
        mb_s = {name: [] for name in ways}
        for _ in range(ROUNDS):
            for name, seconds in ways.items():
                mb_s[name].append(round(SIZE_BYTES / seconds() / 1e6))
                print(f"{name}: {mb_s[name][-1]} MB/s", file=sys.stderr)
    *theirs, ours = map(statistics.median, mb_s.values())
    return {
        "size_gb": SIZE_BYTES / 1e9,
        "mb_s": mb_s,
        "ratio_to_sha256sum": round(ours / theirs[0], 2),
        "ratio_to_openssl": round(ours / theirs[1], 2),
        "target": "at least 0.8 of sha256sum's",
    }


def memory(folder):
    rows = []
    for size_bytes in (SIZE_BYTES, 10 * SIZE_BYTES):
        with LoopbackHub() as hub:
            publish(hub, folder, size_bytes)
            seconds, peak_mib = pull(hub, folder)
        mb_s = round(size_bytes / seconds / 1e6)
        rows.append({"size_gb": size_bytes / 1e9, "peak_mib": round(peak_mib, 1), "mb_s": mb_s})
    return rows


def listing(folder):
    workspace = Workspace.default()
    for number in range(FILES):
        family, place = divmod(number, 5)
        model_store, name = (
            workspace.models_folder() / "maker" / f"model-{family}",
            f"Model {family:03}",
        )
        if place:
            model_file(model_store / f"Model-{family}-Q{place + 1}_K.gguf", name)
        else:
            projector_file(model_store / "mmproj-F16.gguf", name)

    def seconds(work):
        began = time.perf_counter()
        work()
        return round(time.perf_counter() - began, 3)

    def list_all():
        entries = list_library(workspace, Task()).entries
        assert sum(entry.sees_images for entry in entries) == FILES * 4 // 5

    command = [sys.executable, "-m", "fitroom", "models", "--json"]
    return {
        "files": FILES,
        "first_s": seconds(list_all),
        "cached_s": statistics.median(seconds(list_all) for _ in range(5)),
        "whole_command_s": statistics.median(
            seconds(lambda: subprocess.check_output(command)) for _ in range(5)
        ),
        "target": "at most 0.5 s from the cache",
    }


def scaling(folder):
    """Each model has a projector of its own, and all are of one width. In processor time."""
    workspaces = {count: Workspace(folder / f"{count} models") for count in (500, 5000)}
    for count, workspace in workspaces.items():
        for number in range(count):
            place, name = workspace.models_folder() / f"model-{number}", f"Model {number:04}"
            model_file(place / f"Model-{number}-Q4_K.gguf", name)
            projector_file(place / "mmproj-F16.gguf", name)

    def seconds(count):
        gc.collect()
        began = time.process_time()
        entries = list_library(workspaces[count], Task()).entries
        spent = time.process_time() - began
        assert sum(e.model.projector.path.parent == e.path.parent for e in entries) == count
        return spent

    def first_seconds(count):
        index = Index(workspaces[count].database)
        index.change_files(drop=index.files())
        return seconds(count)

    def compared(timer):
        rounds = [[timer(count) for count in workspaces] for _ in range(5)]
        small, large = map(statistics.median, zip(*rounds, strict=True))
        return {
            "500_s": round(small, 3),
            "5000_s": round(large, 3),
            "ratio": round(large / small, 1),
        }

    list_library(Workspace(folder / "no models"), Task())  # imports are not part of either
    return {
        "first": compared(first_seconds),
        "cached": compared(seconds),
        "target": "a ratio of at most 12",
    }


def measure(folder, only):
    for name in ("HOME", "USERPROFILE"):  # leave out the models of whoever runs this
        os.environ[name] = str(folder / "user")
    parts = {"speed": speed, "memory": memory, "listing": listing, "scaling": scaling}
    return {name: part(folder) for name, part in parts.items() if only in (None, name)}
