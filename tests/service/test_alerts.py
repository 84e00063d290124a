from dataclasses import replace

import pytest

from fitroom.core.engine import Capabilities, Engine
from fitroom.core.errors import Fix
from fitroom.core.model import Model
from fitroom.core.options import LaunchOptions
from fitroom.core.plan import DeviceUse, Plan, Verdict
from fitroom.core.server import Activity, Launch
from fitroom.engines.llama_cpp.identity import NAME, TRAITS
from fitroom.hardware.machine import load_machine
from fitroom.service.alerts import Symptoms, alerts

CARD = DeviceUse("CUDA0", "RTX 3060", 9857, 11169)
PLAN = Plan(
    verdict=Verdict.SPLIT,
    options=LaunchOptions(context=32768, mtp=2, n_cpu_moe=23),
    devices=(CARD,),
    decode_tps=45,
    decode_tps_range=(35, 56),
)
PLAIN = replace(PLAN, options=replace(PLAN.options, mtp=0), decode_tps=40, measured=True)
ENGINE = Engine(name="b11669", kind=NAME, traits=TRAITS)
LAUNCH = Launch(
    model=Model("m", "m", "Q4", ()),
    options=LaunchOptions(),
    engine=ENGINE,
    machine=load_machine("rtx-3060"),
    plan=PLAN,
    plan_without_mtp=PLAIN,
)
GOOD = Activity(tokens=500, draft_tokens=400, draft_accepted=320, on_gpu=True)


def codes(activity=GOOD, launch=LAUNCH, tps=45, **more):
    return [alert.code for alert in alerts(Symptoms(launch, activity, tps, **more))]


def test_a_healthy_server_and_a_new_one_raise_nothing():
    assert codes() == codes(Activity(), tps=None) == []


def test_a_tenth_of_the_speed_is_a_probable_spill():
    (alert,) = alerts(Symptoms(LAUNCH, GOOD, 4.5))
    assert "spilled into shared memory" in alert.text
    assert alert.fix is Fix.REPLAN


@pytest.mark.parametrize(
    ("more", "code"),
    [
        ({"throttled": True}, "throttled"),
        ({"swapped_mib": 2000}, "swapping"),
        ({"launch": replace(LAUNCH, plan=replace(PLAN, devices=()))}, "slow"),
    ],
)
def test_slowness_is_put_down_to_what_the_readings_show(more, code):
    assert codes(tps=4.5, **more) == [code]


def test_a_deep_context_is_allowed_to_be_slower():
    assert codes(replace(GOOD, context_tokens=120_000), tps=16) == []


def test_mtp_has_three_different_messages():
    assert codes(replace(GOOD, draft_tokens=0, draft_accepted=0)) == ["no_drafts"]
    assert codes(replace(GOOD, draft_accepted=0)) == ["drafts_rejected"]
    assert codes(tps=37) == ["no_gain"]


def test_an_estimate_accuses_mtp_only_beyond_its_margin():
    estimated = replace(LAUNCH, plan_without_mtp=replace(PLAIN, measured=False))
    assert codes(launch=estimated, tps=37) == []
    assert codes(launch=estimated, tps=30) == ["no_gain"]


def test_an_engine_that_leaves_hardware_idle_is_named():
    slow = replace(LAUNCH, engine=replace(ENGINE, capabilities=Capabilities(vectorised=False)))
    assert codes(replace(GOOD, on_gpu=False)) == codes(unused_card="RTX 3060") == ["gpu_unused"]
    assert codes(launch=slow) == ["not_vectorised"]
