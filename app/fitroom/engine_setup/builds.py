"""The list of llama.cpp builds, and the changes that a user makes to it."""

import re
from dataclasses import dataclass
from pathlib import Path

from fitroom.core import units
from fitroom.core.engine import Engine
from fitroom.core.errors import FitroomError
from fitroom.core.machine import short_name
from fitroom.core.options import LaunchOptions
from fitroom.core.task import Task
from fitroom.engines.command.saved import saved_commands
from fitroom.engines.llama_cpp.assets import BACKENDS
from fitroom.engines.llama_cpp.builds import (
    Build,
    BuildSource,
    EngineSettings,
    delete_build,
    known_builds,
    make_default,
    named_build,
    probe_build,
)
from fitroom.engines.llama_cpp.programs import find_server
from fitroom.engines.llama_cpp.selection import current_engine, unseen_cards
from fitroom.engines.names import unused_name
from fitroom.engines.registry import BACKENDS as ENGINE_KINDS
from fitroom.engines.remote.addresses import saved_addresses
from fitroom.process.programs import running_programs
from fitroom.storage.workspace import Workspace

ORIGINS = {
    BuildSource.RELEASE: "Official release",
    BuildSource.CONDA: "From conda-forge",
    BuildSource.ARCHIVE: "From your archive",
    BuildSource.ADDED: "Your own program",
    BuildSource.PATH: "Found on your PATH",
}
INSTALLABLE = {**BACKENDS, BuildSource.CONDA.value: "conda-forge (slower)"}
FACTS = ("Build", "Vector instructions", "MTP", "Expert cache", "Workers", "GPUs seen")
_BUILD_FOLDERS = ("bin", "build", "release")


@dataclass(frozen=True)
class BuildRow:
    build: Build
    default: bool
    engine: Engine | None
    problem: FitroomError | None = None
    unseen: tuple[str, ...] = ()  # this computer's cards that the build does not list

    @property
    def removable(self) -> bool:
        return self.build.origin is not BuildSource.PATH

    @property
    def facts(self) -> dict[str, str]:
        """The build's capabilities in words, under the headings in FACTS."""
        if self.engine is None:
            return {}
        can = self.engine.capabilities
        gpus = (
            f"{gpu.name} ({BACKENDS.get(gpu.backend, gpu.backend)}, {units.memory(gpu.vram_mib)})"
            for gpu in can.gpus or ()
        )
        vector = ", ".join(name for name in can.vector if name not in ("SSE3", "AVX"))
        if not can.vectorised:
            vector = "none (slow)"
        values = (
            f"b{can.build}" if can.build else "unknown",
            vector or "unknown",
            *("yes" if has else "no" for has in (can.mtp, can.expert_cache, can.rpc)),
            ", ".join(gpus) or "none",
        )
        return dict(zip(FACTS, values, strict=True))

    @property
    def remarks(self) -> tuple[str, ...]:
        if self.problem:
            return (self.problem.message,)
        unseen = (f"It does not see the {card}. Another build may." for card in self.unseen)
        return (*unseen, *self.build.notes)


@dataclass(frozen=True)
class BuildList:
    rows: tuple[BuildRow, ...]
    previous: str | None  # what rolling back would restore

    @property
    def needs_install(self) -> bool:
        """Whether there is no default build, or it misses a card or is conda-forge's."""
        default = next((row for row in self.rows if row.default), None)
        return default is None or bool(default.unseen) or default.build.origin is BuildSource.CONDA

    @property
    def sycl_offer(self) -> str:
        """A suggestion of the SYCL build for an Intel Arc that no such build sees, or ""."""
        seen = [
            gpu for row in self.rows if row.engine for gpu in row.engine.capabilities.gpus or ()
        ]
        names = (*(gpu.name for gpu in seen), *(name for row in self.rows for name in row.unseen))
        arc = next((name for name in names if re.search(r"Intel.*\bArc\b", name)), None)
        if arc is None or any(gpu.backend == "sycl" for gpu in seen):
            return ""
        return (
            f"The SYCL build is made for the {short_name(arc)}, and may be faster than Vulkan. "
            "On Linux it needs Intel's oneAPI runtime."
        )


def list_builds(workspace: Workspace, task: Task) -> BuildList:
    """Probe every known build. One that cannot be probed is listed with its problem."""
    builds = known_builds(workspace)
    current = current_engine(workspace, LaunchOptions(), task)
    rows = []
    for build in builds:
        try:
            engine = probe_build(workspace, build, task.cancel)
        except FitroomError as problem:
            task.cancel.check()
            rows.append(BuildRow(build, False, None, problem))
            continue
        default = current is not None and current.name == build.name
        rows.append(BuildRow(build, default, engine, unseen=unseen_cards(engine)))
    previous = workspace.settings.read(EngineSettings).previous
    there = any(row.build.name == previous and row.engine and not row.default for row in rows)
    return BuildList(tuple(rows), previous if there else None)


def use_build(workspace: Workspace, name: str, task: Task) -> Engine:
    """Make a build the default, if it passes the smoke test."""
    from fitroom.engines.llama_cpp.install import check_build

    build = named_build(workspace, name)
    engine = check_build(workspace, build, task)
    make_default(workspace, build.name)
    return engine


def roll_back(workspace: Workspace, task: Task) -> Engine:
    """Make the previous default build the default again."""
    previous = workspace.settings.read(EngineSettings).previous
    if previous is None or previous not in {build.name for build in known_builds(workspace)}:
        raise FitroomError("nothing_to_roll_back", "There is no earlier engine to go back to.")
    return use_build(workspace, previous, task)


def add_program(workspace: Workspace, path: Path, task: Task, name: str | None = None) -> Engine:
    """Remember the user's own llama-server, or a fork's. Its files stay where they are."""
    from fitroom.engines.llama_cpp.install import check_build

    server = find_server(path)
    folder = next(p.name for p in server.parents if p.name.lower() not in _BUILD_FOLDERS)
    name = new_name(workspace, name) if name else free_name(workspace, f"my-{folder}")
    engine = check_build(workspace, Build(name, str(server), BuildSource.ADDED), task)
    added = {name: str(server)}
    workspace.settings.change(EngineSettings, lambda now: {"programs": now.programs | added})
    return engine


def remove_build(workspace: Workspace, name: str, task: Task) -> Build:
    """Delete a build that Fitroom installed. The user's own program is only forgotten."""
    from fitroom.engines.llama_cpp.updates import changing_engines

    with changing_engines(workspace, task):
        build = named_build(workspace, name)
        if build.origin is BuildSource.PATH:
            message = f"{build.server} is on your PATH and is not Fitroom's to remove."
            raise FitroomError("not_ours", message)
        if build.ours:
            _refuse_if_running(workspace.engines / build.name)
            delete_build(workspace, build.name)

        def without_it(now: EngineSettings) -> dict[str, object]:
            # If the default is removed, the previous build takes its place.
            kept = [n for n in (now.default, now.previous) if n != build.name]
            default = kept[0] if kept else None
            previous = kept[1] if len(kept) > 1 else None
            programs = {n: path for n, path in now.programs.items() if n != build.name}
            return {"default": default, "previous": previous, "programs": programs}

        workspace.settings.change(EngineSettings, without_it)
    return build


def new_name(workspace: Workspace, name: str) -> str:
    """Normalise a new name for `--engine`, and refuse one that is invalid or taken."""
    name = name.strip().casefold()
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        message = "An engine's name has up to 64 letters, digits, dots and hyphens, and no spaces."
        raise FitroomError("bad_name", message)
    if name in _taken_names(workspace) or re.match(r"b\d+-", name):
        raise FitroomError("bad_name", f"The name “{name}” is taken. Choose another.")
    return name


def _taken_names(workspace: Workspace) -> set[str]:
    remotes = saved_addresses(workspace)
    return {
        *(backend.name for backend in ENGINE_KINDS),
        BuildSource.CONDA,
        "system",
        *remotes,
        *saved_commands(workspace),
        *(b.name for b in known_builds(workspace)),
    }


def free_name(workspace: Workspace, hint: str) -> str:
    """Make an unused engine name from a hint."""
    stem = re.sub(r"[^\w.]+", "-", hint).strip("-.").casefold()[:50] or "engine"
    return unused_name(stem, _taken_names(workspace))


def _refuse_if_running(folder: Path) -> None:
    for program in running_programs():
        if program.executable and Path(program.executable).is_relative_to(folder.resolve()):
            message = f"{folder.name} is running (process {program.pid}). Stop its server first."
            raise FitroomError("engine_in_use", message)
