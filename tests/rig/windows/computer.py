"""A Windows computer: a Wine prefix of its own, which is thrown away with all its programs."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.rig import assets

USER = "张 三"
# No Mono, Gecko, menu entries or crash dialogs. Microsoft's C runtimes go before Wine's.
_LIBRARIES = (
    "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=;"
    "mscms,ucrtbase,msvcp140,msvcp140_1,msvcp140_2,vcruntime140,vcruntime140_1=n,b"
)
# Its input ends when we do, however we end. Wine's programs belong to no process group of ours.
_CLEAN_UP = 'read _; "$WINESERVER" -k; "$WINESERVER" -w; rm -rf "$WINEPREFIX"'


def wine():
    script = Path(__file__).with_name("unpack-wine")
    name = f"wine-{assets.digest(script)}"
    return assets.cached(name, lambda folder: subprocess.run([script, folder], check=True))


def windows_path(path):
    """A path outside the computer, as its programs see it."""
    return "Z:" + str(path.absolute()).replace("/", "\\")


def link_tree(source, target):
    """Copy a folder in a moment and in no room, as hard links."""
    subprocess.run(
        ["cp", "--archive", "--link", "--no-target-directory", source, target], check=True
    )


class Computer:
    def __init__(self, prefix):
        self.prefix, self.drive = prefix, prefix / "drive_c"
        self.home = self.drive / "users" / USER
        self._programs = wine() / "usr/lib/wine"
        # Windows programs inherit every variable, so they get none of the developer's.
        self.environment = {
            "PATH": os.defpath,
            "HOME": str(prefix),
            "USER": USER,
            "LC_ALL": "C.UTF-8",  # so code page 1252, which cannot spell the user's name
            "WINEPREFIX": str(prefix),
            "WINESERVER": str(self._programs / "wineserver"),
            "WINEPATH": r"C:\Python",
            "WINEDEBUG": os.environ.get("WINEDEBUG", "-all"),
            "WINEDLLOVERRIDES": _LIBRARIES,
        }

    def call(self, *command, cwd=None, **variables):
        """Run a Windows program, show its output, and return its exit status."""
        # Through a pipe, since a terminal would become a console that Wine redraws.
        with subprocess.Popen(
            [self._programs / "wine64", *command],
            cwd=cwd or self.prefix,
            env=self.environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process:
            try:
                while output := process.stdout.read1():
                    sys.stdout.buffer.write(output.replace(b"\r\n", b"\n"))
                    sys.stdout.buffer.flush()
            except BaseException:
                process.kill()
                raise
        return process.returncode

    def run(self, *command, **options):
        if status := self.call(*command, **options):
            raise SystemExit(f"Under Wine, {' '.join(map(str, command))} ended with {status}.")

    def shut_down(self):
        """This is when Wine writes the registry."""
        for action in ("-k", "-w"):
            subprocess.run([self._programs / "wineserver", action], env=self.environment)


@contextmanager
def computer(image=None):
    """A new computer, or a copy of the prefix `image`."""
    assets.CACHE.mkdir(parents=True, exist_ok=True)
    copy = Computer(Path(tempfile.mkdtemp(prefix="windows-running-", dir=assets.CACHE)))
    with subprocess.Popen(
        ["sh", "-c", _CLEAN_UP], env=copy.environment, stdin=subprocess.PIPE, start_new_session=True
    ):
        if image:
            link_tree(image, copy.prefix)
            for hive in image.glob("*.reg"):  # Wine writes these in place
                (copy.prefix / hive.name).unlink()
                shutil.copy(hive, copy.prefix)
        yield copy
