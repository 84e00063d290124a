"""Things that went wrong for people at the window."""

import pytest
from PySide6.QtCore import QEvent, QPoint, QPointF, Qt
from PySide6.QtGui import QMouseEvent, QWheelEvent
from PySide6.QtWidgets import QApplication, QLabel

from fitroom.cli.main import run_command
from fitroom.client.client import Client
from fitroom.core.options import Aim
from fitroom.core.task import Task
from fitroom.launch.server_settings import ServerSettings
from fitroom.models.find import find_model
from fitroom.models.library.collection import add_paths, list_library
from fitroom.ui.application import open_main_window, remember_window
from fitroom.ui.kit.job import finish_jobs
from fitroom.ui.kit.theme import apply_text_size
from tests.rig.hub import Fault
from tests.rig.small_models import model_file, projector_file

PEBBLE = "Maker/Pebble-GGUF:Q4_0"
LONG = {"qwen35moe.context_length": 262_144}
LEFT, CTRL = Qt.MouseButton.LeftButton, Qt.KeyboardModifier.ControlModifier


@pytest.fixture
def ran(monkeypatch):
    """The requests that reach the client, which starts no engine."""
    requests = []
    monkeypatch.setattr(Client, "run", lambda _, request, task: requests.append(request))
    return requests


@pytest.fixture
def reopen(runtime, qtbot):
    def reopen():
        window = open_main_window(runtime)
        qtbot.addWidget(window, before_close_func=lambda _: finish_jobs())
        return window

    return reopen


@pytest.fixture
def downloading(hub, publish, window, user, runtime):
    """A launch whose download has stopped half way."""
    publish("Maker/Pebble-GGUF", "Pebble-Q4_0.gguf", rows=3000)
    table_of(user, PEBBLE)
    model = find_model(runtime.workspace, PEBBLE, Task())
    hub.faults.append(Fault("stall", 100_000))
    window.launch(lambda task: runtime.downloads.fetch(model, task))
    user.presses("Download", user.dialog())
    user.waits(hub.stalled.is_set)
    return lambda: [each.state for each in runtime.downloads.state.value.downloads]


def table_of(user, source, window=None):
    window = window or user.window
    window.show_source(str(source))
    browser = window.page("models").browser
    user.waits(lambda: browser.view and browser.view.row.plan and not browser.reader.job.busy)
    return browser


def test_the_first_click_runs_the_first_pick_for_the_chosen_aim(window, user, ran, reopen):
    window.show_page("models")
    picks = window.page("models").picks
    user.presses("Coding agent")
    user.waits(lambda: picks.found and picks.found.aim is Aim.AGENT)
    user.presses("Run", picks.cards[0])
    user.waits(lambda: window.page_name == "chat")
    assert [(r.ref, r.options) for r in ran] == [(picks.cards[0].ref, {"aim": Aim.AGENT})]
    window.show_page("models")
    user.presses("Details", picks.cards[0])
    browser = window.page("models").browser
    user.waits(lambda: browser.view)
    assert browser.view.row.model.ref == ran[0].ref
    remember_window(window)
    user.waits(reopen().page("models").browser.isVisible)


def test_a_download_goes_on_when_another_model_is_run(downloading, window, user, ran):
    user.waits(lambda: "Downloading" in window.page("models").browser.table.state_of(0))
    window.run("starter", {})
    user.waits(lambda: window.page_name == "chat")
    finish_jobs()
    assert downloading() == ["running"]


def test_cancel_pauses_a_download_and_its_row_says_so(downloading, window, user):
    user.presses("Cancel", window.progress)
    user.waits(lambda: "Paused" in window.page("models").browser.table.state_of(0))
    assert downloading() == ["paused"]


def test_quitting_during_a_download_says_what_will_happen(downloading, window, user, qapp):
    qapp.setQuitOnLastWindowClosed(True)
    user.waits(window.strip.downloads.isVisible)
    assert not window.close()
    user.reads("the download continues the next time")
    user.presses("Quit")
    assert not window.isVisible()


def test_the_second_click_of_a_double_click_does_not_cancel(window, user, qtbot):
    window.launch(lambda task: task.cancel.sleep(60))
    user.waits(lambda: user.buttons("Cancel"))
    cancel, at, pressed = window.progress.cancel, QPointF(5, 5), []
    cancel.clicked.connect(lambda: pressed.append(True))
    for kind in (QEvent.Type.MouseButtonDblClick, QEvent.Type.MouseButtonRelease):
        QApplication.sendEvent(
            cancel, QMouseEvent(kind, at, at, LEFT, LEFT, Qt.KeyboardModifier.NoModifier)
        )
    assert not pressed
    user.presses("Cancel")
    user.waits(lambda: not window.launching)


def test_choices_are_remembered_for_one_model(window, user, qtbot, ran, reopen, tmp_path):
    one, other = (model_file(tmp_path / f"{n}-Q4_0.gguf", n, extra=LONG) for n in ("Ash", "Oak"))
    add_paths(window.runtime.workspace, [one], Task())
    browser = table_of(user, one)
    user.presses("Coding agent", browser)
    user.waits(lambda: browser.view.row.plan.context == 131_072)
    qtbot.keyClick(browser.option_bar.slider, Qt.Key.Key_Left)
    user.presses("Run", browser.details)
    user.waits(lambda: window.page_name == "chat")
    assert table_of(user, other).view.row.plan.context == 32_768
    again = reopen()
    again.show_page("library")
    user.presses("Run", again.page("library"))
    user.waits(lambda: len(ran) == 2)
    assert ran[0].options == ran[1].options == {"aim": Aim.AGENT, "context": 98_304}
    assert table_of(user, one, again).view.row.plan.context == 98_304


def test_show_fit_never_shows_the_previous_model(window, user, tmp_path):
    one, other = (model_file(tmp_path / f"{n}-Q4_0.gguf", n) for n in ("Ash", "Oak"))
    add_paths(window.runtime.workspace, [other], Task())
    browser = table_of(user, one)
    browser.option_bar.changed.emit()  # a plan of the old model is on its way
    window.show_page("library")
    user.presses("Show fit")
    assert not browser.table.rowCount() and not user.buttons("Run", browser)
    user.waits(lambda: browser.view)
    assert browser.view.row.model.path == other


def test_a_dropped_setting_is_told_once_and_stays_with_the_plan(window, user, llama_server, tiny):
    def run_from_the_library():
        user.presses("Library")
        user.presses("Run", window.page("library"))
        user.waits(lambda: window.page_name == "chat")

    dropped = ("--ctx", 1024, "--set", "moe_cache_mib=100", "--default")
    for arguments in (
        ("engine", "add", llama_server),
        ("models", "add", tiny),
        ("profile", "create", tiny, "Blog", *dropped),
    ):
        assert run_command(list(map(str, arguments))) == 0
    window.runtime.workspace.settings.update(ServerSettings, port=0)
    run_from_the_library()
    (warning,) = window.runtime.client.state.value.launch.plan.warnings
    assert "expert cache" in warning.lower() and user.text().count(warning) == 1
    user.presses("Settings")
    assert warning not in user.text()
    run_from_the_library()
    assert warning not in user.text()
    user.presses("Server")
    window.page("server").tabs.setCurrentIndex(3)
    user.reads(warning)


@pytest.mark.parametrize("folder", ["ours", "theirs"])
def test_a_projector_from_another_folder_is_named(window, user, qtbot, tmp_path, folder):
    path = model_file(tmp_path / "ours" / "Ash-Q4_0.gguf", "Ash")
    projector = projector_file(tmp_path / folder / "mmproj-F16.gguf", name="")
    add_paths(window.runtime.workspace, {path.parent, projector.parent}, Task())
    list_library(window.runtime.workspace, Task())
    browser = table_of(user, path)
    qtbot.keyClick(browser.option_bar.images, Qt.Key.Key_Space)
    user.waits(lambda: browser.view.row.plan.vision)
    assert (f"{projector}, from another folder" in user.text()) == (folder == "theirs")


def test_the_text_size_changes_and_is_remembered(window, user, qtbot, qapp, reopen):
    window.show_page("chat")
    window.activateWindow()
    user.waits(window.isActiveWindow)
    texts = [*window.findChildren(QLabel), window.page("chat").composer.box]
    before = [text.font().pixelSize() for text in texts]
    qtbot.keyClick(window, Qt.Key.Key_Equal, CTRL)
    at, none = QPointF(300, 300), Qt.MouseButton.NoButton
    turn = QWheelEvent(at, at, QPoint(), QPoint(0, 120), none, CTRL, Qt.NoScrollPhase, False)
    QApplication.sendEvent(window.windowHandle(), turn)
    shown = [(t, size) for t, size in zip(texts, before, strict=True) if t.isVisible()]
    assert [t.font().pixelSize() for t, _ in shown] == [round(size * 1.25) for _, size in shown]
    remember_window(window)
    apply_text_size(qapp, 100)
    assert reopen().font().pixelSize() == round(13 * 1.25)


def test_in_a_narrow_window_the_sidebars_give_way(window, user):
    window.resize(800, 640)
    window.show_page("chat")
    user.presses("Options")
    QApplication.processEvents()
    assert window.page("chat").sidebar.isHidden() and not user.buttons("Library")
    assert window.width() == 800
