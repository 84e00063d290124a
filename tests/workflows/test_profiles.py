"""Profiles across machines, on described hardware with the full-size stand-in's header."""

from dataclasses import replace

import pytest

from fitroom.domain.errors import FitroomError
from fitroom.domain.machine import Cpu, Gpu, Machine
from fitroom.domain.options import Aim, LaunchOptions
from fitroom.domain.task import Answer, Task
from fitroom.launch.profiles import resolve_options
from fitroom.library.find import find_model
from fitroom.profiles.profile import Profile
from fitroom.profiles.toml_file import read_profile, write_profile
from fitroom.workflows.tuning import profile_book as book
from fitroom.workflows.tuning import profile_exchange as exchange
from tests.rig import assets

CARD = Gpu("NVIDIA GeForce RTX 3060", "cuda", 12288, 11688, 360, id="CUDA0", driver="580.1")
DESKTOP = Machine(Cpu("Ryzen 5", 6), 49152, 41000, 51.2, (CARD,))
LAPTOP = Machine(Cpu("Core i7", 4), 32768, 28000, 51.2)
TUNED = LaunchOptions(mtp=2, n_cpu_moe=26, threads=5, kv="q8_0")


def with_card(**changes):
    return replace(DESKTOP, gpus=(replace(CARD, **changes),))


class Shop:
    def __init__(self, workspace):
        self.workspace, self.told = workspace, []
        self.task = Task(tell=self.told.append)
        self.model = find_model(workspace, str(assets.standin("35b-a3b")), Task())

    def on(self, machine):
        return book.Subject(self.model, machine, None)

    def save(self, machine, name="Fast", options=TUNED, **marks):
        profile = Profile(name, options, self.on(machine).origin, **{"is_default": True} | marks)
        return book.create(self.workspace, self.on(machine), profile, self.task)

    def offers(self, machine):
        return book.offers(self.workspace, self.on(machine), self.task)

    def resolve(self, machine, profile=None, **options):
        return resolve_options(
            self.workspace, self.model, machine, LaunchOptions(**options), profile, self.task
        )


@pytest.fixture
def shop(workspace):
    return Shop(workspace)


def test_what_is_asked_for_is_laid_over_the_default(shop):
    shop.save(DESKTOP, options=replace(TUNED, raw_flags=("-t", "3", "--temp", "1")))
    assert shop.resolve(DESKTOP, mtp=0, raw_flags=("--top-k", "5")) == replace(
        TUNED, mtp=0, threads=3, raw_flags=("--temp", "1", "--top-k", "5")
    )
    assert shop.resolve(DESKTOP, reset=("mtp",)).mtp is None
    assert shop.resolve(DESKTOP, "Automatic") == LaunchOptions()
    with pytest.raises(FitroomError, match=r"no profile called “slow”\. Its profiles are “Fast”"):
        shop.resolve(DESKTOP, "slow")


def test_a_data_folder_that_travels_keeps_both_sets(shop):
    shop.save(DESKTOP)
    shop.save(LAPTOP, options=LaunchOptions(mtp=0))
    assert shop.resolve(DESKTOP) == TUNED
    assert shop.resolve(LAPTOP) == LaunchOptions(mtp=0)
    assert [offer.stale for offer in shop.offers(LAPTOP)] == [()]


def test_a_machine_is_the_same_however_an_engine_names_its_gpus(shop):
    shop.save(DESKTOP)
    integrated = Gpu("Radeon Graphics", "vulkan", 24000, 20000, unified=True, id="Vulkan0")
    card = replace(CARD, name="RTX 3060", vram_mib=12050, backend="vulkan", id="Vulkan1")
    (offer,) = shop.offers(replace(DESKTOP, ram_mib=48900, gpus=(integrated, card)))
    assert offer.marks == "default"


def test_after_a_new_gpu_the_nearest_machine_s_profiles_are_offered_as_stale(shop):
    shop.save(LAPTOP, "On the train")
    shop.save(DESKTOP)
    upgraded = with_card(name="RTX 3090", vram_mib=24576, free_mib=24000)
    (offer,) = shop.offers(upgraded)
    assert (offer.profile.name, offer.marks) == ("Fast", "stale")
    assert shop.resolve(upgraded) == LaunchOptions()
    assert "made on other hardware" in shop.told[-1]
    assert shop.resolve(upgraded, "fast") == LaunchOptions(mtp=2, kv="q8_0")
    book.set_default(shop.workspace, shop.on(upgraded), offer, shop.task)
    assert shop.resolve(upgraded) == LaunchOptions(mtp=2, kv="q8_0")
    assert shop.resolve(DESKTOP) == TUNED


def test_after_a_new_driver_it_is_stale_and_checked_for_fit(shop):
    shop.save(DESKTOP)
    assert shop.resolve(with_card(driver="590.2")) == TUNED
    assert "the GPU driver changed from 580.1 to 590.2" in shop.told[-1]
    assert shop.resolve(with_card(driver="590.2", free_mib=8000)) == replace(TUNED, n_cpu_moe=None)
    assert "planned again" in shop.told[-1]


def test_a_tuned_placement_gives_way_and_the_user_s_own_does_not(shop):
    shop.save(DESKTOP, "Mine")
    shop.save(DESKTOP, tuned=True)
    assert shop.resolve(DESKTOP) == TUNED
    assert shop.resolve(DESKTOP, context=262144).n_cpu_moe is None
    assert shop.resolve(DESKTOP, "Mine", context=262144).n_cpu_moe == 26


def test_each_aim_finds_what_was_tuned_for_it(shop):
    shop.save(DESKTOP, "Chat", tuned=True)
    assert shop.resolve(DESKTOP, aim=Aim.AGENT) == LaunchOptions(Aim.AGENT, mtp=2, threads=5)
    shop.save(DESKTOP, "Agents", LaunchOptions(Aim.AGENT, ubatch=2048), tuned=True)
    assert shop.resolve(DESKTOP).ubatch == 2048
    assert shop.resolve(DESKTOP, reset=("aim",)) == TUNED


def test_a_profile_whose_engine_has_gone_still_runs(shop, tmp_path):
    shop.save(DESKTOP, options=LaunchOptions(mtp=1, engine=str(tmp_path / "gone" / "llama-server")))
    assert shop.resolve(DESKTOP) == LaunchOptions(mtp=1)
    assert any("engine cannot be used" in notice for notice in shop.told)


def test_a_taken_name_changes_nothing(shop):
    first = shop.save(DESKTOP)
    with pytest.raises(FitroomError, match="already has a profile called “Fast”"):
        shop.save(DESKTOP, " FAST ", LaunchOptions())
    assert [offer.profile for offer in shop.offers(DESKTOP)] == [first]


def test_an_import_on_other_hardware_keeps_the_wishes_and_shows_the_flags(shop):
    flags = ("-ncmoe", "20", "--tools", "all")
    text = write_profile(shop.save(DESKTOP, options=replace(TUNED, context=8192, raw_flags=flags)))
    file, asked = read_profile(text, "p.toml"), []
    approving = Task(ask=lambda question: asked.append(question.text) or Answer("import"))
    assert exchange.adopt(shop.on(LAPTOP), file, approving).options == LaunchOptions(
        context=8192, kv="q8_0", mtp=2, raw_flags=("--tools", "all")
    )
    assert "-ncmoe 20 --tools all" in asked[0]
    assert exchange.adopt(shop.on(DESKTOP), file, approving).options == file.options


def test_an_imported_program_needs_approval(shop):
    file = read_profile("engine = './their-program'", "p.toml")
    with pytest.raises(FitroomError, match="their-program"):
        exchange.adopt(shop.on(DESKTOP), file, Task())
