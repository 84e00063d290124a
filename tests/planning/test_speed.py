import math
from dataclasses import astuple, replace
from itertools import product

import pytest

from fitroom.core.calibration import Calibration
from fitroom.core.engine import Capabilities
from fitroom.core.measurement import Measurement
from fitroom.core.options import Aim, LaunchOptions
from fitroom.planning.planner import plan
from fitroom.planning.replay import observe
from fitroom.planning.speed_constants import FITTED
from tests.benchmarks import published_memory, speed_fit
from tests.planning.test_cases import Q4_K_M, STATIC
from tests.rig.planning import card, machine, shape

RTX_3060 = machine(card())


def width(planned):
    return math.log(planned.decode_tps_range[1] / planned.decode_tps_range[0])


def having_measured(model, options, factor, prompt_factor=None, computer=RTX_3060):
    planned = plan(computer, model, options)
    prefill_tps = planned.prefill_tps * (prompt_factor or factor)
    measured = Measurement(planned.decode_tps * factor, prefill_tps, None)
    return observe(computer, model, options, Capabilities(), planned, measured)


def test_the_constants_are_those_that_the_script_fits():
    refitted = speed_fit.fit(speed_fit.rows(), start=FITTED, rounds=2)
    assert astuple(refitted) == pytest.approx(astuple(FITTED), rel=0.01)


def test_published_kv_and_recurrent_sizes_are_reproduced():
    figures = list(published_memory.pairs("kv_mib", "rs_mib", "draft_kv_mib"))
    assert len(figures) > 40
    assert [figure for figure in figures if abs(figure[2] - figure[3]) > 0.5] == []


@pytest.mark.parametrize(
    ("options", "computer", "engine"),
    [
        (replace(STATIC, depth=30_000), RTX_3060, Capabilities()),
        (replace(STATIC, n_cpu_moe=36), RTX_3060, Capabilities()),
        (replace(STATIC, threads=1), RTX_3060, Capabilities()),
        (STATIC, replace(RTX_3060, ram_gbps=25.6), Capabilities()),
        (STATIC, machine(card(gbps=200)), Capabilities()),
        (STATIC, RTX_3060, Capabilities(vectorised=False)),
    ],
)
def test_what_slows_decoding(options, computer, engine):
    usual = plan(RTX_3060, Q4_K_M, replace(STATIC, mtp=0)).decode_tps
    assert plan(computer, Q4_K_M, replace(options, mtp=0), engine).decode_tps < 0.97 * usual


def test_a_narrow_link_slows_prompts_and_not_answers():
    options = replace(STATIC, mtp=2)
    wide, narrow = (plan(machine(card(pcie_width=n)), Q4_K_M, options) for n in (16, 4))
    assert narrow.decode_tps == wide.decode_tps
    assert narrow.prompt_wait_s > 2 * wide.prompt_wait_s


def test_the_range_widens_with_what_is_not_known():
    plain = width(plan(RTX_3060, Q4_K_M, replace(STATIC, mtp=0)))
    on_gpu = width(plan(machine(card(32768)), Q4_K_M, replace(STATIC, mtp=2)))
    assert max(plain, on_gpu) < width(plan(RTX_3060, Q4_K_M, replace(STATIC, mtp=2)))
    unknown = plan(machine(card(gbps=None), ram_gbps=None), Q4_K_M, replace(STATIC, mtp=0))
    assert width(unknown) > plain
    assert "bandwidth" in unknown.warnings[0]


def test_a_measurement_replaces_its_own_estimate_and_moves_the_others():
    learnt = Calibration((having_measured(Q4_K_M, STATIC, 0.6),))
    for model, measured in ((Q4_K_M, True), (shape("35b-a3b", 27.1), False)):
        before = plan(RTX_3060, model, STATIC)
        after = plan(RTX_3060, model, STATIC, calibration=learnt)
        assert after.measured is measured
        assert after.decode_tps == pytest.approx(0.6 * before.decode_tps, rel=0.03)
        assert after.prefill_tps == pytest.approx(0.6 * before.prefill_tps, rel=0.03)
        assert width(after) < width(before)


def test_one_measurement_cannot_halve_another_model():
    learnt = Calibration((having_measured(shape("4b", 2.7), STATIC, 0.3, computer=machine()),))
    before = plan(machine(), Q4_K_M, STATIC).decode_tps
    after = plan(machine(), Q4_K_M, STATIC, calibration=learnt).decode_tps
    assert after == pytest.approx(before / 1.3, rel=0.03)


def test_a_tiny_model_teaches_nothing_about_a_large_one():
    learnt = Calibration((having_measured(shape("tiny"), STATIC, 0.2),))
    assert plan(RTX_3060, Q4_K_M, STATIC, calibration=learnt) == plan(RTX_3060, Q4_K_M, STATIC)


def test_mtp_goes_off_once_it_is_measured_to_be_slower():
    seen = (
        having_measured(Q4_K_M, replace(STATIC, mtp=2), 0.6),
        having_measured(Q4_K_M, replace(STATIC, mtp=0), 1),
    )
    assert plan(RTX_3060, Q4_K_M, STATIC).mtp_draft == 2
    learnt = plan(RTX_3060, Q4_K_M, STATIC, calibration=Calibration(seen))
    assert (learnt.mtp_draft, learnt.measured) == (0, True)
    assert "measured here" in learnt.reasons[1]


def test_a_measurement_does_not_tip_a_close_choice_away_from_itself():
    computers = [machine(), *(machine(card(gib * 1024)) for gib in (4, 6, 8, 12))]
    models, factors = (Q4_K_M, shape("mid"), shape("tiny")), ((0.5, 2), (1.5, 0.5), (0.3, 0.3))
    held = 0
    for computer, model, aim, found in product(computers, models, Aim, factors):
        options = LaunchOptions(aim=aim, moe_cache_mib=0)
        seen = having_measured(model, options, *found, computer)
        after = plan(computer, model, options, calibration=Calibration((seen,)))
        assert after.measured
        assert after.decode_tps == pytest.approx(seen.decode_tps, abs=0.06)
        held += any("as it was measured here" in reason for reason in after.reasons)
    assert held  # some of these choices are close enough for the corrected estimates to differ


def test_a_measurement_gives_way_to_what_is_clearly_better():
    neighbour = having_measured(shape("35b-a3b", 22.1), replace(STATIC, mtp=0), 1)
    seen = having_measured(Q4_K_M, STATIC, 0.5), neighbour
    after = plan(RTX_3060, Q4_K_M, STATIC, calibration=Calibration(seen))
    assert (after.mtp_draft, after.measured) == (0, False)
    assert after.decode_tps > 1.1 * seen[0].decode_tps


@pytest.mark.parametrize(
    "own", [replace(STATIC, mtp=0), replace(STATIC, kv="q8_0"), replace(STATIC, kv="f16")]
)
def test_measuring_settings_of_ones_own_leaves_the_automatic_choice_alone(own):
    learnt = Calibration((having_measured(Q4_K_M, own, 1),))
    before, after = (plan(RTX_3060, Q4_K_M, STATIC, calibration=c) for c in (Calibration(), learnt))
    assert (after.mtp_draft, after.options.kv) == (before.mtp_draft, before.options.kv)
    assert plan(RTX_3060, Q4_K_M, own, calibration=learnt).measured


def test_a_measurement_outlasts_a_small_change_in_free_memory_and_not_a_large_one():
    learnt = Calibration((having_measured(Q4_K_M, STATIC, 0.8),))
    for taken_mib, measured in ((300, True), (900, True), (3000, False)):
        computer = machine(card(taken_mib=taken_mib))
        assert plan(computer, Q4_K_M, STATIC, calibration=learnt).measured is measured
