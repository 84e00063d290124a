"""Two hundred random faults, in rounds of a few, each round on a file of its own."""

import errno
import random
import subprocess
import sys
from collections import Counter
from contextlib import suppress

from fitroom.core.errors import FitroomError
from fitroom.core.task import Task
from fitroom.net import download as transfer
from fitroom.net.download import Source, download
from fitroom.net.partial import Partial
from fitroom.net.retry import RetryPolicy
from tests.rig.hub import Fault

SIZE = 400_000
ROUNDS, FAULTS_A_ROUND = 40, 5
WEIGHTS = {
    "drop": 5,
    "stall": 2,
    "status": 4,
    "page": 1,
    "ignore_range": 2,
    "early_range": 1,
    "late_range": 1,
    "corrupt": 2,
    "kill": 2,
    "full_disk": 3,
}
CHILD = """
import pathlib, sys
from fitroom.core.task import Task
from fitroom.net.download import Source, download
download(Source(sys.argv[1], int(sys.argv[2]), sys.argv[3]), pathlib.Path(sys.argv[4]), Task())
"""


def killed_midway(hub, source, target, after):
    hub.stalled.clear()
    hub.faults.append(Fault("stall", after))
    arguments = map(str, (source.url, source.size_bytes, source.sha256, target))
    with subprocess.Popen([sys.executable, "-c", CHILD, *arguments]) as child:
        while not hub.stalled.wait(0.05):
            assert child.poll() is None
        child.kill()


def on_a_filling_disk(source, target, room, monkeypatch):
    write = transfer._write

    def fill(file, position, chunk):
        nonlocal room
        write(file, position, chunk[:room])
        if (room := room - len(chunk)) < 0:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(transfer, "_write", fill)
        attempt(source, target)


def attempt(source, target, stall_s=30):
    with suppress(FitroomError):  # any other exception fails the test
        download(source, target, Task(), policy=RetryPolicy(waits_s=(), stall_s=stall_s))


def inject(kind, rng, hub, source, target, monkeypatch):
    after = rng.randrange(1, SIZE // (FAULTS_A_ROUND + 1))
    if kind == "kill":
        killed_midway(hub, source, target, after)
    elif kind == "full_disk":
        on_a_filling_disk(source, target, after, monkeypatch)
    else:
        status = rng.choice([204, 206, 400, 401, 403, 404, 416, 429, 500, 502, 503])
        hub.faults.append(Fault(kind, after, status))
        if kind == "corrupt":  # or else the same run would mend it before any other fault came
            hub.faults.append(Fault("status"))
        attempt(source, target, 0.1 if kind == "stall" else 30)
        while kind == "stall" and hub.faults and not target.exists():  # a busy machine stalls too
            attempt(source, target, 0.5)
    hub.faults.clear()


def test_no_fault_leaves_a_wrong_file_and_none_costs_the_good_part(hub, tmp_path, monkeypatch):
    rng, injected, resumed = random.Random(2026), Counter(), Counter()
    for number in range(ROUNDS):
        content, target = rng.randbytes(SIZE), tmp_path / f"{number}.gguf"
        file = hub.add("o/r", target.name, content)
        source = Source(hub.address("o/r", target.name), SIZE, file.sha256)
        for kind in rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=FAULTS_A_ROUND):
            target.unlink(missing_ok=True)  # where a fault did no harm, the next starts anew
            before = Partial(target).size_bytes
            inject(kind, rng, hub, source, target, monkeypatch)
            injected[kind] += 1
            if target.exists():
                assert target.read_bytes() == content
            else:
                assert Partial(target).size_bytes >= before
        kept = Partial(target).path.read_bytes() if Partial(target).path.exists() else b""
        had_file, asked = target.exists(), len(hub.requests)
        assert download(source, target, Task()) == file.sha256
        assert target.read_bytes() == content
        ranges = [r.headers.get("Range") for r in hub.requests[asked:] if r.server == "storage"]
        if kept and content.startswith(kept):
            assert ranges == ([] if len(kept) == SIZE else [f"bytes={len(kept)}-"])
            resumed["intact"] += 1
        elif kept:  # one checksum cannot say where the damage is, so that is searched for
            assert len(ranges) <= 16
            resumed["damaged"] += 1
        assert not (had_file and ranges)
    assert injected.total() == 200
    assert min(injected[kind] for kind in WEIGHTS) >= 5
    assert resumed["intact"] >= 15
    assert resumed["damaged"] >= 3
