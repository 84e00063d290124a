"""Which profile a launch starts from, and the wishes that come of it."""

from dataclasses import replace

from fitroom.backends.llama_cpp.raw_flags import absorb_flags
from fitroom.backends.llama_cpp.selection import current_engine
from fitroom.backends.names import engine_kind
from fitroom.domain.engine import Engine, Kind
from fitroom.domain.errors import Cancelled, FitroomError
from fitroom.domain.machine import Machine
from fitroom.domain.model import Model
from fitroom.domain.options import Aim, LaunchOptions
from fitroom.domain.plan import Verdict
from fitroom.domain.task import Task
from fitroom.hardware.scan import scan_hardware
from fitroom.profiles import store
from fitroom.profiles.profile import (
    AUTOMATIC,
    PLACEMENT,
    Hardware,
    Origin,
    Profile,
    overlay,
    portable,
    reset,
)
from fitroom.storage.workspace import Workspace

# What to give up, step by step, when a tuned or stale profile no longer fits.
_RETREATS = (PLACEMENT, (*PLACEMENT, "ubatch", "kv", "mtp", "load_mode"))
_ROOM = {Verdict.DISK: 1, Verdict.NO: 2}  # any other verdict fits


def resolve_options(
    workspace: Workspace,
    model: Model,
    machine: Machine,
    options: LaunchOptions,
    profile: str | None,
    task: Task,
) -> LaunchOptions:
    """Lay `wishes` over the named profile, or else the default. `automatic` names none."""
    given, here = absorb_flags(options), Origin.of(model, Hardware.of(machine))
    stored = [p for p in store.all_profiles(workspace.database) if p.origin.has_model_of(here)]
    if (
        stored
        and given.engine
        and (usual := this_hardware(workspace, task)).cpu == machine.cpu.name
    ):
        here = replace(here, hardware=usual)
    found = _starting_profile(store.offered(stored, here), here, given, profile, task)
    if found is None:
        return overlay(LaunchOptions(), given)
    saved = absorb_flags(found.options)
    if not found.origin.hardware.is_like(here.hardware):
        saved = portable(saved)
    if found.tuned and overlay(saved, given).aim != saved.aim:
        saved = reset(saved, (*PLACEMENT, "context", "ubatch", "kv"))  # chosen for the other aim
    saved, engine = _with_engine(workspace, saved, given, task)
    changes = found.origin.changes_until(Origin.of(model, here.hardware, engine))
    stale = f" It may be stale: {'; '.join(changes)}." if changes else ""
    if stale or not profile:
        task.tell(f"Using the profile “{found.name}”.{stale}")
    if (found.tuned or changes) and is_for_llama_cpp(workspace, overlay(saved, given)):
        fitting = _fitting(workspace, model, machine, engine, saved, given, task)
        if fitting != saved:
            task.tell(f"“{found.name}” does not fit now, so its placement was planned again.")
        saved = fitting
    return overlay(saved, given)


def this_hardware(workspace: Workspace, task: Task) -> Hardware:
    """As the usual engine sees it, so that naming another engine does not change the machine."""
    engine = current_engine(workspace, LaunchOptions(), task)
    return Hardware.of(scan_hardware(engine.capabilities.gpus if engine else None))


def is_for_llama_cpp(workspace: Workspace, options: LaunchOptions) -> bool:
    return engine_kind(workspace, options.engine) is Kind.LLAMA_CPP


def named(profiles: list[Profile], name: str) -> Profile:
    for profile in profiles:
        if profile.is_called(name):
            return profile
    names = ", ".join(f"“{profile.name}”" for profile in profiles)
    known = f"Its profiles are {names}." if profiles else "It has none yet."
    raise FitroomError("unknown_profile", f"This model has no profile called “{name}”. {known}")


def _starting_profile(
    profiles: list[Profile], here: Origin, given: LaunchOptions, name: str | None, task: Task
) -> Profile | None:
    if name is not None and name.strip().casefold() == AUTOMATIC:
        return None
    if name is not None:
        return named(profiles, name)
    own = [profile for profile in profiles if profile.origin.hardware.is_like(here.hardware)]
    if profiles and not own:
        task.tell(
            f"The profile “{profiles[0].name}” was made on other hardware "
            f"({profiles[0].origin.hardware}), so it is used only if you choose it."
        )
    default = next((profile for profile in own if profile.is_default), None)
    aim_was_asked = given.aim is not Aim.CHAT or "aim" in given.reset
    if default and default.tuned and aim_was_asked:
        return next((p for p in own if p.tuned and p.options.aim == given.aim), default)
    return default


def _with_engine(
    workspace: Workspace, saved: LaunchOptions, given: LaunchOptions, task: Task
) -> tuple[LaunchOptions, Engine | None]:
    """The saved wishes and their engine, unless that has gone since they were saved."""
    if not is_for_llama_cpp(workspace, overlay(saved, given)):
        return saved, None
    try:
        return saved, current_engine(workspace, overlay(saved, given), task)
    except FitroomError as error:
        if isinstance(error, Cancelled) or given.engine or not saved.engine:
            raise
        task.tell(f"The profile's engine cannot be used, so the usual one is. {error.message}")
        return replace(saved, engine=None), current_engine(workspace, given, task)


def _fitting(
    workspace: Workspace,
    model: Model,
    machine: Machine,
    engine: Engine | None,
    saved: LaunchOptions,
    given: LaunchOptions,
    task: Task,
) -> LaunchOptions:
    """As much of the saved wishes as fits in the memory that is free now."""
    from fitroom.backends.llama_cpp.backend import plan_model

    def shortage(options: LaunchOptions) -> int:
        plan = plan_model(workspace, model, overlay(options, given), task, engine, machine)
        return _ROOM.get(plan.verdict, 0)

    retreats = dict.fromkeys(reset(saved, keys) for keys in ((), *_RETREATS))
    if len(retreats) == 1 or not shortage(saved):
        return saved
    return min(retreats, key=shortage)
