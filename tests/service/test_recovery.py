"""Stepping down from pinned RAM and from the expert cache, on llama.cpp's real CUDA code."""

import os
import signal
from dataclasses import replace

import pytest

from fitroom.core.errors import FitroomError
from fitroom.core.server import Phase
from fitroom.core.task import Task
from fitroom.engines.llama_cpp.calibration import load_calibration
from fitroom.launch.server import Overrides
from tests.fixtures.serving import SMALL_CARD, prepare_launch, small_options, until

CACHE = {"n_cpu_moe": 999, "moe_cache_mib": 32, "load_mode": "none"}


@pytest.fixture
def cached(workspace, cards, cuda_server, tiny):
    """A launch with the cache on pinned RAM, in which only `by_hand` is the user's choice."""
    cards(SMALL_CARD)

    def make(*by_hand):
        given = small_options(cuda_server, mtp=0, **CACHE)
        launch = prepare_launch(workspace, tiny, given, Task())
        automatic = dict.fromkeys(CACHE.keys() - {*by_hand})
        return replace(launch, options=replace(launch.options, **automatic))

    return make


def remembered(workspace, launch):
    known = load_calibration(workspace, launch.machine, launch.engine)
    return known.pinning_fails, len(known.cache_refused)


def crash(server):
    pid = server.state.value.pid
    os.kill(pid, signal.SIGSEGV)
    until(lambda: server.state.value.restarts)
    return until(lambda: (now := server.state.value).phase in (Phase.READY, Phase.FAILED) and now)


def test_where_pinning_fails_in_silence_it_maps_the_file_and_remembers(
    runtime, workspace, cached, monkeypatch
):
    monkeypatch.setenv("SIMGPU_PINNED_MIB", "1")
    state = runtime.pool.server.start(launch := cached(), Task(), Overrides(0))
    assert state.phase is Phase.READY and state.launch.plan.options.load_mode == "mmap"
    assert "could not pin" in state.notices[-1] and "none → mmap" in state.notices[-1]
    assert remembered(workspace, launch) == (True, 0)


def test_a_load_mode_of_the_user_s_is_kept_though_pinning_fails(runtime, cached, monkeypatch):
    monkeypatch.setenv("SIMGPU_PINNED_MIB", "1")
    state = runtime.pool.server.start(launch := cached("load_mode"), Task(), Overrides(0))
    assert state.launch is launch and runtime.pool.server.activity().page_locked is False


def test_after_a_crash_it_runs_without_the_cache_and_remembers(runtime, workspace, cached):
    server = runtime.pool.server
    first = server.start(launch := cached(), Task(), Overrides(0))
    assert server.activity().page_locked
    state = crash(server)
    assert state.endpoint == first.endpoint and "--moe-cache-mib" not in state.argv
    assert state.launch.plan.context == launch.plan.context
    assert remembered(workspace, launch) == (False, 1)


def test_a_cache_of_the_user_s_is_not_taken_off_unasked(runtime, workspace, cached):
    runtime.pool.server.start(launch := cached("moe_cache_mib"), Task(), Overrides(0))
    failure = crash(runtime.pool.server).failure
    assert isinstance(failure, FitroomError) and "what you set (expert cache" in failure.message
    assert remembered(workspace, launch) == (False, 0)
