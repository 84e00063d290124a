"""Starting at login. The files of Linux and macOS are tested on both of those systems."""

import importlib
import json
import os
import plistlib
import subprocess
import sys
from pathlib import Path

import pytest

from fitroom.client import login
from fitroom.client.login import entry_name, set_start_at_login, starts_at_login
from fitroom.core.errors import FitroomError
from fitroom.storage.workspace import Workspace
from tests.fixtures.windows import needs_a_shell, needs_the_registry, on_every_system

pytestmark = on_every_system

PROGRAM = [sys.executable, "-m", "fitroom"]
AWKWARD = "张 é 'a' \"b\" 100% %f %% $HOME `c` \\d ~#&;<>|*?()\t\n"
RUN = r"Software\Microsoft\Windows\CurrentVersion\Run"
APPROVED = r"Software\Microsoft\Windows\CurrentVersion\Explorer\StartupApproved\Run"
# This prints and changes its record of disabled services as the real launchctl does.
LAUNCHCTL = """#!/bin/sh
case "$1" in
print-disabled) cat "$0.disabled" ;;
enable) echo "\\"${2##*/}\\" => enabled" >"$0.disabled" ;;
*) exit 64 ;;
esac
"""


def command_for(workspace, program=PROGRAM):
    return [*program, "--home", str(workspace.home), "serve", "--background"]


def use_system(monkeypatch, name):
    monkeypatch.setattr(login, "system", importlib.import_module(f"fitroom.client.login_{name}"))


@pytest.fixture
def autostart(monkeypatch):
    """Act as Linux, and return the folder of the entries."""
    use_system(monkeypatch, "linux")
    return Path.home() / ".config" / "autostart"


@pytest.fixture
def launchd_record(tmp_path, monkeypatch):
    """The file in which a stand-in for launchctl keeps the services that are disabled."""
    program = tmp_path / "bin" / "launchctl"
    program.parent.mkdir()
    program.write_text(LAUNCHCTL)
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)
    record = program.with_suffix(".disabled")
    record.write_text('disabled services = {\n\t"com.apple.Siri.agent" => disabled\n}\n')
    return record


@pytest.fixture
def launch_agents(monkeypatch, launchd_record):
    """Act as macOS, and return the folder of the agents."""
    use_system(monkeypatch, "macos")
    return Path.home() / "Library" / "LaunchAgents"


@pytest.fixture(params=["autostart", "launch_agents"])
def entries(request):
    return request.getfixturevalue(request.param)


@needs_a_shell
class TestEntriesThatAreFiles:
    def test_the_entry_is_the_only_state(self, entries, workspace):
        assert not starts_at_login(workspace)
        set_start_at_login(workspace, True, PROGRAM)
        set_start_at_login(workspace, True, PROGRAM)
        assert starts_at_login(workspace)
        assert not workspace.home.exists()
        (entry,) = entries.iterdir()
        entry.unlink()
        assert not starts_at_login(workspace)

    def test_turning_one_data_folder_off_leaves_another_on(self, entries, workspace, tmp_path):
        other = Workspace(tmp_path / "other")
        set_start_at_login(workspace, True, PROGRAM)
        assert not starts_at_login(other)
        set_start_at_login(other, True, PROGRAM)
        set_start_at_login(workspace, False, PROGRAM)
        set_start_at_login(workspace, False, PROGRAM)
        assert not starts_at_login(workspace)
        assert starts_at_login(other)
        assert len(list(entries.iterdir())) == 1

    def test_a_link_to_the_data_folder_shares_its_entry(self, entries, workspace, tmp_path):
        workspace.prepare()
        link = tmp_path / "link"
        link.symlink_to(workspace.home)
        set_start_at_login(workspace, True, PROGRAM)
        assert starts_at_login(Workspace(link))

    @pytest.mark.parametrize("damage", [b"", b"\xff\x00", b"<?xml version='1.0'?><plist><dict>"])
    def test_a_damaged_entry_is_off_and_can_be_replaced(self, entries, workspace, damage):
        set_start_at_login(workspace, True, PROGRAM)
        (entry,) = entries.iterdir()
        entry.write_bytes(damage)
        assert not starts_at_login(workspace)
        set_start_at_login(workspace, True, PROGRAM)
        assert starts_at_login(workspace)

    def test_a_folder_that_cannot_be_made_is_named(self, entries, workspace):
        entries.parent.mkdir(parents=True)
        entries.write_text("A file is in the way.")
        assert not starts_at_login(workspace)
        with pytest.raises(FitroomError, match="Cannot turn on starting at login") as raised:
            set_start_at_login(workspace, True, PROGRAM)
        assert raised.value.code == "start_at_login"
        assert str(entries) in raised.value.message

    def test_an_entry_that_cannot_be_read_or_removed_is_named(self, entries, workspace):
        set_start_at_login(workspace, True, PROGRAM)
        (entry,) = entries.iterdir()
        entry.unlink()
        entry.mkdir()
        with pytest.raises(FitroomError, match=f"Cannot tell whether .*{entry.name}"):
            starts_at_login(workspace)
        with pytest.raises(FitroomError, match=f"Cannot turn off .*{entry.name}"):
            set_start_at_login(workspace, False, PROGRAM)

    @pytest.mark.parametrize("name", ["bell\a", "not utf-8 \udcff"], ids=["control", "bytes"])
    def test_a_path_that_no_entry_can_hold_is_refused(self, entries, workspace, name):
        with pytest.raises(FitroomError, match=r"has a character that .* cannot hold"):
            set_start_at_login(workspace, True, [f"/opt/{name}/fitroom"])
        assert not entries.exists()


@needs_a_shell
class TestLinux:
    @pytest.mark.parametrize("folder", ["plain", "张 'a' \"b\" $c \\d", "a=b", AWKWARD])
    def test_the_desktop_starts_the_command_as_it_was_given(self, rig, autostart, tmp_path, folder):
        program = tmp_path / folder / "fitroom"
        program.parent.mkdir()
        program.symlink_to(sys.executable)
        script = "import json, sys; print(json.dumps(sys.orig_argv))"
        words = [str(program), "-c", script, ""]
        workspace = Workspace(tmp_path / AWKWARD)
        set_start_at_login(workspace, True, words)
        (entry,) = autostart.iterdir()
        # gio reads the entry with the library that GNOME and its relatives use at login.
        printed = subprocess.check_output(["gio", "launch", entry])
        assert json.loads(printed) == command_for(workspace, words)

    def test_the_command_is_quoted_as_the_specification_says(self, autostart):
        set_start_at_login(Workspace(Path("/5% $a\\b")), True, ["/opt/fitroom"])
        (entry,) = autostart.iterdir()
        expected = r'Exec=/opt/fitroom --home "/5%% \\$a\\\\b" serve --background'
        assert expected in entry.read_text().splitlines()

    @pytest.mark.parametrize(
        ("line", "is_on"),
        [
            ("Hidden=true", False),
            ("Hidden = true", False),
            ("X-GNOME-Autostart-enabled=false", False),
            ("Hidden=false", True),
            ("# Hidden=true", True),
            ("[Another group]\nHidden=true", True),
        ],
    )
    def test_the_switch_of_the_desktop_is_followed(self, autostart, workspace, line, is_on):
        set_start_at_login(workspace, True, PROGRAM)
        (entry,) = autostart.iterdir()
        entry.write_bytes(entry.read_bytes() + f"{line}\n".encode())
        assert starts_at_login(workspace) == is_on
        set_start_at_login(workspace, True, PROGRAM)
        assert starts_at_login(workspace)

    def test_only_an_absolute_xdg_folder_is_used(self, autostart, workspace, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "chosen"))
        set_start_at_login(workspace, True, PROGRAM)
        assert len(list(tmp_path.glob("chosen/autostart/*.desktop"))) == 1
        assert not autostart.exists()
        monkeypatch.setenv("XDG_CONFIG_HOME", "chosen")
        set_start_at_login(workspace, True, PROGRAM)
        assert len(list(autostart.glob("*.desktop"))) == 1


@needs_a_shell
class TestMacos:
    def test_the_agent_runs_once_and_leaves_the_service_alive(self, launch_agents, tmp_path):
        workspace = Workspace(tmp_path / AWKWARD)
        set_start_at_login(workspace, True, PROGRAM)
        (entry,) = launch_agents.glob("*.plist")
        assert plistlib.loads(entry.read_bytes()) == {
            "Label": entry.stem,
            "ProgramArguments": command_for(workspace),
            "RunAtLoad": True,
            "AbandonProcessGroup": True,
            "ProcessType": "Interactive",
        }

    def test_an_agent_that_is_disabled_in_its_file_is_off(self, launch_agents, workspace):
        set_start_at_login(workspace, True, PROGRAM)
        (entry,) = launch_agents.iterdir()
        agent = plistlib.loads(entry.read_bytes())
        entry.write_bytes(plistlib.dumps(agent | {"Disabled": True}))
        assert not starts_at_login(workspace)
        set_start_at_login(workspace, True, PROGRAM)
        assert starts_at_login(workspace)

    @pytest.mark.parametrize("word", ["disabled", "true"])
    def test_an_agent_that_is_disabled_in_launchd_is_off(
        self, launch_agents, launchd_record, workspace, word
    ):
        set_start_at_login(workspace, True, PROGRAM)
        launchd_record.write_text(f'\t"{entry_name(workspace)}" => {word}\n')
        assert not starts_at_login(workspace)
        set_start_at_login(workspace, True, PROGRAM)
        assert starts_at_login(workspace)

    def test_a_failure_of_launchctl_is_reported(self, launch_agents, launchd_record, workspace):
        launchd_record.unlink()
        with pytest.raises(FitroomError, match="launchctl print-disabled failed: cat"):
            set_start_at_login(workspace, True, PROGRAM)
        assert not launch_agents.exists()


@needs_the_registry
class TestWindows:
    @pytest.fixture
    def workspace(self):
        """A folder that need not exist. Its path is short, because the command has a limit."""
        workspace = Workspace(Path(f"C:/张 é 'a' 100% $b & {os.urandom(4).hex()}"))
        yield workspace
        set_start_at_login(workspace, False, PROGRAM)

    def read(self, path, workspace):
        import winreg

        with winreg.OpenKey(winreg.HKEY_CURRENT_USER, path) as key:
            return winreg.QueryValueEx(key, entry_name(workspace))[0]

    def set_switch(self, workspace, first_byte):
        import winreg

        switch = bytes([first_byte]) + bytes(11)
        with winreg.CreateKey(winreg.HKEY_CURRENT_USER, APPROVED) as key:
            winreg.SetValueEx(key, entry_name(workspace), 0, winreg.REG_BINARY, switch)

    def test_the_run_key_starts_the_command_as_it_was_given(self, workspace):
        words = [sys.executable, "-c", "import sys; print(ascii(sys.argv[1:]))", 'a "b" c\\']
        assert not starts_at_login(workspace)
        set_start_at_login(workspace, True, words)
        assert starts_at_login(workspace)
        line = self.read(RUN, workspace)
        assert line.startswith(f'"{sys.executable}" ')
        printed = subprocess.check_output(line, stdin=subprocess.DEVNULL, text=True)
        assert printed.strip() == ascii(command_for(workspace, words)[3:])

    @pytest.mark.parametrize(
        ("first_byte", "is_on"), [(2, True), (3, False), (6, True), (7, False)]
    )
    def test_the_switch_of_task_manager_is_followed(self, workspace, first_byte, is_on):
        set_start_at_login(workspace, True, PROGRAM)
        self.set_switch(workspace, first_byte)
        assert starts_at_login(workspace) == is_on
        set_start_at_login(workspace, True, PROGRAM)
        assert starts_at_login(workspace)

    def test_turning_it_off_leaves_nothing(self, workspace):
        set_start_at_login(workspace, True, PROGRAM)
        self.set_switch(workspace, 2)
        set_start_at_login(workspace, False, PROGRAM)
        assert not starts_at_login(workspace)
        for path in (RUN, APPROVED):
            with pytest.raises(FileNotFoundError):
                self.read(path, workspace)

    def test_a_command_that_is_too_long_is_refused(self, workspace):
        with pytest.raises(FitroomError, match="at most 260 characters"):
            set_start_at_login(workspace, True, ["C:\\" + "long\\" * 50 + "fitroomw.exe"])
        assert not starts_at_login(workspace)
