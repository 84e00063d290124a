"""`./run package --windows`: build the Windows packages under Wine, and try the installer.

They stay in the throw-away computer. Its Python is not the one that releases are built with.
"""

import subprocess
import sys

from tests.rig.windows.computer import windows_path
from tests.rig.windows.image import PYTHON, developers_computer, offline_pip


def main():
    with developers_computer() as (windows, checkout):
        windows.run("cmd", "/c", "run.cmd", "package", cwd=checkout, **offline_pip())
        (archive,) = checkout.glob("dist/*.zip")
        build = [sys.executable, checkout / "packaging/build.py", "--installer-from", archive]
        subprocess.run(build, check=True)
        (installer,) = checkout.glob("dist/*-setup.exe")
        windows.run(
            *(PYTHON, r"packaging\smoke.py", windows_path(installer)),
            *("--engine-archive", windows.environment["FITROOM_RIG_RELEASE"]),
            *("--starter", windows.environment["FITROOM_RIG_STARTER"]),
            cwd=checkout,
        )


main()
