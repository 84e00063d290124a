import json
import sys
from dataclasses import replace

import pytest

from fitroom.backends.llama_cpp.accounting import counted_mib
from fitroom.backends.llama_cpp.backend import PlanSettings, plan_model
from fitroom.backends.llama_cpp.calibration import (
    load_calibration,
    record_measurement,
    record_shortfall,
)
from fitroom.backends.llama_cpp.selection import current_engine
from fitroom.domain.measurement import Measurement
from fitroom.domain.options import LaunchOptions
from fitroom.domain.plan import Verdict
from fitroom.domain.server import Launch
from fitroom.domain.task import Task
from fitroom.hardware.machine import scan
from fitroom.launch.prepare import prepare_launch, temporary_server
from fitroom.library.find import find_model
from fitroom.library.shapes import read_shape
from fitroom.workflows.fitting.fit import fit_table, open_fitting
from tests.benchmarks.real_loads import CARD_2, card_mib
from tests.rig.planning import card, machine

TASK = Task()


@pytest.fixture
def on_a_small_card(workspace, cards, mid, llama_server):
    """The launch of `mid` on 2 GiB, unconfirmed."""
    cards(CARD_2)
    options = LaunchOptions(engine=str(llama_server))
    model, engine = find_model(workspace, str(mid), TASK), current_engine(workspace, options, TASK)
    here = scan(workspace, TASK, engine)
    planned = plan_model(workspace, model, options, TASK, engine, here)
    return Launch(model, options, engine, planned, here)


def replanned(workspace, launch, **more):
    return plan_model(
        workspace, launch.model, launch.options, TASK, launch.engine, launch.machine, **more
    )


def with_fit_params(launch, script):
    return replace(launch, engine=replace(launch.engine, fit_params=(sys.executable, "-c", script)))


def test_a_model_too_large_for_its_card_loads_first_time_and_holds_what_was_planned(
    workspace, cards, mid, llama_server
):
    cards("igpu", CARD_2)
    options = LaunchOptions(engine=str(llama_server), mtp=2, kv="q8_0", vision=True, context=8192)
    launch = prepare_launch(workspace, str(mid), options, TASK)
    (device,) = launch.plan.devices
    assert (launch.plan.verdict, device.id) == (Verdict.SPLIT, "Vulkan1")
    assert 0 < launch.plan.options.n_cpu_moe < 20
    # The table and the launch show one figure.
    table = fit_table(open_fitting(workspace, str(mid), options, TASK), options)
    assert table.rows[0].plan.devices == launch.plan.devices
    # Without its warm-up, the engine makes the projector's buffer only for the first image.
    later_mib = dict(device.parts_mib)["Image projector"]
    with temporary_server(workspace, launch, TASK, ["--no-warmup"]) as server:
        assert abs(device.used_mib - later_mib - card_mib(device.id, server.pid)) <= 50


def test_the_engines_accounting_agrees_and_leaves_the_plan_alone(workspace, on_a_small_card):
    launch = on_a_small_card
    assert counted_mib(launch, TASK.cancel).keys() == {"Vulkan0", "Host"}
    assert replanned(workspace, launch, confirm=True) == launch.plan


def test_where_the_engine_counts_more_the_plan_is_corrected_for_every_screen(
    workspace, on_a_small_card
):
    real = on_a_small_card.engine.fit_params[0]
    script = (
        "import subprocess, sys\n"
        f"printed = subprocess.check_output([{real!r}, *sys.argv[1:]], text=True)\n"
        "name, *sizes = printed.split()[:4]\n"
        "print(name, sizes[0], sizes[1], int(sizes[2]) + 300)"
    )
    launch = with_fit_params(on_a_small_card, script)
    confirmed = replanned(workspace, launch, confirm=True)
    assert confirmed.devices[0].weights_mib < launch.plan.devices[0].weights_mib
    assert confirmed.devices[0].used_mib <= launch.machine.gpus[0].free_mib - 512
    assert replanned(workspace, launch) == confirmed


@pytest.mark.parametrize("script", ["raise SystemExit(1)", "print('Vulkan0 a b c')"])
def test_broken_accounting_does_not_stop_a_plan(workspace, on_a_small_card, script):
    launch = with_fit_params(on_a_small_card, script)
    assert replanned(workspace, launch, confirm=True) == launch.plan


def test_what_is_learnt_stays_with_its_machine_and_its_engine(workspace, on_a_small_card):
    launch = on_a_small_card
    shape = read_shape(workspace, launch.model, TASK)
    record_measurement(workspace, launch.machine, shape, launch, Measurement(12.5, 99.0, 80.0))
    measured = replanned(workspace, launch)
    assert (measured.measured, measured.decode_tps, measured.prefill_tps) == (True, 12.5, 99.0)
    other_engine = replace(launch.engine, server=("another",))
    assert not load_calibration(workspace, launch.machine, other_engine).observations
    assert not load_calibration(workspace, machine(card()), launch.engine).observations


def test_the_saved_reserve_grows_after_each_shortfall(workspace, on_a_small_card):
    launch = on_a_small_card
    workspace.settings.update(PlanSettings, reserve_mib=100)
    reserves = [replanned(workspace, launch).options.reserve_mib]
    for _ in range(2):
        record_shortfall(workspace, launch.machine, launch)
        reserves.append(replanned(workspace, launch).options.reserve_mib)
    assert reserves == [100, 612, 1124]


def test_plan_prints_the_promised_keys_for_a_described_machine(fitroom, mid, tmp_path):
    described = tmp_path / "machine.json"
    gpu = {"name": "Small card", "backend": "cuda", "vram_mib": 3072}
    facts = {"cpu": {"name": "Some processor", "cores": 6}, "ram_mib": 16384, "gpus": [gpu]}
    described.write_text(json.dumps(facts))
    extra = "--machine", described, "--depth", 50_000, "--mtp", 2, "--json"
    planned = fitroom("plan", mid, *extra, "--", "-ncmoe", 19, "--seed", 7).json
    assert (planned["verdict"], planned["n_cpu_moe"], planned["mtp"]) == ("split", 19, 2)
    assert planned["context"] > 50_000
    assert planned["devices"][0].keys() >= {"id", "name", "weights_mib", "used_mib"}
    assert planned["decode_tps_range"][0] < planned["decode_tps"] < planned["decode_tps_range"][1]
    assert planned.keys() >= {"ram_used_mib", "prefill_tps", "reasons", "warnings"}
    assert planned["argv"][-2:] == ["--seed", "7"]


def test_an_engine_from_before_mtp_plans_without_it_and_says_why(fitroom, tiny, b8646):
    text = fitroom("plan", tiny, "--engine", b8646, "--mtp", 2).stdout
    assert "MTP is off, though it was asked for: this engine is too old" in text
    assert "draft-mtp" not in text
