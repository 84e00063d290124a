"""Situations that other launchers got wrong, and the headline machine."""

from dataclasses import replace

import pytest

from fitroom.core.calibration import Calibration
from fitroom.core.options import Aim, LaunchOptions
from fitroom.core.plan import Verdict
from fitroom.planning.planner import plan
from fitroom.planning.sums import sums_of
from tests.rig import standin
from tests.rig.planning import card, machine, shape

Q4_K_M = shape("35b-a3b", 22.66)
DENSE = shape("27b", 17.1)
STATIC = LaunchOptions(moe_cache_mib=0, ubatch=512)
TWO_CARDS = machine(card(), card(8188, 272, 0, "RTX 4060"))


def part_mib(planned, name):
    places = [*(device.parts_mib for device in planned.devices), planned.ram_parts_mib]
    return sum(dict(parts).get(name, 0) for parts in places)


def test_only_attention_layers_have_a_kv_cache():
    planned = plan(machine(card()), Q4_K_M, LaunchOptions(context=262_144, kv="f16"))
    assert part_mib(planned, "KV cache") == 5 * 1024


def test_repacking_that_crashed_stays_off_until_the_user_asks():
    learnt = Calibration(repack_refused=frozenset({sums_of(Q4_K_M).key}))
    made = plan(machine(card()), Q4_K_M, STATIC, calibration=learnt)
    assert not made.options.repack
    assert any("not repacked" in reason for reason in made.reasons)
    asked = plan(machine(card()), Q4_K_M, replace(STATIC, repack=True), calibration=learnt)
    assert asked.options.repack
    assert plan(machine(card()), DENSE, STATIC, calibration=learnt).options.repack


def test_a_90_gb_mixture_on_64_gib_is_warned_of_and_not_refused():
    huge = shape("huge", 90, geometry=replace(standin.SHAPES["35b-a3b"], layers=160))
    planned = plan(machine(card(16384), ram_gib=64), huge, LaunchOptions())
    assert planned.verdict is Verdict.DISK
    assert planned.options.load_mode == "mmap"
    assert not planned.options.repack
    assert planned.options.cache_ram_mib == 0
    assert "more RAM" in planned.warnings[0]
    assert (
        0
        < planned.decode_tps
        < plan(machine(card(16384), ram_gib=128), huge, LaunchOptions()).decode_tps
    )


def test_mtp_stays_off_where_its_state_would_push_layers_off_the_card():
    options = LaunchOptions(context=8192, slots=4)
    roomy = plan(machine(card(24576)), DENSE, options)
    bare = plan(machine(card(24576)), DENSE, replace(options, mtp=0, kv="q8_0"))
    tight = plan(machine(card(bare.devices[0].used_mib + 512 + 600 + 900)), DENSE, options)
    assert (roomy.verdict, roomy.mtp_draft) == (Verdict.GPU, 2)
    assert (tight.verdict, tight.mtp_draft) == (Verdict.GPU, 0)
    assert any("push part of the model off" in reason for reason in tight.reasons)


@pytest.mark.parametrize("left_gib", [0.3, 1.5, 3])
def test_the_prompt_cache_is_capped_to_what_is_left(left_gib):
    options = LaunchOptions(aim=Aim.AGENT)
    needed_gib = plan(machine(card()), Q4_K_M, options).ram_used_mib / 1024
    computer = machine(card(), ram_gib=needed_gib + left_gib, taken_gib=0)
    planned = plan(computer, Q4_K_M, options)
    assert planned.verdict is Verdict.SPLIT
    assert planned.options.cache_ram_mib < planned.ram_growth_mib
    assert planned.ram_used_mib + planned.ram_growth_mib <= computer.ram_free_mib


def test_two_cards_are_split_by_bytes_and_not_by_layers():
    planned = plan(
        machine(card(), card(taken_mib=600)), Q4_K_M, LaunchOptions(n_cpu_moe=27, ubatch=512)
    )
    small = plan(
        machine(card(6144), card(6144)), Q4_K_M, LaunchOptions(n_cpu_moe=27, mtp=0, ubatch=512)
    )
    assert len(planned.devices) == 1  # one of these holds all that is left
    first, second = small.options.tensor_split
    assert small.verdict is Verdict.SPLIT
    assert first > 3 * second
    assert abs(small.devices[0].used_mib - small.devices[1].used_mib) < 600


def test_the_users_split_wins():
    planned = plan(TWO_CARDS, Q4_K_M, LaunchOptions(n_cpu_moe=22, tensor_split=(1, 1)))
    assert planned.options.tensor_split == (1, 1)
    assert planned.devices[1].weights_mib > 5 * planned.devices[0].weights_mib
    assert planned.verdict is Verdict.NO
    assert planned.short_of == "RTX 4060"


def test_a_card_is_used_and_not_the_larger_integrated_gpu_before_it():
    integrated = card(32768, None, 0, "Radeon 780M", "vulkan", unified=True)
    planned = plan(machine(integrated, card(backend="vulkan")), Q4_K_M, LaunchOptions())
    assert [(device.id, device.name) for device in planned.devices] == [("Vulkan1", "RTX 3060")]


@pytest.mark.parametrize("system", ["linux", "windows"])
def test_a_3060_with_22_gib_free_runs_128k_without_swapping(system):
    computer = machine(card(), ram_gib=32, taken_gib=10, system=system)
    planned = plan(computer, Q4_K_M, LaunchOptions(aim=Aim.AGENT))
    assert (planned.verdict, planned.context) == (Verdict.SPLIT, 131_072)
    assert (
        planned.options.load_mode == "none"
    )  # a mapping would pull all 21 GiB of the file into RAM
    assert planned.ram_used_mib + planned.ram_growth_mib <= computer.ram_free_mib - 1024
    assert not planned.warnings


def test_the_static_placement_keeps_a_fifth_more_on_the_card_than_the_engines_defaults():
    planned = plan(machine(card()), shape("35b-a3b", 21.3), replace(STATIC, mtp=2))
    assert planned.devices[0].weights_mib >= 1.2 * 7550
    assert part_mib(planned, "Recurrent state") == 188
