"""The pick holds still while the free memory moves, and says why when it does change."""

import subprocess
import sys
from dataclasses import replace

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fitroom.core.engine import Capabilities
from fitroom.core.errors import FitroomError
from fitroom.core.measurement import Measurement
from fitroom.core.options import Aim
from fitroom.core.task import Task
from fitroom.engines.llama_cpp import backend, identity
from fitroom.engines.llama_cpp.calibration import record_measurement
from fitroom.engines.snapshot import Snapshot
from fitroom.fitting.fit import fit_table, open_fitting
from fitroom.fitting.preview import preview
from fitroom.fitting.suggest import PickRole, suggest
from fitroom.hardware.programs import Program, program_name, running_programs
from fitroom.launch import usual_memory
from fitroom.launch.closing import closing_advice
from fitroom.launch.prepare import require_fit
from fitroom.launch.request import Request
from fitroom.launch.usual_memory import learnt_free_mib, note_free_memory, usual_machine
from fitroom.models.catalogue import catalogue
from tests.rig.planning import card, mac, machine

HEADLINE = catalogue()[0].ref
Q4_K_M = f"{HEADLINE}:UD-Q4_K_M"
DENSE = "unsloth/Qwen3.8-27B-GGUF"
RTX_3060 = machine(card(pcie_generation=4, pcie_width=16), ram_gib=32, system="windows")


def table_on(snapshot, source=HEADLINE, **options):
    return fit_table(open_fitting(snapshot, source, {}, Task(), online=False), options, Task())


def cards_on(snapshot, **options):
    return [(pick.role, pick.row.model.ref) for pick in suggest(snapshot, options, Task()).picks]


class Computer:
    """Stands in for the scan and the installed engine, so that picks are remembered."""

    def __init__(self, workspace):
        self.workspace = workspace
        self.machine = replace(RTX_3060, ram_free_mib=20_000)
        self.engine = replace(identity.NOT_INSTALLED, installed=True, server=("llama-server",))
        self.programs = ()

    def now(self):
        return Snapshot(self.workspace)

    def change(self, **changes):
        self.machine = replace(self.machine, **changes)


@pytest.fixture
def computer(workspace, monkeypatch):
    made = Computer(workspace)
    monkeypatch.setattr("fitroom.engines.snapshot.scan", lambda *_: made.machine)
    monkeypatch.setattr("fitroom.engines.snapshot.running_programs", lambda _: made.programs)
    monkeypatch.setattr(backend, "current_engine", lambda *_: made.engine)
    return made


def test_one_pick_on_the_card_and_in_the_table_as_free_ram_falls(workspace):
    picks = set()
    for free_mib in (28_000, 26_000, 23_000, 22_000, 21_000, 20_000):
        snapshot = Snapshot(workspace, described=replace(RTX_3060, ram_free_mib=free_mib))
        table = table_on(snapshot)
        (row,) = (row for row in table.rows if row.model.ref == table.picks.best)
        assert row.plan.verdict.in_memory and row.quality.bits_per_weight >= 4
        assert row.launch.machine.ram_free_mib == free_mib
        assert cards_on(snapshot)[0] == (PickRole.ALL_ROUNDER, table.picks.best)
        picks.add(table.picks.best)
    assert len(picks) == 1


_CARDS = st.sampled_from([(), (card(4096, 128),), (card(),), (card(24576, 936), card())])
_COMPUTERS = st.builds(
    lambda cards, ram_gib, system: machine(*cards, ram_gib=ram_gib, system=system),
    _CARDS,
    st.sampled_from([8, 16, 32, 64]),
    st.sampled_from(["windows", "linux"]),
) | st.sampled_from([mac(16), mac(32)])


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(_COMPUTERS, st.sampled_from(Aim), st.floats(0, 0.6), st.floats(0.6, 1))
def test_more_free_memory_never_gives_the_same_pc_another_pick(workspace, pc, aim, less, more):
    def picks_with(share):
        gpus = tuple(replace(gpu, free_mib=int(gpu.vram_mib * share)) for gpu in pc.gpus)
        now = replace(pc, ram_free_mib=int(pc.ram_mib * share), gpus=gpus)
        snapshot = Snapshot(workspace, described=now)
        cards = cards_on(snapshot, aim=aim)
        first = cards[0][1]
        assert table_on(snapshot, first.partition(":")[0], aim=aim).picks.best == first
        return cards

    assert picks_with(less) == picks_with(more)


def test_a_shortage_now_is_said_and_changes_no_pick(computer):
    before = table_on(computer.now()).picks
    assert "free now" not in before.reason
    computer.change(ram_free_mib=3000)
    table = table_on(computer.now())
    first = suggest(computer.now(), {}, Task()).picks[0]
    assert table.picks.best == first.row.model.ref == before.best
    assert table.smaller is None and not first.row.plan.verdict.in_memory
    assert "Less memory than usual is free now" in first.notes[0]
    assert first.notes[0] in table.picks.reason


def test_small_changes_do_not_move_a_pick_and_new_hardware_says_so(computer):
    before = table_on(computer.now()).picks.best
    for ram_gbps in (46, 56):
        computer.change(ram_gbps=ram_gbps)
        picks = table_on(computer.now()).picks
        assert picks.best == before and "replaces" not in picks.reason
    computer.change(gpus=(card(49152, 960, name="RTX 6000"),))
    why = f"It replaces {before.partition(':')[2]}, because this computer's hardware has changed."
    assert why in suggest(computer.now(), {}, Task()).picks[0].notes
    picks = table_on(computer.now()).picks
    assert picks.best != before and why in picks.reason


def test_another_first_model_says_that_a_measurement_or_the_engine_is_why(computer):
    computer.machine = machine(ram_gib=32, ram_gbps=77)

    def first():
        return suggest(computer.now(), {}, Task()).picks[0]

    before = first()
    record_measurement(computer.workspace, before.row.launch, Measurement(2.0, None, None))
    after = first()
    assert after.notes[0].startswith(f"It replaces {before.family.title}, because the measurements")
    computer.engine = replace(computer.engine, capabilities=Capabilities(build=12_774))
    assert first().notes == (f"It replaces {after.family.title}, because the engine has changed.",)


def test_a_long_context_moves_the_star_only_if_it_does_not_suit_the_pick(computer):
    computer.change(gpus=(card(24576, 936, name="RTX 3090"),))
    usual, short, long, again = (
        table_on(computer.now(), DENSE, **options)
        for options in ({}, {"context": 4096}, {"context": 262_144}, {})
    )
    assert usual.picks.best == short.picks.best == again.picks.best != long.picks.best
    assert "replaces" not in again.picks.reason


def test_a_download_that_is_about_as_good_becomes_the_pick(computer):
    snapshot = computer.now()
    fitting = open_fitting(snapshot, HEADLINE, {}, Task(), online=False)
    table = fit_table(fitting, {}, Task())
    (best,) = (row.model for row in table.rows if row.model.ref == table.picks.best)
    others = [model for model in fitting.repository.models if model is not best]

    def picks_with(downloaded):
        here = downloaded.with_files(lambda file: replace(file, path=computer.workspace.home))
        models = tuple(here if m is downloaded else m for m in fitting.repository.models)
        repository = replace(fitting.repository, models=models)
        return fit_table(replace(fitting, repository=repository), {}, Task()).picks

    assert picks_with(others[0]).best == best.ref  # That has under two bits.
    twin = min(others, key=lambda model: abs(model.size_bytes - best.size_bytes))
    picks = picks_with(twin)
    assert picks.best == twin.ref and "because it is on this computer already" in picks.reason


def test_the_usual_memory_is_learnt_from_earlier_days(computer, monkeypatch):
    workspace = computer.workspace
    before = table_on(computer.now()).picks.best
    today = usual_memory._today()

    def on_day(number, *free_mib):
        monkeypatch.setattr(usual_memory, "_today", lambda: today + number)
        for each in free_mib:
            note_free_memory(workspace, replace(computer.machine, ram_free_mib=each))
        return usual_machine(RTX_3060, learnt_free_mib(workspace, RTX_3060)).ram_free_mib

    days = [(8000, 2000), (30_000,), (7000,), (3000,), (8500,), (31_000,)]
    assert [on_day(n, *free) for n, free in enumerate(days)] == [20_480] * 5 + [8000]
    picks = table_on(computer.now()).picks
    assert picks.best != before and "different amount of memory free" in picks.reason


def test_a_launch_names_the_fewest_programs_that_are_worth_closing(computer):
    def advice(free_mib, *programs):
        computer.change(ram_free_mib=free_mib)
        computer.programs = programs
        snapshot = computer.now()
        shown = preview(snapshot, Request(Q4_K_M), Task())
        said = closing_advice(snapshot, shown.launch)
        assert said is None or shown.bottlenecks[0] == said
        return said, snapshot, shown.launch

    chrome, steam, notes = Program("Chrome", 9000), Program("Steam", 6000), Program("Notes", 300)
    assert advice(30_000, notes)[0] is advice(10_000, notes)[0] is None
    assert advice(10_000, notes, steam, chrome)[0].startswith("Chrome holds 8.8 GiB of RAM. If you")
    said, snapshot, launch = advice(3000, notes, steam, chrome)
    assert said.startswith("Chrome and Steam hold") and "should fit in memory" in said
    with pytest.raises(FitroomError, match="Chrome and Steam hold"):
        require_fit(snapshot, launch)
    computer.change(ram_mib=65_536, gpus=(card(24576, 936, taken_mib=18_000, id="CUDA0"),))
    said = advice(50_000, chrome, Program("Game", 500, {"CUDA0": 17_400}))[0]
    assert said.startswith("Game holds 500 MiB of RAM and 17 GiB of GPU") and "instead of" in said


@pytest.mark.parametrize(("argument", "count"), [("other", 1), ("fitroom", 0)])
def test_a_real_program_is_found_with_its_memory_unless_it_is_ours(argument, count, monkeypatch):
    holding = "held = b'x' * (300 << 20); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", holding, argument], **pipes) as child:
        child.stdout.readline()
        process = psutil.Process(child.pid)
        started = [process, *process.children()]  # On Windows, python.exe may be a launcher.
        monkeypatch.setattr(psutil, "process_iter", lambda: started)
        programs = running_programs(())
        child.communicate(b"\n")
    assert len(programs) == count
    assert all("python" in p.name.lower() and 300 <= p.ram_mib < 350 for p in programs)


@pytest.mark.parametrize(
    ("executable", "name"),
    [
        ("/Applications/Google Chrome.app/Contents/Helper (GPU).app/MacOS/Helper", "Google Chrome"),
        ("C:/Program Files/Edge/msedge.EXE", "Microsoft Edge"),
        ("/opt/odd/a\x1b[2Jb", "a[2Jb"),
    ],
)
def test_a_program_has_the_name_that_its_user_knows(executable, name):
    assert program_name(executable) == name
