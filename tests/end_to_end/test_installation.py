"""Fitroom as it is started outside the tests: from a wheel, from ./run, and without a screen."""

import json
import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.rig.display import virtual_display

ROOT = Path(__file__).parents[2]
NO_SCREEN = {"DISPLAY": "", "WAYLAND_DISPLAY": "", "QT_QPA_PLATFORM": ""}
only_on_linux = pytest.mark.skipif(sys.platform != "linux", reason="other systems have a screen")


def test_a_wheel_carries_its_resources(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    script = (
        "import json; from fitroom.storage.resources import resource;"
        "print(json.dumps(str(resource())), flush=True);"
        "from fitroom.__main__ import main; main()"
    )
    arguments = ["fit", "unsloth/Qwen3.6-35B-A3B-MTP-GGUF", "--machine", "rtx-3060", "--json"]
    output = subprocess.check_output(
        [sys.executable, "-c", script, *arguments], cwd=tmp_path / "site", text=True
    )
    resources, table = output.splitlines()
    assert Path(json.loads(resources)).is_relative_to(tmp_path.resolve())
    assert sum(quant["recommended"] for quant in json.loads(table)["quants"]) == 1


def test_no_command_loads_qt():
    script = (
        "import sys; from fitroom.cli.main import run_command; run_command(['--help']);"
        "sys.exit('PySide6' in sys.modules)"
    )
    assert "Commands:" in subprocess.check_output([sys.executable, "-c", script], text=True)


@only_on_linux
@pytest.mark.parametrize("display", ["", ":4567"])
def test_without_a_display_it_points_to_ask(fitroom, display):
    said = fitroom(status=1, env=NO_SCREEN | {"DISPLAY": display}).stderr
    assert "no display" in said
    assert "fitroom ask" in said


def test_wrong_usage_is_status_two_and_json(fitroom):
    error = fitroom("plan", "starter", "--mtp", "lots", "--json", status=2).json["error"]
    assert error["code"] == "usage"
    assert "'lots'" in error["message"]


@only_on_linux
def test_missing_libraries_are_named_where_they_cannot_be_installed(rig, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bootstrap")
    import system_packages

    monkeypatch.setattr(system_packages, "_as_root", lambda: None)
    absent = system_packages.Need("libfitroom-absent.so.1", "libabsent1")
    with pytest.raises(SystemExit, match=r"sudo apt-get install .*recommends libabsent1$"):
        system_packages.ensure([*system_packages.QT, absent])


def test_the_window_comes_back_as_it_was_left(rig, workspace):
    script = """if True:
        from fitroom.__main__ import main
        from fitroom.ui.window import MainWindow
        def painted(window):
            print(window.page_name, window.width(), window.height(), flush=True)
            window.show_page("settings")
            window.resize(1300, 801)
            raise ValueError("a slot went wrong")
        def shown(window, error):
            print(error.message, flush=True)
        MainWindow._wake, MainWindow.show_error = painted, shown
        raise SystemExit(main())"""
    seen = []
    with virtual_display():
        for _ in range(2):
            command = [sys.executable, "-c", script]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as app:
                seen.append(app.stdout.readline().strip())
                shown = app.stdout.readline()
                os.kill(app.pid, signal.SIGTERM)
            assert app.returncode == 0
            assert "a slot went wrong" in shown
    assert seen == ["models 1280 720", "settings 1300 801"]
    assert "Traceback" in (workspace.logs / "fitroom.log").read_text()
