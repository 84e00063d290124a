"""After a shortage, a plan with an expert cache moves to a split that needs less."""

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
def test_a_shortage_gives_another_split_and_does_not_end_the_cache(workspace, rig, code):
    pc = with_ids(usual_pc(26_000))
    request = Request(str(rig.standin("35b-a3b")))
    launch = plan_launch(resolve(Snapshot(workspace, described=pc), request, Task()))
    failure = FitroomError(code, "Memory ran out.")
    smaller, words = step_down(workspace, launch, failure, Task(), lambda _: launch.machine)
    assert smaller.plan.options.moe_cache_mib
    assert "expert cache" in words
    if code == "out_of_ram":
        assert smaller.plan.options.n_cpu_moe < launch.plan.options.n_cpu_moe
    else:
        assert smaller.plan.devices[0].used_mib < 0.91 * launch.plan.devices[0].used_mib
