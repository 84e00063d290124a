"""The user's other programs, and the memory that closing each would give back."""

import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePath

import psutil

from fitroom.core.machine import Gpu
from fitroom.core.units import MIB
from fitroom.hardware import nvidia

_LEAST_PROCESS_MIB = 16
_LEAST_PROGRAM_MIB = 256
_LONGEST_NAME = 40
# These run as the user, who cannot close them without ending the session.
_DESKTOP = re.compile(
    r"explorer|dwm|svchost|searchhost|\w+experiencehost|x|xorg|xwayland|gnome-shell|plasmashell"
    r"|kwin.*|cinnamon|hyprland|sway|finder|dock|windowserver",
    re.IGNORECASE,
)
_TITLES = {
    "chrome": "Chrome",
    "code": "Visual Studio Code",
    "firefox": "Firefox",
    "firefox-bin": "Firefox",
    "firefox-esr": "Firefox",
    "msedge": "Microsoft Edge",
    "steamwebhelper": "Steam",
}


@dataclass(frozen=True)
class Program:
    """All the processes of one program."""

    name: str
    ram_mib: int
    vram_mib: Mapping[str, int] = field(default_factory=dict)  # by the id of each GPU


def running_programs(gpus: Sequence[Gpu]) -> tuple[Program, ...]:
    """Return the user's programs that hold much memory, apart from Fitroom and the desktop."""
    on_cards = {
        gpu.id: nvidia.memory_by_process(gpu)
        for gpu in gpus
        if not gpu.unified and (gpu.uuid or "").startswith("GPU-")
    }
    try:
        user = psutil.Process().username()
    except (psutil.Error, OSError):  # Windows cannot always look up a domain's account.
        return ()
    ours = {os.getpid()}
    found: dict[int, tuple[str, int]] = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):  # It has ended, or is not ours to look at.
            ram_mib = _own_ram_mib(process)
            if ram_mib < _LEAST_PROCESS_MIB or process.username() != user:
                continue
            name = program_name(process.exe() or process.name())
            if _is_fitroom(process, name):
                ours |= {process.pid, *(child.pid for child in process.children(recursive=True))}
            elif name and not _DESKTOP.fullmatch(name):
                found[process.pid] = name, ram_mib
    ram: Counter[str] = Counter()
    vram: dict[str, Counter[str]] = defaultdict(Counter)
    for pid in found.keys() - ours:
        name, ram_mib = found[pid]
        ram[name] += ram_mib
        vram[name].update({card: held[pid] for card, held in on_cards.items() if held.get(pid)})
    return tuple(
        Program(name, ram_mib, dict(vram[name]))
        for name, ram_mib in ram.items()
        if ram_mib + vram[name].total() >= _LEAST_PROGRAM_MIB
    )


def program_name(executable: str) -> str:
    """Return the name that a user knows. On macOS that is the outermost application's."""
    path = PurePath(executable)
    application = next((part for part in path.parts if part.endswith(".app")), path.name)
    name = re.sub(r"\.(app|exe)$", "", application, flags=re.IGNORECASE)
    return _TITLES.get(name.lower()) or "".join(filter(str.isprintable, name))[:_LONGEST_NAME]


def _is_fitroom(process: psutil.Process, name: str) -> bool:
    if not name.lower().startswith("python"):
        return name.lower().startswith("fitroom")
    return any(PurePath(word).stem == "fitroom" for word in process.cmdline()[:6])


def _own_ram_mib(process: psutil.Process) -> int:
    """Leave out what it shares, or a browser's libraries would count once for each tab."""
    memory = process.memory_info()
    if sys.platform == "linux":
        return (memory.rss - memory.shared) // MIB
    if sys.platform == "win32":
        return min(memory.rss, memory.vms) // MIB  # There `vms` is its private memory.
    return memory.rss // MIB
