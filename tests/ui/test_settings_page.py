import pytest
from PySide6.QtCore import Qt

from fitroom.ui.kit.theme import DARK, colours
from fitroom.ui.preferences import WindowSettings
from fitroom.ui.settings.values import read_preferences


@pytest.fixture
def enter(window, user, qtbot):
    window.show_page("settings")
    fields = window.page("settings").fields
    user.waits(fields["port"].edit.isEnabled)

    def enter(name, text):
        fields[name].edit.setText(text)
        qtbot.keyClick(fields[name].edit, Qt.Key.Key_Return)
        user.waits(lambda: "aved." in fields[name].hint.text())
        return fields[name].hint.text()

    return enter


def test_each_field_is_saved_and_secrets_stay_out_of_the_settings(
    enter, workspace, tmp_path, nowhere
):
    typed = {
        "folder": str(tmp_path / "my models"),
        "port": "9123",
        "key": "a-long-enough-key",
        "token": "hf_secret",
        "mirror": nowhere,
        "speed_cap": "2.5",
        "reserve": "0",
    }
    for name, text in typed.items():
        assert enter(name, text).startswith("Saved")
    assert read_preferences(workspace) == typed
    stored = (workspace.home / "settings.json").read_text()
    assert "hf_secret" not in stored
    assert "a-long-enough-key" not in stored


def test_a_wrong_value_names_the_cause_and_changes_nothing(enter, workspace):
    before = read_preferences(workspace)
    assert "from 1 to 65535" in enter("port", "99999")
    assert "full path" in enter("folder", "models")
    assert "8 to 256" in enter("key", "a,b")
    assert "https://" in enter("mirror", "hf-mirror")
    assert "'nan'" in enter("speed_cap", "nan")
    assert read_preferences(workspace) == before


def test_the_theme_changes_at_once_and_is_kept(enter, window, user, workspace):
    window.page("settings").theme.activated.emit(2)
    assert colours() is DARK
    user.waits(lambda: workspace.settings.read(WindowSettings).theme == "dark")


def test_a_refusal_goes_when_the_mistake_is_undone(enter, window, qtbot):
    field = window.page("settings").fields["speed_cap"]
    assert "Not saved" in enter("speed_cap", "fast")
    field.edit.clear()
    qtbot.keyClick(field.edit, Qt.Key.Key_Return)
    assert "Not saved" not in field.hint.text()


def test_the_report_is_copied_without_the_key(enter, user, qapp):
    enter("key", "a-long-enough-key")
    user.presses("Copy a report")
    user.reads("on the clipboard")
    assert "RAM" in qapp.clipboard().text()
    assert "a-long-enough-key" not in qapp.clipboard().text()
