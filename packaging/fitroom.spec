# One folder with the app in it, on every system. build.py runs this and packs the result.
import sys
from pathlib import Path

from PyInstaller.utils.hooks import collect_data_files

sys.path.insert(0, SPECPATH)
import contents
from icons import write_icons
from notices import write_notices

from fitroom import __version__

work = Path(workpath)
write_icons(work)

analysis = Analysis(
    [str(Path(SPECPATH, "entry.py"))],
    pathex=[str(contents.ROOT / "app"), SPECPATH],
    hiddenimports=contents.own_modules(),
    excludes=contents.excluded_modules(),
    datas=[
        (str(contents.ROOT / "resources"), "fitroom/resources"),
        *(file for name in ("ziamath", "ziafont", "latex2mathml") for file in collect_data_files(name)),
    ],
)
if sys.platform == "linux":
    analysis.exclude_system_libraries(contents.SYSTEM_LIBRARIES_TO_CARRY)
binaries = contents.without_unused_qt(analysis.binaries)
datas = contents.without_unused_qt(analysis.datas)

modules = [entry[0] for entry in analysis.pure] + [Path(entry[0]).parts[0] for entry in binaries]
notices = write_notices(work, modules, [entry[1] for entry in binaries])
datas.append((notices.name, str(notices), "DATA"))

code = PYZ(analysis.pure)


def program(name, console):
    icon = str(work / "fitroom.ico") if sys.platform == "win32" else None
    return EXE(
        code, analysis.scripts, name=name, console=console, icon=icon, exclude_binaries=True, upx=False
    )


# On macOS a windowed program also works in a terminal. On Windows it has no standard output.
programs = [program("fitroom", console=sys.platform != "darwin")]
if sys.platform == "win32":
    programs.append(program("fitroomw", console=False))
folder = COLLECT(*programs, binaries, datas, name="fitroom", upx=False)

if sys.platform == "darwin":
    BUNDLE(
        folder,
        name="Fitroom.app",
        icon=str(work / "fitroom.icns"),
        bundle_identifier="app.fitroom.Fitroom",
        version=__version__,
        info_plist={
            "LSApplicationCategoryType": "public.app-category.developer-tools",
            "NSHighResolutionCapable": True,
            "NSLocalNetworkUsageDescription": "To reach the servers and workers that you name.",
        },
    )
