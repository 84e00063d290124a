import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from fitroom.domain.task import Task
from fitroom.hardware import other_load
from fitroom.hardware.other_load import IGNORE_LOAD, OtherLoad
from fitroom.measuring.conditions import Conditions, watched_conditions


@pytest.fixture
def idle(monkeypatch):
    """A computer on mains power whose only work is ours, however busy the real one is."""
    monkeypatch.delenv(IGNORE_LOAD)
    monkeypatch.setattr(psutil, "sensors_battery", lambda: None, raising=False)
    monkeypatch.setattr(other_load, "is_gpu_busy", lambda _: False)
    monkeypatch.setattr(other_load, "_total_seconds", lambda: 0.0)


def judged():
    told = []
    with watched_conditions(Task(tell=told.append)) as conditions:
        return conditions.deserve_trust(), told


def test_an_idle_computer_is_trusted_in_silence(idle):
    assert judged() == (True, [])


def test_a_long_idle_start_does_not_hide_load_during_a_later_result(idle):
    load = OtherLoad()
    conditions, trusted = Conditions(Task(), load), []
    for samples in ([False] * 1000, [True] * 100, [False] * 100):
        load._busy += samples
        trusted.append(conditions.deserve_trust())
    assert trusted == [True, False, True]


def test_the_work_of_our_own_engine_is_counted_as_ours():
    spin = "import time\nwhile time.process_time() < 0.2: pass\nprint(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    before = other_load._own_seconds()
    with subprocess.Popen([sys.executable, "-c", spin], **pipes) as child:
        child.stdout.readline()
        during = other_load._own_seconds()
    assert sum(seconds for pid, seconds in during.items() if pid not in before) > 0.15


@pytest.mark.parametrize("cause", ["processor", "graphics card", "battery"])
def test_a_disturbance_is_named_before_and_after(idle, monkeypatch, cause):
    seconds = iter(range(0, 10**9, 10**4))
    module, name, reading = {
        "processor": (other_load, "_total_seconds", lambda: next(seconds)),
        "graphics card": (other_load, "is_gpu_busy", lambda _: True),
        "battery": (psutil, "sensors_battery", lambda: SimpleNamespace(power_plugged=False)),
    }[cause]
    monkeypatch.setattr(module, name, reading)
    trusted, told = judged()
    assert not trusted and len(told) == 2 and all(cause in notice for notice in told)
