"""The Linux libraries and programs that Qt and the tests need: installed, or else named."""

import ctypes
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Need(NamedTuple):
    probe: str  # a library, a program or a path
    debian: str
    arch: str = ""


QT = (
    Need("libEGL.so.1", "libegl1", "libglvnd"),
    Need("libGL.so.1", "libgl1", "libglvnd"),
    Need("libglib-2.0.so.0", "libglib2.0-0", "glib2"),
    Need("libdbus-1.so.3", "libdbus-1-3", "dbus"),
    Need("libfontconfig.so.1", "libfontconfig1", "fontconfig"),
    Need("libgssapi_krb5.so.2", "libgssapi-krb5-2", "krb5"),
    Need("libbrotlidec.so.1", "libbrotli1", "brotli"),
    Need("libzstd.so.1", "libzstd1", "zstd"),
    Need("libX11-xcb.so.1", "libx11-xcb1", "libx11"),
    Need("libxkbcommon-x11.so.0", "libxkbcommon-x11-0", "libxkbcommon-x11"),
    Need("libxcb-cursor.so.0", "libxcb-cursor0", "xcb-util-cursor"),
    Need("libxcb-icccm.so.4", "libxcb-icccm4", "xcb-util-wm"),
    Need("libxcb-keysyms.so.1", "libxcb-keysyms1", "xcb-util-keysyms"),
    Need("libxcb-randr.so.0", "libxcb-randr0", "libxcb"),
    Need("libxcb-shape.so.0", "libxcb-shape0", "libxcb"),
    Need("libxcb-sync.so.1", "libxcb-sync1", "libxcb"),
    Need("libxcb-xfixes.so.0", "libxcb-xfixes0", "libxcb"),
)
NSIS = (Need("makensis", "nsis", "nsis"),)
_RIG = (
    Need("patchelf", "patchelf"),
    Need("gcc", "gcc"),
    Need("curl", "curl"),
    Need("gio", "libglib2.0-bin"),
    Need("Xvfb", "xvfb"),
    Need("libXext.so.6", "libxext6"),
    Need("/usr/include/stdio.h", "libc6-dev"),
    Need("/usr/include/vulkan/vk_layer.h", "libvulkan-dev"),
    Need("/usr/share/fonts/truetype/dejavu/DejaVuSansMono.ttf", "fonts-dejavu-core"),
    Need("/usr/share/keyrings/debian-archive-keyring.gpg", "debian-archive-keyring"),
)
_INSTALLERS = {
    "apt-get": ("install", "-y", "--no-install-recommends"),
    "dnf": ("install", "-y"),
    "zypper": ("--non-interactive", "install"),
    "pacman": ("-S", "--needed", "--noconfirm"),
}


def rig_needs() -> tuple[Need, ...]:
    return _RIG if Path("/etc/debian_version").exists() else ()


def ensure(needs: Sequence[Need]) -> None:
    missing = [need for need in needs if sys.platform == "linux" and not _present(need.probe)]
    if missing:
        install(sorted({_package(need) for need in missing}))


def install(packages: Sequence[str]) -> None:
    """Install as root, or through a sudo that asks no password. Otherwise say what to run."""
    installer, prefix = _installer(), _as_root()
    if installer is None:
        sys.exit(f"Fitroom needs these from your system's packages: {' '.join(packages)}")
    command = [installer, *_INSTALLERS[installer], *packages]
    if prefix is not None:
        print(f"Installing system packages: {' '.join(packages)}", file=sys.stderr)
        prefix += ["env", "DEBIAN_FRONTEND=noninteractive"]
        if installer == "apt-get":
            subprocess.call([*prefix, installer, "update", "-qq"], stdout=sys.stderr)
        if subprocess.call([*prefix, *command], stdin=subprocess.DEVNULL, stdout=sys.stderr) == 0:
            return
    spelt = " ".join(f"'{word}'" if "(" in word else word for word in command)
    sys.exit(f"Fitroom needs some system packages. Install them, and try again:\n  sudo {spelt}")


def _installer() -> str | None:
    return next(filter(shutil.which, _INSTALLERS), None)


def _package(need: Need) -> str:
    by_library = f"{need.probe}()(64bit)"  # RPM finds a package by what it provides
    names = {"apt-get": need.debian, "pacman": need.arch, "dnf": by_library, "zypper": by_library}
    return names.get(_installer() or "", need.probe)


def _as_root() -> list[str] | None:
    if sys.platform != "win32" and os.geteuid() == 0:
        return []
    sudo = ["sudo", "-n"]
    if (
        shutil.which("sudo")
        and subprocess.run([*sudo, "true"], capture_output=True).returncode == 0
    ):
        return sudo
    return None


def _present(probe: str) -> bool:
    if ".so." not in probe:
        return bool(shutil.which(probe)) or (probe.startswith("/") and Path(probe).exists())
    try:
        ctypes.CDLL(probe)
    except OSError:
        return False
    return True
