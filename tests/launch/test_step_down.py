"""After a shortage, a plan with an expert cache moves one step towards the static placement."""

import pytest

from fitroom.core.errors import FitroomError
from fitroom.core.task import Task
from fitroom.engines.snapshot import Snapshot
from fitroom.launch.recovery import step_down
from fitroom.launch.request import Request
from fitroom.launch.resolve import plan_launch, resolve
from fitroom.planning.devices import with_ids
from tests.rig.planning import usual_pc


@pytest.mark.parametrize("code", ["out_of_ram", "out_of_gpu_memory"])
def test_a_shortage_makes_the_cache_smaller_and_does_not_end_it(workspace, rig, code):
    pc = with_ids(usual_pc(26_000))
    request = Request(str(rig.standin("35b-a3b")))
    launch = plan_launch(resolve(Snapshot(workspace, described=pc), request, Task()))
    failure = FitroomError(code, "Memory ran out.")
    smaller, words = step_down(workspace, launch, failure, Task(), lambda _: launch.machine)
    assert 0 < smaller.plan.options.moe_cache_mib < launch.plan.options.moe_cache_mib
    assert "expert cache" in words
    if code == "out_of_ram":
        assert smaller.plan.options.n_cpu_moe < launch.plan.options.n_cpu_moe
