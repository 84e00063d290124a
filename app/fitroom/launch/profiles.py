"""Which profile a launch starts from."""

from collections.abc import Sequence

from fitroom.domain.errors import FitroomError
from fitroom.domain.options import Aim
from fitroom.domain.task import Task
from fitroom.profiles.profile import Hardware, Profile


def named(profiles: Sequence[Profile], name: str) -> Profile:
    for profile in profiles:
        if profile.is_called(name):
            return profile
    names = ", ".join(f"“{profile.name}”" for profile in profiles)
    known = f"Its profiles are {names}." if profiles else "It has none yet."
    raise FitroomError("unknown_profile", f"This model has no profile called “{name}”. {known}")


def default_profile(
    profiles: Sequence[Profile], hardware: Hardware, aim: Aim | None, task: Task
) -> Profile | None:
    """A tuned default gives way to the one that was tuned for the aim that is asked for."""
    own = [profile for profile in profiles if profile.origin.hardware.is_like(hardware)]
    if profiles and not own:
        task.tell(
            f"The profile “{profiles[0].name}” was made on other hardware "
            f"({profiles[0].origin.hardware}), so it is used only if you choose it."
        )
    default = next((profile for profile in own if profile.is_default), None)
    if default and default.tuned and aim:
        return next((p for p in own if p.tuned and p.options.aim == aim), default)
    return default
