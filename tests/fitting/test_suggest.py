import math
from dataclasses import replace

import pytest

from fitroom.chat.conversation import Options
from fitroom.chat.sampling import sampling_for
from fitroom.core.model import Sampling
from fitroom.core.options import Aim
from fitroom.core.plan import Verdict
from fitroom.core.task import Task
from fitroom.engines.snapshot import Snapshot
from fitroom.fitting.choices import RememberedChoices, remember_choices
from fitroom.fitting.suggest import WELL_TPS, PickRole, suggest
from fitroom.hardware.machine import load_machine
from fitroom.hardware.machine_file import machine_from
from fitroom.models.catalogue import catalogue_models, family_named
from fitroom.models.library.collection import add_paths
from tests.fixtures.serving import planned
from tests.rig.small_models import model_file

HEADLINE = "Qwen3.6 35B-A3B"


def computer(ram_gib, ram_gbps, *cards, cores=6):
    gpus = [
        {"name": name, "backend": "metal" if "Apple" in name else "cuda"}
        | {"vram_mib": gib * 1024, "gbps": gbps}
        for name, gib, gbps in cards
    ]
    cpu = {"name": "Processor", "cores": cores}
    return machine_from({"cpu": cpu, "ram_mib": ram_gib * 1024, "ram_gbps": ram_gbps, "gpus": gpus})


RTX_3060, RTX_3090 = ("RTX 3060", 12, 360), ("RTX 3090", 24, 936)
MACHINES = {
    "8 GiB laptop": computer(8, 38, cores=4),
    "16 GiB laptop": computer(16, 51, cores=4),
    "64 GiB desktop": computer(64, 90, cores=8),
    "GTX 1650": computer(8, 42, ("GTX 1650", 4, 128)),
    "RTX 4060 laptop": computer(16, 77, ("RTX 4060", 8, 256)),
    "RTX 3060": computer(32, 51, RTX_3060),
    "RTX 4060 Ti": computer(8, 90, ("RTX 4060 Ti", 16, 288)),
    "RTX 3090": computer(64, 51, RTX_3090),
    "two RTX 3090s": computer(64, 51, RTX_3090, RTX_3090),
    "16 GB Mac": computer(16, 120, ("Apple M4", 10, 120), cores=4),
}


def suggested(workspace, machine, aim=Aim.CHAT):
    return suggest(Snapshot(workspace, described=machine), {"aim": aim}, Task())


@pytest.mark.parametrize("aim", Aim)
@pytest.mark.parametrize("name", MACHINES)
def test_every_pick_fits_and_more_memory_never_gives_a_worse_first_pick(workspace, name, aim):
    machine = MACHINES[name]
    more_ram = replace(
        machine, ram_mib=machine.ram_mib + 8192, ram_free_mib=machine.ram_free_mib + 8192
    )
    cards = [
        replace(g, vram_mib=g.vram_mib + 4096, free_mib=g.free_mib + 4096) for g in machine.gpus
    ]
    scores = []
    for each in dict.fromkeys((machine, more_ram, replace(more_ram, gpus=tuple(cards)))):
        found = suggested(workspace, each, aim)
        assert found.picks[0].role is PickRole.ALL_ROUNDER
        assert len({pick.family.title for pick in found.picks}) == len(found.picks) <= 3
        assert len(found.picks) > 1 or aim is Aim.AGENT
        for pick in found.picks:
            assert pick.row.plan.verdict.in_memory and not pick.row.quality.warning
            if aim is Aim.AGENT and pick.role is PickRole.MOST_CAPABLE:
                assert pick.row.tps >= 10
        scores.append(found.score(found.picks[0]) or 0)
    assert scores == sorted(scores)


@pytest.mark.parametrize("aim", Aim)
def test_the_headline_model_is_first_on_a_3060_and_each_role_is_true(workspace, hub, aim):
    found = suggested(workspace, MACHINES["RTX 3060"], aim)
    first, *others = found.picks
    assert (first.family.title, first.row.plan.options.aim) == (HEADLINE, aim)
    assert first.row.tps > WELL_TPS and not hub.requests
    for pick in others:
        assert {
            PickRole.FASTEST: pick.row.tps > first.row.tps,
            PickRole.MOST_CAPABLE: found.score(pick) > found.score(first),
            PickRole.SMALL: pick.row.model.size_bytes < first.row.model.size_bytes / 2,
        }[pick.role]


@pytest.mark.parametrize("ram_gib", [16, 32])
def test_without_a_gpu_an_agent_gets_a_model_that_reads_quickly_and_is_told(workspace, ram_gib):
    machine = computer(ram_gib, 77)
    found = suggested(workspace, machine, Aim.AGENT)
    first = found.picks[0]
    dense = planned(workspace, "unsloth/Qwen3.5-9B-MTP-GGUF:Q4_K_M", {"aim": Aim.AGENT}, machine)
    assert dense.plan.decode_tps > WELL_TPS  # By its answers alone it would do.
    assert first.row.plan.prompt_wait_s < 0.6 * dense.plan.prompt_wait_s
    assert found.score(first) and "slow with an agent's long prompts" in first.why
    waits = [pick.row.plan.prompt_wait_s for pick in found.picks]
    assert max(waits) <= 1.25 * waits[0]


def test_every_chat_model_of_the_catalogue_has_its_publishers_sampling():
    advice = {family.title: sources[0].models[0].sampling for family, sources in catalogue_models()}
    without = {title for title, given in advice.items() if not given}
    assert without == {"Qwen3 Embedding 0.6B", "Qwen3 Reranker 0.6B"}
    thinking, direct = (Options(thinking=thinks) for thinks in (True, False))
    gemma = advice["Gemma 4 12B"]
    assert (
        sampling_for(thinking, gemma) == sampling_for(direct, gemma) == Sampling(1, 0.95, 64, 0, 0)
    )
    assert sampling_for(direct, advice["Qwen3.8 27B"]) == Sampling(0.7, 0.8, 20, 0, 1.5)


def test_groot_has_the_weights_that_its_card_gives_and_fits_16_gib(workspace):
    ref = "GrootTeam/Groot-19B-A3B-261023-GGUF:Q4_K_M"
    launch = planned(workspace, ref, {}, MACHINES["RTX 4060 laptop"])
    weights = sum(math.prod(tensor.dims) for tensor in launch.shape.tensors)
    projector_bytes = launch.model.projector.size_bytes
    assert 2 * weights + projector_bytes == pytest.approx(38.9e9, rel=0.005)  # Its BF16 files.
    assert launch.plan.verdict.in_memory


def test_what_is_on_disk_comes_first(workspace, tmp_path):
    path = model_file(tmp_path / "Pebble-Q4_0.gguf")
    add_paths(workspace, [path], Task())
    first = suggest(Snapshot(workspace), {}, Task()).picks[0]
    assert (first.role, first.row.model.path) == (PickRole.ON_DISK, path)


def test_a_fine_tune_does_not_get_the_name_and_scores_of_its_base():
    same = ("Qwen_Qwen3.6-35B-A3B", "Qwen3.6 35B A3B", "qwen3.6-35b-a3b-APEX-MTP")
    assert {family_named(name).title for name in same} == {HEADLINE}
    assert family_named("gemma-4-12b-it").title == "Gemma 4 12B"
    assert not family_named("Qwen3.6-35B-A3B-Uncensored")
    assert not family_named("Pirate-Qwen3.6-35B-A3B")


def test_the_first_pick_does_not_fill_a_mac_for_a_slightly_finer_quant(workspace):
    plan = suggested(workspace, load_machine("mac-32gb")).picks[0].row.plan
    assert plan.verdict is Verdict.GPU and plan.ram_spare_mib > 4096


def test_a_machine_that_nothing_fits_gets_no_pick(workspace):
    assert not suggested(workspace, computer(1, 10)).picks


def test_every_score_names_its_source():
    assert all(
        bool(f.scores) == f.scores_source.startswith("https://") for f, _ in catalogue_models()
    )


def test_a_context_is_remembered_for_a_repository_until_the_aim_changes(workspace):
    remember_choices(workspace, "Maker/Pebble:Q4_0", {"aim": Aim.AGENT, "context": 98_304})
    choices = workspace.settings.read(RememberedChoices)
    assert choices.under("maker/pebble:Q8_0", {}) == {"aim": Aim.AGENT, "context": 98_304}
    assert choices.under("Maker/Pebble:Q4_0", {"aim": Aim.CHAT}) == {"aim": Aim.CHAT}
    assert choices.under("Maker/Other:Q4_0", {}) == {}


def test_the_command_prints_models_that_plan_takes(fitroom):
    picks = fitroom("suggest", "--machine", "rtx-3060", "--aim", "agent", "--json").json["picks"]
    assert picks[0].keys() >= {"model", "role", "why", "bytes", "plan"}
    planned = fitroom(
        "plan", picks[0]["model"], "--machine", "rtx-3060", "--aim", "agent", "--json"
    )
    assert planned.json["decode_tps"] == picks[0]["plan"]["decode_tps"]
