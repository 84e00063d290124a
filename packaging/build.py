"""`./run package`: freeze the app into dist/fitroom/, and pack it as this system expects."""

import argparse
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import icons
import notices
from contents import PROJECT, ROOT

from fitroom import __version__

HERE = ROOT / "packaging"
BUILD, DIST = ROOT / "build", ROOT / "dist"
APP = DIST / "fitroom"
MACHINE = platform.machine().lower()
PROCESSOR = {"amd64": "x64", "x86_64": "x64", "aarch64": "arm64"}.get(MACHINE, MACHINE)
SYSTEM = {"win32": "windows", "darwin": "macos"}.get(sys.platform, sys.platform)
STEM = f"fitroom-{__version__}-{SYSTEM}-{PROCESSOR}"


def run(*command: str | Path) -> None:
    if status := subprocess.call(list(map(str, command)), stdout=sys.stderr):
        raise SystemExit(f"{Path(command[0]).name} failed with status {status}.")


def empty_folder(path: Path) -> Path:
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(parents=True)
    return path


def freeze() -> None:
    places = ("--distpath", DIST, "--workpath", BUILD, "--log-level", "WARN")
    run(sys.executable, "-m", "PyInstaller", "--noconfirm", *places, HERE / "fitroom.spec")
    shutil.copy(APP / "_internal" / notices.NAME, APP)


def tarball() -> Path:
    def unowned(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    with tarfile.open(target := DIST / f"{STEM}.tar.gz", "w:gz", compresslevel=6) as archive:
        archive.add(APP, APP.name, filter=unowned)
    return target


def zip_archive() -> Path:
    return Path(shutil.make_archive(str(DIST / STEM), "zip", DIST, APP.name))


def maintainer() -> str:
    """Whoever builds the .deb, by Debian's own variables. The project has no address to give."""
    name, address = os.environ.get("DEBFULLNAME") or "Fitroom", os.environ.get("DEBEMAIL")
    return f"{name} <{address}>" if address else name


def debian_package() -> Path | None:
    if not shutil.which("dpkg-deb"):
        print("No .deb was made, because dpkg-deb is not installed.", file=sys.stderr)
        return None
    root = empty_folder(BUILD / "deb")
    shutil.copytree(APP, root / "opt" / "fitroom", symlinks=True)
    architecture = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
    sizes = (path.lstat().st_size for path in APP.rglob("*"))
    control = (
        (HERE / "linux" / "control")
        .read_text(encoding="utf-8")
        .format(
            version=__version__,
            architecture=architecture,
            maintainer=maintainer(),
            size_kib=sum(sizes) // 1024,
            glibc=platform.libc_ver()[1],
            summary=PROJECT["description"].rstrip("."),
        )
    )
    files = {
        "DEBIAN/control": control.encode(),
        "usr/share/applications/fitroom.desktop": (HERE / "linux" / "fitroom.desktop").read_bytes(),
        "usr/share/icons/hicolor/scalable/apps/fitroom.svg": icons.SVG.read_bytes(),
        "usr/share/icons/hicolor/256x256/apps/fitroom.png": icons.png(256),
        "usr/share/doc/fitroom/copyright": (APP / notices.NAME).read_bytes(),
    }
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    (root / "usr" / "bin").mkdir()
    (root / "usr" / "bin" / "fitroom").symlink_to("/opt/fitroom/fitroom")
    target = DIST / f"fitroom_{__version__}_{architecture}.deb"
    run("dpkg-deb", "--root-owner-group", "-Zxz", "-z1", "--build", root, target)
    shutil.rmtree(root)
    return target


def find_nsis() -> str | None:
    """One that makes 64-bit installers, as Debian's does and NSIS's own Windows build does not."""
    usual = Path(os.environ.get("PROGRAMFILES(X86)", ""), "NSIS")
    compiler = shutil.which("makensis") or shutil.which("makensis", path=usual)
    if compiler and sys.platform == "win32":
        return compiler if any(Path(compiler).parent.glob("Stubs/*-amd64-*")) else None
    return compiler


def windows_installer(app: Path = APP) -> Path | None:
    if not (compiler := find_nsis()):
        print(
            "No installer was made, because no 64-bit NSIS is installed. On Debian or Ubuntu, "
            "install nsis and give the Windows .zip to ./run package --installer-from.",
            file=sys.stderr,
        )
        return None
    target = DIST / f"fitroom-{__version__}-windows-x64-setup.exe"
    icons.write_icons(folder := empty_folder(BUILD / "icons"))
    values = {"VERSION": __version__, "APP": app, "ICON": folder / "fitroom.ico", "TARGET": target}
    defines = (f"-D{name}={value}" for name, value in values.items())
    run(compiler, "-V2", "-WX", *defines, HERE / "windows" / "installer.nsi")
    return target


def installer_from(archive: Path) -> Path:
    folder = empty_folder(BUILD / "windows")
    with suppress(shutil.ReadError):
        shutil.unpack_archive(archive, folder, "zip")
    if not (folder / "fitroom" / "fitroom.exe").is_file():
        raise SystemExit(f"{archive} is not the .zip that run.cmd package makes.")
    DIST.mkdir(exist_ok=True)
    return windows_installer(folder / "fitroom") or sys.exit(1)


def disk_image() -> Path:
    volume = empty_folder(BUILD / "dmg")
    run("ditto", DIST / "Fitroom.app", volume / "Fitroom.app")  # keeps the links and the signature
    (volume / "Applications").symlink_to("/Applications")
    shutil.copy(APP / notices.NAME, volume)
    target = DIST / f"{STEM}.dmg"
    options = ("-volname", "Fitroom", "-fs", "HFS+", "-format", "UDZO", "-ov")
    run("hdiutil", "create", "-srcfolder", volume, *options, target)
    return target


PACKERS = {
    "linux": (tarball, debian_package),
    "windows": (zip_archive, windows_installer),
    "macos": (tarball, disk_image),
}


def report(packages: Iterable[Path], stem: str) -> None:
    checksums = []
    for package in packages:
        print(f"{package}  {package.stat().st_size / 1e6:.0f} MB")
        with package.open("rb") as file:
            checksums.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {package.name}\n")
    (DIST / f"{stem}.sha256").write_bytes("".join(checksums).encode())


def main() -> None:
    parser = argparse.ArgumentParser("./run package", description="Build the app for this system.")
    parser.add_argument("--folder-only", action="store_true", help="make no archive or installer")
    parser.add_argument(
        "--installer-from", type=Path, metavar="ZIP", help="only make a Windows .zip's installer"
    )
    options = parser.parse_args()
    sys.stdout.reconfigure(errors="backslashreplace")  # a path may not fit Windows' code page
    os.umask(0o022)  # everybody can read an installed app
    if options.installer_from:
        installer = installer_from(options.installer_from)
        report([installer], installer.stem)
        return
    print("Freezing the app. This takes a few minutes.", file=sys.stderr)
    freeze()
    print(APP)
    if not options.folder_only:
        report(filter(None, (pack() for pack in PACKERS.get(SYSTEM, (tarball,)))), STEM)


if __name__ == "__main__":
    main()
