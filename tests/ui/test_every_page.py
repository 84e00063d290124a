"""What must hold on each page, whoever builds it."""

import pytest
from PySide6.QtCore import QPoint, Qt
from PySide6.QtWidgets import (
    QAbstractButton,
    QAbstractItemView,
    QAbstractSpinBox,
    QApplication,
    QComboBox,
    QHeaderView,
    QLabel,
    QLineEdit,
    QPlainTextEdit,
    QScrollArea,
    QSlider,
    QTabWidget,
    QTextEdit,
)

from fitroom.domain.task import Task
from fitroom.library.collection import add_paths
from fitroom.ui.kit import terms
from fitroom.ui.kit.job import Job
from fitroom.ui.kit.notices import Banner
from fitroom.ui.window import PAGES
from tests.rig.small_models import model_file

INPUTS = (
    QAbstractItemView,
    QAbstractSpinBox,
    QComboBox,
    QLineEdit,
    QPlainTextEdit,
    QSlider,
    QTextEdit,
)


def is_part_of_an_input(widget):
    parent = widget.parent()
    return parent is not None and (isinstance(parent, INPUTS) or is_part_of_an_input(parent))


def is_in_a_group(widget):
    """Tab reaches one button of a group, and the arrow keys reach the others."""
    return isinstance(widget, QAbstractButton) and widget.group() is not None


def tab_through(qtbot):
    """The controls that Tab reaches, and those of them that look the same with the focus."""
    reached, unmarked = [], []
    qtbot.keyClick(QApplication.focusWidget(), Qt.Key.Key_Tab)
    while (control := QApplication.focusWidget()) not in reached:
        reached.append(control)
        focused = control.grab().toImage()
        qtbot.keyClick(control, Qt.Key.Key_Tab)
        has_caret = isinstance(control, QTextEdit | QPlainTextEdit)
        if control.grab().toImage() == focused and not has_caret:
            unmarked.append(control)
    return reached, unmarked


@pytest.mark.parametrize("name", PAGES)
def test_a_page_fits_a_small_screen_and_works_from_the_keyboard(window, user, qtbot, name):
    window.resize(800, 720)
    window.show_page(name)
    window.activateWindow()
    page = window.page(name)
    user.waits(lambda: window.isActiveWindow() and (name != "models" or page.picks.found))
    user.waits(lambda: not any(job.busy for job in window.findChildren(Job)))
    needed = window.minimumSizeHint()
    assert needed.width() <= 800
    assert needed.height() <= 640  # 720 less a title bar and a task bar
    labelled = {label.buddy() for label in page.findChildren(QLabel)}
    controls = [w for kind in (*INPUTS, QAbstractButton) for w in page.findChildren(kind)]
    unnamed = [
        f"{type(control).__name__} in {type(control.parent()).__name__}"
        for control in controls
        if not (control.accessibleName() or control in labelled or is_part_of_an_input(control))
        and not isinstance(control, QHeaderView)
        and not (isinstance(control, QAbstractButton) and control.text())
    ]
    assert not unnamed
    reached, unmarked = tab_through(qtbot)
    assert not unmarked
    usable = [c for c in controls if c.isVisible() and c.isEnabled() and not is_part_of_an_input(c)]
    assert not [c for c in usable if c not in reached and not is_in_a_group(c)]


@pytest.fixture
def each_tab(window, user, tmp_path):
    """Shows each tab of a page in turn, 800 pixels wide, once its work is done."""
    add_paths(window.runtime.workspace, [model_file(tmp_path / "Ash-Q4_0.gguf")], Task())
    window.resize(800, 640)

    def settle():
        for _ in range(3):  # one piece of work starts the next
            user.qtbot.wait(30)
            user.waits(lambda: not any(job.busy for job in window.findChildren(Job)))

    def show(name):
        window.show_page(name)
        settle()
        tabs = window.page(name).findChild(QTabWidget)
        for place in range(tabs.count() if tabs else 1):
            if tabs:
                tabs.setCurrentIndex(place)
                settle()
            yield tabs.tabText(place) if tabs else name

    return show


def places(part):
    QApplication.processEvents()
    controls = (w for kind in (*INPUTS, QAbstractButton) for w in part.findChildren(kind))
    return {each: each.mapTo(part.window(), QPoint()) for each in controls if each.isVisible()}


@pytest.mark.parametrize("name", PAGES)
def test_each_tab_fits_800_pixels_and_no_notice_moves_its_controls(window, each_tab, name):
    for tab in each_tab(name):
        page = window.page(name)
        assert window.minimumSizeHint().width() <= 800, tab
        areas = [area for area in page.findChildren(QScrollArea) if area.isVisible()]
        assert not any(area.horizontalScrollBar().maximum() for area in areas), tab
        fixed = page.composer if name == "chat" else page  # a transcript gives way, as to a message
        before = places(fixed)
        banners = [each for each in window.findChildren(Banner) if each.property("stacked")]
        for banner in banners:
            banner.say("Something happened.")
        assert places(fixed) == before, tab
        middle = window.banner.text.mapTo(window, window.banner.text.rect().center())
        assert window.childAt(middle) is window.banner.text
        for banner in banners:
            banner.hide()
        QApplication.processEvents()


def test_a_pages_notice_stays_with_its_page(window, user):
    window.page("library").banner.say("Moved 3 GB.")
    shown = []
    for name in ("library", "chat", "library"):
        window.show_page(name)
        shown.append("Moved 3 GB." in user.text())
    assert shown == [True, False, True]


def test_pages_open_from_the_keyboard(window, user, qtbot):
    window.activateWindow()
    user.waits(window.isActiveWindow)
    for number, name in enumerate(PAGES, 1):
        qtbot.keyClick(window, str(number), Qt.KeyboardModifier.ControlModifier)
        assert window.page_name == name
    assert window.page("settings").isVisible()
    qtbot.keyClick(user.buttons("Settings")[0], Qt.Key.Key_Up)
    assert window.page_name == "engines"
    qtbot.keyClick(window, Qt.Key.Key_F1)
    user.reads(terms.KV_CACHE)
