"""Profiles across machines, on described hardware with the full-size stand-in's header."""

from dataclasses import replace

import pytest

from fitroom.core.errors import FitroomError
from fitroom.core.machine import Cpu, Gpu, Machine
from fitroom.core.options import Aim, LaunchOptions
from fitroom.core.task import Answer, Task
from fitroom.engines.llama_cpp.identity import NOT_INSTALLED
from fitroom.engines.snapshot import Snapshot
from fitroom.launch.profiles.profile import Hardware, Origin, Profile
from fitroom.launch.request import Request
from fitroom.launch.resolve import resolve_choices
from fitroom.models.find import find_model
from fitroom.tuning.profiles import book, exchange
from fitroom.tuning.profiles.toml_file import read_profile, write_profile
from tests.rig import assets

CARD = Gpu("NVIDIA GeForce RTX 3060", "cuda", 12288, 11688, 360, id="CUDA0", driver="580.1")
DESKTOP = Machine(Cpu("Ryzen 5", 6), 49152, 41000, 51.2, (CARD,))
LAPTOP = Machine(Cpu("Core i7", 4), 32768, 28000, 51.2)
TUNED = LaunchOptions(mtp=2, n_cpu_moe=26, threads=5, kv="q8_0")


def with_card(**changes):
    return replace(DESKTOP, gpus=(replace(CARD, **changes),))


class Profiles:
    def __init__(self, workspace):
        self.workspace, self.told = workspace, []
        self.task = Task(tell=self.told.append)
        self.model = find_model(workspace, str(assets.standin("35b-a3b")), Task())

    def on(self, machine):
        snapshot = Snapshot(self.workspace, lambda scanned: machine)
        origin = Origin.of(self.model, Hardware.of(machine), NOT_INSTALLED)
        return book.ProfileTarget(snapshot, self.model, None, NOT_INSTALLED, origin)

    def save(self, machine, name="Fast", options=TUNED, **marks):
        profile = Profile(name, options, self.on(machine).origin, **{"is_default": True} | marks)
        return book.create(self.on(machine), profile, self.task)

    def listed(self, machine):
        return book.profiles_of(self.on(machine), self.task)

    def resolve(self, machine, profile=None, **options):
        request = Request(self.model.ref, options, profile)
        return resolve_choices(self.on(machine).snapshot, request, self.task, self.model).options


@pytest.fixture
def profiles(workspace):
    return Profiles(workspace)


def test_what_is_asked_for_is_laid_over_the_default(profiles):
    profiles.save(DESKTOP, options=replace(TUNED, raw_flags=("-t", "3", "--temp", "1")))
    assert profiles.resolve(DESKTOP, mtp=0, raw_flags=("--top-k", "5")) == replace(
        TUNED, mtp=0, threads=3, raw_flags=("--temp", "1", "--top-k", "5")
    )
    assert profiles.resolve(DESKTOP, mtp=None).mtp is None
    assert profiles.resolve(DESKTOP, "Automatic") == LaunchOptions()
    with pytest.raises(FitroomError, match=r"no profile called “slow”\. Its profiles are “Fast”"):
        profiles.resolve(DESKTOP, "slow")


def test_a_data_folder_that_travels_keeps_both_sets(profiles):
    profiles.save(DESKTOP)
    profiles.save(LAPTOP, options=LaunchOptions(mtp=0))
    assert profiles.resolve(DESKTOP) == TUNED
    assert profiles.resolve(LAPTOP) == LaunchOptions(mtp=0)
    assert [listed.stale for listed in profiles.listed(LAPTOP)] == [()]


def test_a_machine_is_the_same_however_an_engine_names_its_gpus(profiles):
    profiles.save(DESKTOP)
    integrated = Gpu("Radeon Graphics", "vulkan", 24000, 20000, unified=True, id="Vulkan0")
    card = replace(CARD, name="RTX 3060", vram_mib=12050, backend="vulkan", id="Vulkan1")
    (listed,) = profiles.listed(replace(DESKTOP, ram_mib=48900, gpus=(integrated, card)))
    assert listed.marks == "default"


def test_after_a_new_gpu_the_nearest_machine_s_profiles_are_offered_as_stale(profiles):
    profiles.save(LAPTOP, "On the train")
    profiles.save(DESKTOP)
    upgraded = with_card(name="RTX 3090", vram_mib=24576, free_mib=24000)
    (listed,) = profiles.listed(upgraded)
    assert (listed.profile.name, listed.marks) == ("Fast", "stale")
    assert profiles.resolve(upgraded) == LaunchOptions()
    assert "made on other hardware" in profiles.told[-1]
    assert profiles.resolve(upgraded, "fast") == LaunchOptions(mtp=2, kv="q8_0")
    book.set_default(profiles.on(upgraded), listed, profiles.task)
    assert profiles.resolve(upgraded) == LaunchOptions(mtp=2, kv="q8_0")
    assert profiles.resolve(DESKTOP) == TUNED


def test_after_a_new_driver_it_is_stale_and_checked_for_fit(profiles):
    profiles.save(DESKTOP)
    assert profiles.resolve(with_card(driver="590.2")) == TUNED
    assert "the GPU driver changed from 580.1 to 590.2" in profiles.told[-1]
    assert profiles.resolve(with_card(driver="590.2", free_mib=8000)) == replace(
        TUNED, n_cpu_moe=None
    )
    assert "planned again" in profiles.told[-1]


def test_a_tuned_placement_gives_way_and_the_user_s_own_does_not(profiles):
    profiles.save(DESKTOP, "Mine")
    profiles.save(DESKTOP, tuned=True)
    assert profiles.resolve(DESKTOP) == TUNED
    assert profiles.resolve(DESKTOP, context=262144).n_cpu_moe is None
    assert profiles.resolve(DESKTOP, "Mine", context=262144).n_cpu_moe == 26


def test_each_aim_finds_what_was_tuned_for_it(profiles):
    profiles.save(DESKTOP, "Chat", tuned=True)
    assert profiles.resolve(DESKTOP, aim=Aim.AGENT) == LaunchOptions(
        aim=Aim.AGENT, mtp=2, threads=5
    )
    profiles.save(DESKTOP, "Agents", LaunchOptions(aim=Aim.AGENT, ubatch=2048), tuned=True)
    assert profiles.resolve(DESKTOP).ubatch == 2048
    assert profiles.resolve(DESKTOP, aim=Aim.CHAT) == TUNED


def test_a_profile_whose_engine_has_gone_still_runs(profiles, tmp_path):
    profiles.save(
        DESKTOP, options=LaunchOptions(mtp=1, engine=str(tmp_path / "gone" / "llama-server"))
    )
    assert profiles.resolve(DESKTOP) == LaunchOptions(mtp=1)
    assert any("engine cannot be used" in notice for notice in profiles.told)


def test_a_taken_name_changes_nothing(profiles):
    first = profiles.save(DESKTOP)
    with pytest.raises(FitroomError, match="already has a profile called “Fast”"):
        profiles.save(DESKTOP, " FAST ", LaunchOptions())
    assert [listed.profile for listed in profiles.listed(DESKTOP)] == [first]


def test_an_import_on_other_hardware_keeps_the_options_and_shows_the_flags(profiles):
    flags = ("-ncmoe", "20", "--tools", "all")
    text = write_profile(
        profiles.save(DESKTOP, options=replace(TUNED, context=8192, raw_flags=flags))
    )
    file, asked = read_profile(text, "p.toml"), []
    approving = Task(ask=lambda question: asked.append(question.text) or Answer("import"))
    assert exchange.adopt(profiles.on(LAPTOP), file, approving).options == LaunchOptions(
        context=8192, kv="q8_0", mtp=2, raw_flags=("--tools", "all")
    )
    assert "-ncmoe 20 --tools all" in asked[0]
    assert exchange.adopt(profiles.on(DESKTOP), file, approving).options == file.options


def test_an_imported_program_needs_approval(profiles):
    file = read_profile("engine = './their-program'", "p.toml")
    with pytest.raises(FitroomError, match="their-program"):
        exchange.adopt(profiles.on(DESKTOP), file, Task())


def test_a_profile_that_cannot_be_read_is_reported(workspace):
    workspace.database.execute("INSERT INTO profiles (body) VALUES ('{}')")
    told = []
    assert book.every_profile(workspace, Task(tell=told.append)) == []
    assert told[0].startswith("Profile number 1 cannot be read")
