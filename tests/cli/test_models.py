import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rig.hub import Fault
from tests.rig.small_models import model_file

REPO = "Maker/Pebble-GGUF"
REF = f"{REPO}:Q4_0"
PULL = [sys.executable, "-m", "fitroom", "pull", REF, "--json"]


def test_a_pull_killed_halfway_is_listed_as_partial_and_resumes(fitroom, hub, publish, workspace):
    original = publish(REPO, "Pebble-Q4_0.gguf", rows=3000)
    half = original.stat().st_size // 2
    hub.faults.append(Fault("stall", half))
    part = workspace.models_folder() / REPO / "Pebble-Q4_0.gguf.part"
    with subprocess.Popen(PULL, stderr=subprocess.DEVNULL) as process:
        while not (part.exists() and part.stat().st_size == half):
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.02)
        process.kill()
    (row,) = fitroom("models", "--json").json["models"]
    assert (row["model"], row["status"], row["done_bytes"]) == (REF, "partial", half)
    path = Path(fitroom("pull", REF, "--json").json["path"])
    assert "张 三" in path.parts
    assert (path.read_bytes(), hub.bytes_served) == (original.read_bytes(), 2 * half)


def test_two_processes_fetch_a_file_once(hub, publish):
    original = publish(REPO, "Pebble-Q4_0.gguf", rows=30_000)
    both = [subprocess.Popen(PULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) for _ in "ab"]
    first, second = (process.communicate()[0] for process in both)
    assert ([process.returncode for process in both], first) == ([0, 0], second)
    assert hub.bytes_served == original.stat().st_size


@pytest.mark.skipif(os.name != "posix", reason="needs ulimit")
def test_a_disk_that_stops_taking_bytes_pauses_the_download(fitroom, hub, publish):
    publish(REPO, "Pebble-Q4_0.gguf", rows=60_000)
    limited = ["sh", "-c", 'ulimit -f 2000; exec "$@"', "sh", *PULL]
    done = subprocess.run(limited, capture_output=True, text=True)
    assert (done.returncode, '"disk_full"' in done.stdout) == (1, True)
    shown = fitroom("models").stdout
    assert all(words in shown for words in (REF, "partial", "is full"))
    fitroom("models", "delete", REF, "--yes")
    assert fitroom("models", "list", "--json").json["used_bytes"] == 0


def test_models_are_added_verified_moved_and_deleted(fitroom, publish, tmp_path):
    publish(REPO, "Pebble-Q4_0.gguf")
    assert fitroom("models", "search", "pebble").stdout.split() == [REPO]
    fitroom("pull", REF)
    mine = model_file(tmp_path / "mine" / "Rock-Q8_0.gguf")
    rows = fitroom("models", "--json", "add", mine.parent).json["models"]
    assert [(row["model"], row["owner"]) for row in rows] == [
        (REF, "Fitroom"),
        (str(mine), "Added"),
    ]
    fitroom("models", "move", tmp_path / "new")
    assert fitroom("models", "verify", REF.lower(), "--json").json["verified"]
    assert fitroom("models", "delete", REF, "--json", status=1).json["error"]["code"] == (
        "confirm_delete"
    )
    assert fitroom("models", "delete", REF, "--yes", "--json").json["deleted"]
    fitroom("models", "forget", mine.parent)
    assert (mine.exists(), "No models yet" in fitroom("models").stdout) == (True, True)
