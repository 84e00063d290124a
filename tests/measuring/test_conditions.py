import subprocess
import sys
from itertools import chain, repeat
from types import SimpleNamespace

import psutil
import pytest

from fitroom.core.gauges import GpuReading, Readings
from fitroom.core.task import Task
from fitroom.hardware import other_load
from fitroom.hardware.other_load import IGNORE_LOAD, OtherLoad
from fitroom.measuring.conditions import Conditions, watched_conditions


@pytest.fixture
def idle(monkeypatch):
    """A computer on mains power whose only work is ours, however busy the real one is."""
    monkeypatch.delenv(IGNORE_LOAD)
    monkeypatch.setattr(psutil, "sensors_battery", lambda: None, raising=False)
    card_reports(monkeypatch, repeat(0))
    monkeypatch.setattr(other_load, "_total_seconds", lambda: 0.0)


def card_reports(monkeypatch, loads):
    def read(_):
        return Readings(1, 0, 0, (GpuReading("CUDA0", "RTX 3060", 1, load_percent=next(loads)),))

    monkeypatch.setattr(other_load, "read_hardware", read)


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


def test_a_game_that_starts_during_a_measurement_is_noticed(idle, monkeypatch):
    card_reports(monkeypatch, chain([0], repeat(80)))
    monkeypatch.setattr(other_load, "_FADE_S", 0.1)
    trusted, told = judged()
    assert not trusted and len(told) == 1 and "graphics card" in told[0]


def test_the_fading_load_of_our_own_engine_is_no_disturbance(idle, monkeypatch):
    card_reports(monkeypatch, chain([0, 99, 60], repeat(2)))
    assert judged() == (True, [])


def test_load_between_two_trials_is_remembered_at_the_end(idle, monkeypatch):
    busy = iter([False, True])
    monkeypatch.setattr(other_load, "is_gpu_busy", lambda _: next(busy, False))
    with watched_conditions(Task()) as conditions:
        conditions.check()
        assert conditions.disturbance() == other_load.GPU_BUSY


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
