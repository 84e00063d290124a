"""A newer engine or a newer Fitroom: when a plan asks for one, and how the user hears of it."""

import time
from dataclasses import replace

import pytest

from fitroom.core.engine import Capabilities
from fitroom.core.errors import FitroomError, Fix
from fitroom.core.server import Activity
from fitroom.core.task import Task
from fitroom.engine_setup import staying_current
from fitroom.engine_setup.staying_current import weekly_updates
from fitroom.engine_setup.update_settings import UpdateSettings
from fitroom.engines.llama_cpp import updates
from fitroom.engines.llama_cpp.builds import CHECKED_BUILD
from fitroom.engines.llama_cpp.newer_build import faster_if_updated
from fitroom.engines.snapshot import Snapshot
from fitroom.fitting.preview import PlanPreview
from fitroom.hardware.machine import load_machine
from fitroom.launch.resolve import plan_launch
from fitroom.service.alerts import Symptoms, alerts
from tests.fixtures.serving import chat, planned, prepare_launch
from tests.rig.newer_engine import NEWER_BUILD, recorded_calls
from tests.rig.releases import LoopbackReleases
from tests.rig.small_models import flint_file

HEADLINE = "unsloth/Qwen3.6-35B-A3B-MTP-GGUF:UD-Q4_K_M"


def on_build(workspace, **capabilities):
    launch = planned(workspace, HEADLINE, {}, load_machine("rtx-3060"))
    engine = replace(launch.engine, installed=True, capabilities=Capabilities(**capabilities))
    return plan_launch(replace(launch, engine=engine))


def test_a_plan_says_when_a_newer_engine_would_be_faster(workspace):
    shown = PlanPreview.of(
        Snapshot(workspace), on_build(workspace, build=8646, mtp=False, expert_cache=False)
    )
    assert "A newer engine should write about" in shown.update_advice
    assert shown.update_advice in shown.bottlenecks
    assert (
        PlanPreview.of(Snapshot(workspace), on_build(workspace, build=NEWER_BUILD)).update_advice
        is None
    )
    without_engine = planned(workspace, HEADLINE, {}, load_machine("rtx-3060"))
    assert PlanPreview.of(Snapshot(workspace), without_engine).update_advice is None


def test_any_flag_that_the_planner_gains_from_counts(workspace):
    def plan(context):
        gain = 1.3 if context.engine.capabilities.offers("--a-future-flag") else 1
        return replace(launch.plan, decode_tps=gain * launch.plan.decode_tps)

    launch = on_build(workspace, build=11669, flags=frozenset({"--n-cpu-moe"}))
    assert "about 30% faster" in faster_if_updated(launch, plan)


def test_a_new_architecture_names_its_build_until_the_engine_has_it(
    fitroom, workspace, llama_server, newer, tmp_path
):
    model = flint_file(tmp_path / "flint.gguf")
    plan = fitroom("plan", model, "--engine", llama_server, "--json").json
    assert "needs llama.cpp b11804" in plan["warnings"][0] == plan["update_advice"]
    told = []
    launch = prepare_launch(workspace, model, {"engine": str(llama_server)}, Task(tell=told.append))
    assert told.count(plan["update_advice"]) == 1
    (alert,) = alerts(Symptoms(launch, Activity()))
    assert (alert.code, alert.fix) == ("engine_outdated", Fix.UPDATE_ENGINE)
    plan = fitroom("plan", model, "--engine", newer(llama_server), "--json").json
    assert plan["update_advice"] is None


def test_a_model_that_cannot_be_loaded_is_not_downloaded(workspace, releases, publish):
    publish("maker/flint", "flint-Q8_0.gguf", flint_file)
    with pytest.raises(FitroomError) as failure:
        prepare_launch(workspace, "maker/flint:Q8_0", {}, Task())
    assert (failure.value.code, failure.value.fix) == ("engine_too_old", Fix.UPDATE_ENGINE)
    assert not list(workspace.models_folder().rglob("flint*"))


def test_a_newer_build_answers(run, newer, llama_server):
    wrapper = newer(llama_server)
    assert chat(run(engine=wrapper).endpoint)["choices"]
    assert "--port" in recorded_calls(wrapper)[-1]


@pytest.fixture
def own_releases(monkeypatch):
    with LoopbackReleases() as server:
        monkeypatch.setattr(staying_current, "own_releases_url", lambda: server.url)
        yield server


def test_without_an_address_nothing_is_said_of_fitroom_itself(fitroom, releases):
    assert fitroom("engine", "update", "--check", "--json").json["fitroom"] is None
    assert "Fitroom" not in fitroom("engine", "update", "--check").stdout


@pytest.mark.parametrize(("tag", "newer"), [("v10.0.0", True), ("v0.0.9", False), ("odd", False)])
def test_a_newer_fitroom_is_named(workspace, releases, own_releases, tag, newer):
    own_releases.add(tag, "fitroom.zip", b"")
    own_releases.latest = tag
    found = staying_current.check_updates(workspace, Task()).fitroom
    assert (found.available, found.page) == (newer, f"https://example.com/{tag}")


def test_the_weekly_check_needs_consent_and_then_asks_once_a_week(
    rig, workspace, releases, llama_server
):
    updates.install_recommended(workspace, Task())
    releases.publish_newer(llama_server)
    asked = len(releases.requests)
    assert weekly_updates(workspace, Task()) is None and len(releases.requests) == asked
    workspace.settings.update(UpdateSettings, weekly=True)
    releases.refusal = (503, {})
    assert weekly_updates(workspace, Task()) is None
    releases.refusal = None
    assert f"is available. You have {CHECKED_BUILD}" in weekly_updates(workspace, Task()).text
    asked = len(releases.requests)
    assert weekly_updates(workspace, Task()) is None and len(releases.requests) == asked
    workspace.settings.update(UpdateSettings, checked_at=int(time.time()) - 8 * 24 * 3600)
    assert weekly_updates(workspace, Task()).engine.latest == f"b{NEWER_BUILD}"
