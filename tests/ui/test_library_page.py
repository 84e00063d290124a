import pytest
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QLineEdit

from fitroom.core.task import Task
from fitroom.models.find import find_model
from fitroom.models.library.pull import pull
from tests.rig.hub import Fault
from tests.rig.small_models import flip_last_byte, model_file

REPO = "Maker/Pebble-GGUF"
REF = f"{REPO}:Q4_0"


@pytest.fixture
def page(window):
    window.show_page("library")
    return window.page("library")


@pytest.fixture
def pulled(workspace, publish):
    publish(REPO, "Pebble-Q4_0.gguf")
    return pull(workspace, find_model(workspace, REF, Task()), Task())


def names(page):
    return [entry.model.name for entry in page.table.entries]


def test_a_download_is_paused_resumed_and_then_listed(page, user, runtime, hub, publish):
    user.reads("No models on this computer yet")
    publish(REPO, "Pebble-Q4_0.gguf", rows=3000)
    hub.faults.append(Fault("stall", 100_000))
    runtime.downloads.add(find_model(runtime.workspace, REF, Task()))
    folder = runtime.workspace.models_folder()  # the hub has sent it sooner than we have read it
    user.waits(lambda: [part.stat().st_size for part in folder.rglob("*.part")] == [100_000])
    user.presses("Pause", page)
    user.reads("100 kB of 204 kB")
    user.presses("Resume", page)
    user.waits(lambda: names(page) == ["Pebble"] and page.downloads.isHidden())
    user.reads("204 kB used")


def test_a_failed_download_says_why_and_can_be_cancelled(page, user, runtime, hub, publish):
    publish(REPO, "Pebble-Q4_0.gguf")
    hub.gated[REPO] = "secret"
    runtime.downloads.add(find_model(runtime.workspace, REF, Task()))
    user.reads("Failed. Pebble-Q4_0.gguf is gated")
    assert user.buttons("Retry", page)
    user.presses("Cancel", page.downloads)
    user.waits(page.downloads.isHidden)


def test_verify_then_delete_from_the_keyboard(pulled, page, user, qtbot):
    user.presses("Verify", page)
    user.reads("is intact")
    flip_last_byte(pulled.path)
    user.presses("Refresh", page)
    user.waits(lambda: not page.table.entry.verified)
    user.presses("Verify", page)
    user.waits(lambda: user.buttons("Repair and run", page))
    qtbot.keyClick(page.table, Qt.Key.Key_Delete)
    user.reads("cannot be undone")
    assert pulled.path.exists()
    user.presses("Delete")
    user.reads("No models on this computer yet")
    assert not pulled.path.exists()


def test_a_dropped_file_is_selected_run_and_forgotten(
    pulled, page, user, window, tmp_path, monkeypatch
):
    ran = []
    monkeypatch.setattr(window, "run_remembered", lambda ref, _: ran.append(ref))
    path = model_file(tmp_path / "Zed & co-Q8_0.gguf")
    page.add_paths([path])
    user.reads(path.name)
    user.presses("Run", page)
    page.findChild(QLineEdit).setText("fitroom PEBBLE")
    user.presses("Run", page)
    assert ran == [str(path), REF]
    page.findChild(QLineEdit).setText("zed")
    user.presses("Forget…", page)
    user.presses("Forget")
    user.waits(lambda: names(page) == ["Pebble"])
    assert path.exists()


def test_a_dropped_text_file_is_refused(page, user, tmp_path):
    (tmp_path / "notes.gguf").write_text("hello")
    page.add_paths([tmp_path / "notes.gguf"])
    user.reads("notes.gguf is not a GGUF file")


def test_the_folder_moves_after_a_question(pulled, page, user, tmp_path):
    user.waits(lambda: names(page))
    page.move_folder(tmp_path / "elsewhere")
    user.presses("Move")
    user.reads(f"Downloads go to {tmp_path / 'elsewhere'}")
    assert page.table.entry.path.is_relative_to(tmp_path / "elsewhere")
