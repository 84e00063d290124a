"""What must hold on each page, whoever builds it."""

import pytest
from PySide6.QtCore import Qt
from PySide6.QtWidgets import (
    QAbstractButton,
    QAbstractItemView,
    QAbstractSpinBox,
    QComboBox,
    QHeaderView,
    QLabel,
    QLineEdit,
    QPlainTextEdit,
    QSlider,
    QTextEdit,
)

from fitroom.ui.window import PAGES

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


@pytest.mark.parametrize("name", PAGES)
def test_a_page_fits_a_small_screen_and_names_its_controls(window, name):
    window.show_page(name)
    page = window.page(name)
    needed = window.minimumSizeHint()
    assert needed.width() <= 1280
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


def test_pages_open_from_the_keyboard(window, user, qtbot):
    window.activateWindow()
    user.waits(window.isActiveWindow)
    for number, name in enumerate(PAGES, 1):
        qtbot.keyClick(window, str(number), Qt.KeyboardModifier.ControlModifier)
        assert window.page_name == name
    assert window.page("settings").isVisible()
