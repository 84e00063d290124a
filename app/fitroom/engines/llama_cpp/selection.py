"""Which llama.cpp a command uses: the one named, the default, the user's own, or a new one."""

from collections.abc import Callable, Iterator
from pathlib import Path

from fitroom.core.caller import absolute, working_folder
from fitroom.core.engine import Engine
from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.options import LaunchOptions
from fitroom.core.task import Task
from fitroom.engines.llama_cpp.builds import EngineSettings, known_builds, named_build, probe_build
from fitroom.engines.llama_cpp.identity import NAME, NOT_INSTALLED
from fitroom.engines.llama_cpp.probe import probe
from fitroom.engines.llama_cpp.rpc import with_workers
from fitroom.engines.names import is_program
from fitroom.hardware.devices import join
from fitroom.hardware.scan import scan_hardware
from fitroom.storage.workspace import Workspace


def installed_engines(workspace: Workspace, task: Task) -> tuple[Engine, ...]:
    """Every llama.cpp that starts, the default first."""
    return tuple(_working(workspace, task))


def earlier_engines(workspace: Workspace, engine: Engine, task: Task) -> list[Engine]:
    """Return the other builds that start, with the default and the one before it first."""
    settings = workspace.settings.read(EngineSettings)
    others = (other for other in _working(workspace, task) if other.server != engine.server)
    return sorted(others, key=lambda other: other.name not in (settings.default, settings.previous))


def current_engine(
    workspace: Workspace, options: LaunchOptions, task: Task, usual: str | None = None
) -> Engine | None:
    """The llama.cpp that a launch would use, or None where it would install one."""
    engine = _named(workspace, options.engine, task) or _named(workspace, usual, task)
    if engine is None:
        working = _working(workspace, task)
        needs_rpc = bool(options.rpc)
        engine = next((e for e in working if not _lack(workspace, e, False, needs_rpc)), None)
        if engine is None and needs_rpc:
            task.tell("The workers cannot be counted until an engine with RPC is installed.")
    return with_workers(engine, options.rpc, task.cancel) if engine else None


def ensure_engine(
    workspace: Workspace,
    options: LaunchOptions,
    task: Task,
    needs_mtp: bool = False,
    needs_rpc: bool = False,
    found: Engine = NOT_INSTALLED,
) -> Engine:
    """`found` is what `current_engine` has just given, which need not be started again."""
    needs_rpc = needs_rpc or bool(options.rpc)
    is_chosen = is_name(options.engine) or found.name == _default_name(workspace)
    if found.installed and is_chosen:
        engine = found
    else:
        engine = _named(workspace, options.engine, task) or _find_or_install(
            workspace, needs_mtp, needs_rpc, task
        )
        engine = with_workers(engine, options.rpc, task.cancel)
    cards = unseen_cards(engine)
    if cards:
        task.tell(
            f"The engine does not see the {cards[0]}, so it is not used. Another build may: "
            "install one on the Engines page, or with `fitroom engine install`."
        )
    return engine


def is_name(engine: str | None) -> bool:
    """Return whether the option names one build, and not just any llama.cpp."""
    return (engine or "").strip().casefold() not in ("", NAME)


def _default_name(workspace: Workspace) -> str | None:
    return workspace.settings.read(EngineSettings).default


def _named(workspace: Workspace, name: str | None, task: Task) -> Engine | None:
    if not (name and is_name(name)):
        return None
    if is_program(name):
        return probe(_program_path(name.strip()), task.cancel, cache=workspace.cache)
    return probe_build(workspace, named_build(workspace, name), task.cancel)


def _program_path(name: str) -> Path:
    """In the service, a relative path is relative to the client's folder."""
    return absolute(name) if working_folder() and not name.startswith("~") else Path(name)


def _find_or_install(workspace: Workspace, needs_mtp: bool, needs_rpc: bool, task: Task) -> Engine:
    passed_over: dict[str, Engine] = {}
    for engine in _working(workspace, task, task.tell):
        lack = _lack(workspace, engine, needs_mtp, needs_rpc)
        if not lack:
            return engine
        passed_over.setdefault(f"{engine.server[0]} {lack}", engine)
    from fitroom.engines.llama_cpp.updates import install_recommended

    for reason in passed_over:
        task.tell(f"{reason}, so Fitroom installs a build of its own.")
    try:
        return install_recommended(workspace, task)
    except FitroomError as error:
        if isinstance(error, Cancelled) or not passed_over:
            raise
        reason, engine = next(iter(passed_over.items()))
        task.tell(f"No better engine could be installed, so it is used although {reason}.")
        return engine


def _working(
    workspace: Workspace, task: Task, tell: Callable[[str], None] = lambda notice: None
) -> Iterator[Engine]:
    for build in known_builds(workspace):
        try:
            yield probe_build(workspace, build, task.cancel)
        except FitroomError as error:
            if isinstance(error, Cancelled) or error.code == "gpu_full":
                raise
            tell(f"The engine “{build.name}” is passed over. {error.message}")


def _lack(workspace: Workspace, engine: Engine, needs_mtp: bool, needs_rpc: bool) -> str | None:
    """Why an engine will not do. The default does: it was chosen, or the best to be had."""
    capabilities = engine.capabilities
    if needs_rpc and not capabilities.rpc:
        return "cannot use workers"
    if engine.name == _default_name(workspace):
        return None
    if needs_mtp and not capabilities.mtp:
        return "is too old for multi-token prediction (MTP)"
    return "does not see the GPU" if unseen_cards(engine) else None


def unseen_cards(engine: Engine) -> tuple[str, ...]:
    """The GPUs that are worth using, where the engine lists none of them."""
    listed = [gpu for gpu in engine.capabilities.gpus or () if gpu.backend != "rpc"]
    if any(not gpu.unified or gpu.backend != "vulkan" for gpu in listed):
        return ()
    _, unseen = join(listed, scan_hardware().gpus)
    return tuple(gpu.name for gpu in unseen if not gpu.unified or gpu.backend != "vulkan")
