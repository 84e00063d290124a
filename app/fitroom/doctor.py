"""A report for a bug report, without secrets or the user's name."""

import getpass
import os
import platform
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from fitroom import __version__
from fitroom.core import units
from fitroom.core.errors import FitroomError, explain
from fitroom.core.options import LaunchOptions
from fitroom.core.task import Task
from fitroom.engine_setup.builds import list_builds
from fitroom.engines.llama_cpp.selection import current_engine
from fitroom.hardware.machine import scan
from fitroom.launch.request import last_request
from fitroom.launch.server_settings import ServerSettings
from fitroom.net.ports import is_free
from fitroom.storage.workspace import Workspace

_LOG_LINES = 60
_PACKAGES = ("PySide6-Essentials", "huggingface_hub", "requests", "nvidia-ml-py", "psutil")
_VARIABLES = re.compile(r"^(FITROOM|HF|LLAMA|GGML|CUDA|HIP|OLLAMA)_|_PROXY$", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(r"TOKEN|KEY|SECRET|PASSWORD", re.IGNORECASE)
_SHORTEST_SECRET = 6
# Secrets that can be told by their form or their place, and what is left of each.
_SECRET_FORMS = (
    (r"\b(hf_|sk-|ghp_|github_pat_)[\w-]{12,}", "[secret]"),
    (r"(?<![/\\\w-])fitroom-[\w-]{32}(?![\w-])", "[secret]"),
    (r"(://)[^/\s]+@", r"\1[secret]@"),
    (r"(https?://[^\s?]+\?)\S+", r"\1[query]"),
    (r"(?i)(bearer |--api[-_]key\W+|--hf[-_]token\W+|-hft\W+)[^\s'\"]+", r"\1[secret]"),
)


def report(workspace: Workspace, task: Task) -> dict[str, list[str]]:
    """Lines under headings. A part that cannot be read says why, as that may be the bug."""
    private = _private_words(workspace)
    sections = {}
    for heading, gather in _SECTIONS.items():
        try:
            lines = gather(workspace, task)
        except Exception as error:
            task.cancel.check()
            lines = [f"Could not be read: {explain(error).message}"]
        sections[heading] = [_redacted(line, private) for line in lines]
    return sections


def _fitroom(workspace: Workspace, task: Task) -> list[str]:
    packages = []
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            packages.append(f"{name} {metadata.version(name)}")
    frozen = ", packaged" if getattr(sys, "frozen", False) else ""
    return [
        f"Fitroom {__version__}{frozen}",
        f"Python {platform.python_version()} on {platform.platform()}",
        ", ".join(packages) or "The libraries of that package",
        f"Data in {workspace.home}",
        f"Models in {workspace.models_folder()}",
    ]


def _machine(workspace: Workspace, task: Task) -> list[str]:
    engine = None
    with suppress(FitroomError):  # the next section says what is wrong with it
        engine = current_engine(workspace, LaunchOptions(), task)
    machine = scan(workspace, task, engine)
    cpu = machine.cpu
    disk = machine.disk_free_mib
    return [
        f"{cpu.name}, {cpu.cores} cores, {' '.join(cpu.vector) or 'no vector instructions'}",
        f"RAM: {units.memory(machine.ram_free_mib)} of {units.memory(machine.ram_mib)} free, "
        f"{machine.ram_gbps or 0:.0f} GB/s, {units.memory(machine.swap_used_mib)} swapped",
        f"Disk: {'unknown' if disk is None else units.memory(disk)} free",
        *(
            f"{gpu.name} ({gpu.backend}): {units.memory(gpu.free_mib)} of "
            f"{units.memory(gpu.vram_mib)} free, driver {gpu.driver or 'unknown'}"
            for gpu in machine.gpus
        ),
        *(() if machine.gpus else ("No GPU",)),
        *machine.notes,
    ]


def _engines(workspace: Workspace, task: Task) -> list[str]:
    lines = []
    for row in list_builds(workspace, task).rows:
        abilities = "; ".join(f"{heading}: {fact}" for heading, fact in row.facts.items())
        facts = row.problem.message if row.problem else abilities
        lines.append(f"{row.build.name}{' (default)' if row.default else ''}: {facts}")
    return lines or ["None is installed."]


def _server(workspace: Workspace, task: Task) -> list[str]:
    settings = workspace.settings.read(ServerSettings)
    lines = [
        f"Port {settings.port} is {'free' if is_free(settings.port) else 'in use'}; "
        f"{'shared with the network' if settings.is_shared else 'this computer only'}; "
        f"{f'sleeps after {settings.sleep_seconds} s' if settings.sleep_seconds else 'stays awake'}"
    ]
    last = last_request(workspace)
    if last:
        asked = [f"{key}={value}" for key, value in {**last.options, **last.amendments}.items()]
        lines.append(" ".join(["Last model:", last.ref, *asked]))
    return lines


def _environment(workspace: Workspace, task: Task) -> list[str]:
    names = sorted(name for name in os.environ if _VARIABLES.search(name))
    return [f"Set (values left out): {', '.join(names) or 'none'}"]


def _log(workspace: Workspace, task: Task) -> list[str]:
    path = workspace.logs / "fitroom.log"
    text = path.read_bytes().decode(errors="replace") if path.exists() else ""
    return text.splitlines()[-_LOG_LINES:] or ["Empty."]


_SECTIONS: dict[str, Callable[[Workspace, Task], list[str]]] = {
    "fitroom": _fitroom,
    "machine": _machine,
    "engines": _engines,
    "server": _server,
    "environment": _environment,
    "log": _log,
}


def _private_words(workspace: Workspace) -> list[tuple[str, str]]:
    """Patterns for this user's secrets, folder and names, and what to put in their place."""
    secrets = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    with suppress(FitroomError):
        secrets += [workspace.secrets.get(name) or "" for name in ("api_key", "hub_token")]
    words = [(re.escape(s), "[secret]") for s in secrets if len(s) >= _SHORTEST_SECRET]
    names = {Path.home().name}
    with suppress(OSError, KeyError):  # a container's user may have no name
        names.add(getpass.getuser())
    if Path.home().name:
        words.append((re.escape(str(Path.home())) + r"(?![^\W_])", "~"))
    for name, mark in [(platform.node(), "[computer]"), *((name, "[user]") for name in names)]:
        if name:
            words.append((rf"(?i)(?<![^\W_]){re.escape(name)}(?![^\W_])", mark))
    return words


def _redacted(line: str, private: list[tuple[str, str]]) -> str:
    for pattern, mark in (*_SECRET_FORMS, *private):
        line = re.sub(pattern, mark, line)
    return line
