"""The plan that a profile leads to, and what each of its options would be if left automatic."""

from dataclasses import dataclass

from fitroom.domain.options import OPTIONS, LaunchOptions, automatic, chosen
from fitroom.domain.server import Launch
from fitroom.domain.task import Task
from fitroom.launch.request import Request
from fitroom.launch.resolve import command_of, plan_launch, resolve
from fitroom.profiles.profile import AUTOMATIC
from fitroom.workflows.tuning.profile_book import ProfileTarget

_NOT_PLANNED = ("aim", "engine", "rpc", "raw_flags", "override_tensor")


@dataclass(frozen=True)
class ProfilePreview:
    launch: Launch
    argv: tuple[str, ...]
    automatic: dict[str, object]  # what each option would be if it alone were left automatic

    def automatic_text(self, key: str) -> str:
        value = self.automatic.get(key, OPTIONS[key].default)
        return "" if value in (None, ()) else OPTIONS[key].show(value)


def preview(target: ProfileTarget, options: LaunchOptions, task: Task) -> ProfilePreview:
    request = Request(target.model.ref, chosen(options), AUTOMATIC)
    model = target.model if options.engine == target.owner else None
    launch = plan_launch(resolve(target.snapshot, request, task, model))
    values: dict[str, object] = {}
    if launch.engine.traits.tunable:
        asked = chosen(launch.options)
        for key in OPTIONS.keys() - _NOT_PLANNED:
            unset = plan_launch(launch, **automatic([key])) if key in asked else launch
            values[key] = getattr(unset.plan.options, key)
        values["engine"] = target.engine.name if target.engine.installed else None
    return ProfilePreview(launch, command_of(launch), values)
