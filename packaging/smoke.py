"""Use the frozen app as a newcomer would: `python packaging/smoke.py [PROGRAM]`.

It works in an empty data folder, and installs a real engine and the starter model into it. On
Linux, run it under `xvfb-run`, with xdotool installed. If PROGRAM is the Windows installer, the app
is installed first and uninstalled afterwards.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import psutil

DIST = Path(__file__).resolve().parent.parent / "dist"
USUAL = {"darwin": "Fitroom.app/Contents/MacOS/fitroom", "win32": "fitroom/fitroom.exe"}
TIMEOUT_S = 900
SETTLING_S = 5


class App:
    def __init__(self, program: Path, home: Path, model: str) -> None:
        self.program, self.home, self.model = program, home, model
        own = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        self.environment = own | {"FITROOM_HOME": str(home)}

    def run(self, *arguments: str, **variables: str) -> str:
        done = subprocess.run(
            [self.program, *arguments],
            env=self.environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            encoding="utf-8",
            timeout=TIMEOUT_S,
        )
        require(done.returncode == 0, f"`fitroom {' '.join(arguments)}` failed. {done.stdout}")
        return done.stdout

    @contextmanager
    def running(self, *arguments: str, program: Path | None = None) -> Iterator[subprocess.Popen]:
        command = [program or self.program, *arguments]
        with subprocess.Popen(command, env=self.environment, stdout=subprocess.PIPE) as process:
            try:
                yield process
            finally:
                process.kill()

    def require_clean_log(self) -> None:
        for path in self.home.glob("logs/fitroom.log*"):
            log = path.read_text(encoding="utf-8")
            require("Traceback" not in log, f"The app logged a failure:\n{log}")


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise SystemExit(complaint)


def soon(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return bool(condition())


def is_complete(app: App) -> None:
    require(app.run("--version").startswith("fitroom "), "It does not print its version.")
    app.run(FITROOM_SELF_CHECK="1")
    require(json.loads(app.run("scan", "--json"))["ram_mib"], "The scan found no memory.")


def answers_with_the_starter(app: App) -> None:
    answer = app.run("ask", app.model, "What is the capital of France?", "--yes", "--json")
    require("Paris" in json.loads(answer)["content"], f"It answered {answer}")


def tries_a_model_on(app: App) -> None:
    measurement = json.loads(app.run("try", app.model, "--json"))
    require(measurement["decode_tps"] > 0, f"It measured {measurement}")


def takes_its_engine_along_when_killed(app: App) -> None:
    with app.running("serve", app.model, "--json") as process:
        ready = next(
            (e for e in map(json.loads, process.stdout) if e.get("event") == "ready"), None
        )
        require(ready, "The server did not start.")
        engine = psutil.Process(ready["pid"])
        ours = sys.platform == "linux" and "_internal" in engine.environ().get(
            "LD_LIBRARY_PATH", ""
        )
        require(not ours, "The engine was given the app's own libraries.")

    def gone() -> bool:
        with suppress(psutil.NoSuchProcess):
            return engine.status() == psutil.STATUS_ZOMBIE
        return True

    if not soon(gone, 2):
        engine.kill()
        raise SystemExit("The engine outlived the app.")


def visit_each_page(pid: int) -> None:
    # Not by polling: Xvfb resets, and turns the app away, whenever its last client leaves.
    search = f"xdotool search --sync --all --onlyvisible --pid {pid} --name .".split()
    try:
        subprocess.run([*search, "windowfocus", "--sync"], check=True, timeout=60)
    except subprocess.TimeoutExpired:
        raise SystemExit("No window appeared.") from None
    shortcuts = [f"ctrl+{number}" for number in range(9, 0, -1)]
    subprocess.run(["xdotool", "key", "--delay", "500", *shortcuts], check=True)


def opens_its_window(app: App) -> None:
    """Only X11 lets a script see the window. Elsewhere it must keep running and log no failure."""
    windowed = app.program.with_stem("fitroomw") if sys.platform == "win32" else app.program
    with app.running(program=windowed) as process:
        if sys.platform == "linux":
            visit_each_page(process.pid)
        require(not soon(lambda: process.poll() is not None, SETTLING_S), "The window closed.")


def use(app: App, engine_archive: str | None) -> None:
    if engine_archive:
        app.run("engine", "install", "--archive", engine_archive)
    for check in (
        is_complete,
        opens_its_window,
        answers_with_the_starter,
        tries_a_model_on,
        takes_its_engine_along_when_killed,
    ):
        check(app)
        app.require_clean_log()
        print(f"ok: it {check.__name__.replace('_', ' ')}", flush=True)


@contextmanager
def login_entry(name: str, program: Path) -> Iterator[Callable[[], bool]]:
    """Add an entry that starts `program` at login, and yield a check that it is still there."""
    import winreg

    run = r"Software\Microsoft\Windows\CurrentVersion\Run"
    with winreg.CreateKey(winreg.HKEY_CURRENT_USER, run) as key:

        def exists() -> bool:
            try:
                winreg.QueryValueEx(key, name)
            except FileNotFoundError:
                return False
            return True

        winreg.SetValueEx(key, name, 0, winreg.REG_SZ, f'"{program}" serve --background')
        try:
            yield exists
        finally:
            if exists():
                winreg.DeleteValue(key, name)


@contextmanager
def installed(installer: Path, home: Path) -> Iterator[Path]:
    """The installed program. Its uninstaller must remove all of it, and none of the data."""
    import winreg

    folder = Path(os.environ["LOCALAPPDATA"], "Programs", "Fitroom")
    shortcut = Path(os.environ["APPDATA"], "Microsoft/Windows/Start Menu/Programs/Fitroom.lnk")

    def uninstall_command() -> str | None:
        entry = r"Software\Microsoft\Windows\CurrentVersion\Uninstall\Fitroom"
        with suppress(OSError), winreg.OpenKey(winreg.HKEY_CURRENT_USER, entry) as key:
            return winreg.QueryValueEx(key, "QuietUninstallString")[0]
        return None

    def traces() -> list[object]:
        return [folder.exists(), shortcut.exists(), uninstall_command()]

    require(not any(traces()), "Fitroom is installed already, and this test would uninstall it.")
    require(subprocess.call([installer, "/S"], timeout=TIMEOUT_S) == 0, "The installer failed.")
    require(all(traces()), "The installer left out the app, its shortcut or its uninstaller.")
    print("ok: it installs", flush=True)
    with (
        login_entry("fitroom-00000001", folder / "fitroomw.exe") as has_first,
        login_entry("fitroom-00000002", folder / "fitroomw.exe") as has_second,
        login_entry("fitroom-00000003", home / "fitroomw.exe") as has_another_copy,
    ):
        try:
            yield folder / "fitroom.exe"
            data = set(home.rglob("*"))
        finally:
            # The uninstaller hands over to a copy of itself, and ends.
            subprocess.call(uninstall_command(), timeout=TIMEOUT_S)
        require(soon(lambda: not any(traces()), 120), f"The uninstaller left something: {traces()}")
        require(not has_first() and not has_second(), "The uninstaller left a login entry.")
        require(has_another_copy(), "The uninstaller removed the login entry of another copy.")
    require(data <= set(home.rglob("*")), "The uninstaller deleted the user's data.")
    print("ok: it uninstalls, and keeps the data", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = DIST / USUAL.get(sys.platform, "fitroom/fitroom")
    parser.add_argument("program", nargs="?", type=Path, default=usual)
    parser.add_argument("--engine-archive", help="a release of llama.cpp, in place of a download")
    parser.add_argument("--starter", default="starter", help="its file, in place of a download")
    options = parser.parse_args()
    given = options.program.resolve()
    require(given.is_file(), f"There is no {given}. Build it with ./run package.")
    with tempfile.TemporaryDirectory(prefix="fitroom-smoke-", ignore_cleanup_errors=True) as folder:
        home, is_installer = Path(folder), given.name.endswith("-setup.exe")
        with installed(given, home) if is_installer else nullcontext(given) as program:
            use(App(program, home, options.starter), options.engine_archive)


if __name__ == "__main__":
    main()
