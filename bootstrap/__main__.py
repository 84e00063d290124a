"""What ./run does once it has found Python. Standard library only: nothing is installed yet."""

import os
import subprocess
import sys
from collections.abc import Sequence

import system_packages
from environment import ROOT, prepare, program

CHECKS = (
    ("ruff", "check"),
    ("ruff", "format", "--check"),
    *(("mypy", "--platform", platform) for platform in ("linux", "win32", "darwin")),
    ("lint-imports", "--no-logo"),
)


def hand_over(command: Sequence[str]) -> int:
    if sys.platform != "win32":
        os.execv(command[0], list(command))  # signals then reach the program itself
    child = subprocess.Popen(command)
    while True:
        try:
            return child.wait()
        except KeyboardInterrupt:  # the child got it too, and is putting its things away
            continue


def prepare_for_development(*extras: str) -> None:
    prepare(("dev", *extras))
    system_packages.ensure(system_packages.QT + system_packages.rig_needs())
    os.chdir(ROOT)


def run_in_rig(module: str, arguments: Sequence[str]) -> int:
    python = program("python")
    status = subprocess.call([python, "-m", "tests.rig.assets"], stdout=sys.stderr)
    return status or hand_over([python, "-m", module, *arguments])


def test(arguments: Sequence[str]) -> int:
    """With arguments, which go to pytest, the static checks are left out."""
    prepare_for_development()
    if "--windows" in arguments:
        for_pytest = [word for word in arguments if word != "--windows"]
        return hand_over([program("python"), "-m", "tests.rig.windows", *for_pytest])
    for name, *options in () if arguments else CHECKS:
        print("$", name, *options, flush=True)
        if status := subprocess.call([program(name), *options]):
            return status
    # Three workers keep two cores busy, because tests also wait for engines and timers.
    return run_in_rig("pytest", arguments or ("-n3", "--dist=worksteal"))


def benchmarks(arguments: Sequence[str]) -> int:
    prepare_for_development()
    return run_in_rig("tests.benchmarks", arguments)


def package(arguments: Sequence[str]) -> int:
    if list(arguments) == ["--windows"]:
        prepare_for_development()
        system_packages.ensure(system_packages.NSIS)
        return hand_over([program("python"), "-m", "tests.rig.windows.installer"])
    prepare_for_development("package")
    return hand_over([program("python"), str(ROOT / "packaging" / "build.py"), *arguments])


def main(arguments: Sequence[str]) -> int:
    chores = {"test": test, "benchmarks": benchmarks, "package": package}
    if arguments and arguments[0] in chores:
        return chores[arguments[0]](arguments[1:])
    prepare(())
    screens = ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")
    if not arguments and any(map(os.environ.get, screens)):
        system_packages.ensure(system_packages.QT)
    # -P: a folder called fitroom in the user's directory must not be imported in our place.
    return hand_over([program("python"), "-P", "-m", "fitroom", *arguments])


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit("Set-up was interrupted. It goes on from here next time.")
    except OSError as error:
        sys.exit(f"Set-up failed: {error}")
