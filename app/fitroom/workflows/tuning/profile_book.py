"""Listing and editing a model's profiles on this machine."""

from dataclasses import dataclass, replace
from pathlib import Path

from fitroom.backends.llama_cpp.raw_flags import absorb_flags
from fitroom.backends.llama_cpp.selection import current_engine
from fitroom.backends.llama_cpp.server_command import without_our_flags
from fitroom.backends.names import is_program
from fitroom.backends.registry import find_other
from fitroom.domain.engine import Engine
from fitroom.domain.errors import Cancelled, FitroomError
from fitroom.domain.machine import Machine
from fitroom.domain.model import Model
from fitroom.domain.options import LaunchOptions
from fitroom.domain.task import Choice, Question, Task
from fitroom.hardware.machine import scan
from fitroom.launch.profiles import is_for_llama_cpp, named, this_hardware
from fitroom.library.find import find_model
from fitroom.profiles import store
from fitroom.profiles.profile import (
    MAX_NAME_LENGTH,
    Hardware,
    Origin,
    Profile,
    engine_label,
    portable,
)
from fitroom.storage.workspace import Workspace
from fitroom.workflows.runtime import Runtime


@dataclass(frozen=True)
class ProfileTarget:
    """A model on this machine, with the engine that is used unless a profile names another."""

    model: Model
    machine: Machine
    engine: Engine | None

    @property
    def origin(self) -> Origin:
        return Origin.of(self.model, Hardware.of(self.machine), self.engine)


@dataclass(frozen=True)
class ListedProfile:
    profile: Profile
    stale: tuple[str, ...]  # what has changed since it was saved
    is_borrowed: bool  # it belongs to another machine, and saving it makes a copy for this one

    @property
    def marks(self) -> str:
        is_default = self.profile.is_default and not self.is_borrowed
        marks = {"default": is_default, "tuned": self.profile.tuned, "stale": self.stale}
        return ", ".join(mark for mark, applies in marks.items() if applies)

    @property
    def options(self) -> LaunchOptions:
        return (
            portable(absorb_flags(self.profile.options))
            if self.is_borrowed
            else self.profile.options
        )


def open_target(runtime: Runtime, ref: str, task: Task, owner: str | None = None) -> ProfileTarget:
    """`owner` is the engine whose own name for a model `ref` may be."""
    workspace = runtime.workspace
    stored = (p for p in store.all_profiles(workspace.database) if p.origin.model == ref)
    owner = owner or next((p.options.engine for p in stored if not p.origin.file_bytes), None)
    other = find_other(workspace, ref, LaunchOptions(engine=owner), task)
    model = other or find_model(workspace, ref, task)
    engine = current_engine(workspace, LaunchOptions(), task)
    machine = runtime.server.discount(scan(workspace, task, engine))
    return ProfileTarget(model, machine, engine)


def offers(workspace: Workspace, target: ProfileTarget, task: Task) -> list[ListedProfile]:
    profiles = store.offered(store.all_profiles(workspace.database), target.origin)
    return [_offer(workspace, profile, target.origin, task) for profile in profiles]


def offer_called(
    workspace: Workspace, target: ProfileTarget, name: str, task: Task
) -> ListedProfile:
    profiles = store.offered(store.all_profiles(workspace.database), target.origin)
    return _offer(workspace, named(profiles, name), target.origin, task)


def every_profile(workspace: Workspace, task: Task) -> list[ListedProfile]:
    """Those of all models and machines. It reads no model, so it works while they are offline."""
    if not (profiles := store.all_profiles(workspace.database)):
        return []
    hardware, usual = this_hardware(workspace, task), _label(workspace, LaunchOptions(), None, task)
    return [
        _offer(workspace, profile, replace(profile.origin, hardware=hardware, engine=usual), task)
        for profile in profiles
    ]


def create(
    workspace: Workspace,
    target: ProfileTarget,
    profile: Profile,
    task: Task,
    overwrite: bool = False,
) -> Profile:
    """Store a profile as one for this machine and engine, as they are now."""
    flags, notices = without_our_flags(profile.options.raw_flags)
    for notice in notices:
        task.tell(notice)
    options = replace(profile.options, raw_flags=flags, depth=0, reset=())
    if options.engine and is_program(options.engine):  # it will be used from other folders
        options = replace(options, engine=str(Path(options.engine).expanduser().absolute()))
    origin = replace(target.origin, engine=_label(workspace, options, target.origin.engine, task))
    return store.save(
        workspace.database, replace(profile, options=options, origin=origin), overwrite
    )


def change(
    workspace: Workspace,
    target: ProfileTarget,
    offer: ListedProfile,
    options: LaunchOptions,
    task: Task,
) -> Profile:
    """Saving also says that the user has looked at a stale profile."""
    profile = replace(offer.profile, id=None if offer.is_borrowed else offer.profile.id)
    if options != profile.options:
        profile = replace(
            profile, options=options, tuned=False, note="" if profile.tuned else profile.note
        )
    return create(workspace, target, profile, task)


def duplicate(
    workspace: Workspace, target: ProfileTarget, offer: ListedProfile, name: str, task: Task
) -> Profile:
    return create(workspace, target, Profile(name, offer.options, target.origin), task)


def rename(workspace: Workspace, offer: ListedProfile, name: str) -> Profile:
    return store.save(workspace.database, replace(_stored(workspace, offer), name=name))


def delete(workspace: Workspace, offer: ListedProfile) -> None:
    store.delete(workspace.database, offer.profile)


def delete_called(runtime: Runtime, ref: str, name: str, task: Task) -> ListedProfile:
    """`ref` may also be what the list shows of a model that is no longer there."""
    workspace = runtime.workspace
    try:
        offer = offer_called(workspace, open_target(runtime, ref, task), name, task)
    except FitroomError:
        left = [o for o in every_profile(workspace, task) if o.profile.origin.model == ref]
        if not (left := [o for o in left if o.profile.is_called(name)]):
            raise
        offer = min(left, key=lambda other: other.is_borrowed)
    if offer.is_borrowed:
        text = f"“{offer.profile.name}” belongs to {offer.profile.origin.hardware}."
        task.ask(Question("other_machine", text, (Choice("delete", "Delete it there too"),)))
    delete(workspace, offer)
    return offer


def set_default(
    workspace: Workspace, target: ProfileTarget, offer: ListedProfile | None, task: Task
) -> Profile | None:
    """None makes the automatic plan the default again."""
    if offer is None:
        for other in store.own(store.all_profiles(workspace.database), target.origin):
            if other.is_default:
                store.save(workspace.database, replace(other, is_default=False))
        return None
    if offer.is_borrowed:
        copy = Profile(offer.profile.name, offer.options, target.origin, is_default=True)
        return create(workspace, target, copy, task)
    return store.save(workspace.database, replace(offer.profile, is_default=True))


def free_name(workspace: Workspace, target: ProfileTarget, wanted: str) -> str:
    taken = store.own(store.all_profiles(workspace.database), target.origin)
    stem = wanted[: MAX_NAME_LENGTH - 5]
    names = (f"{stem} {number}" if number > 1 else wanted for number in range(1, len(taken) + 2))
    return next(name for name in names if not any(profile.is_called(name) for profile in taken))


def _stored(workspace: Workspace, offer: ListedProfile) -> Profile:
    """As its own machine sees it: a borrowed profile is offered without its mark of default."""
    stored = store.all_profiles(workspace.database)
    return next((p for p in stored if p.id == offer.profile.id), offer.profile)


def _offer(workspace: Workspace, profile: Profile, here: Origin, task: Task) -> ListedProfile:
    is_borrowed = not profile.origin.hardware.is_like(here.hardware)
    if not is_borrowed:
        here = replace(here, engine=_label(workspace, profile.options, here.engine, task))
    return ListedProfile(profile, profile.origin.changes_until(here), is_borrowed)


def _label(
    workspace: Workspace, options: LaunchOptions, usual: str | None, task: Task
) -> str | None:
    """Of the engine that these wishes would use."""
    if usual and not options.engine:
        return usual
    if not is_for_llama_cpp(workspace, options):
        return None
    try:
        engine = current_engine(workspace, LaunchOptions(engine=options.engine), task)
    except Cancelled:
        raise
    except FitroomError:
        return f"{options.engine}, which is missing"
    return engine_label(engine) if engine else None
