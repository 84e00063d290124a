"""The plan that a profile leads to, and what each of its settings would be if left automatic."""

from dataclasses import dataclass

from fitroom.backends.llama_cpp.backend import plan_argv, with_defaults
from fitroom.backends.llama_cpp.calibration import load_calibration
from fitroom.backends.llama_cpp.raw_flags import absorb_flags
from fitroom.backends.llama_cpp.selection import current_engine
from fitroom.backends.registry import plan_other
from fitroom.domain.engine import Capabilities
from fitroom.domain.machine import Machine
from fitroom.domain.option_table import SETTINGS, chosen
from fitroom.domain.options import LaunchOptions
from fitroom.domain.plan import Plan
from fitroom.domain.task import Task
from fitroom.hardware.machine import scan
from fitroom.library.shapes import read_shape
from fitroom.measuring.results import plan_values
from fitroom.planning import planner
from fitroom.profiles.profile import (
    reset,
)
from fitroom.workflows.runtime import Runtime
from fitroom.workflows.tuning.profile_book import ProfileTarget


@dataclass(frozen=True)
class ProfilePreview:
    plan: Plan
    machine: Machine
    argv: tuple[str, ...]
    automatic: dict[str, object]  # what each setting would be if it alone were left automatic

    def automatic_text(self, key: str) -> str:
        value = self.automatic.get(key, SETTINGS[key].default)
        return "" if value in (None, ()) else SETTINGS[key].show(value)


def preview(
    runtime: Runtime, target: ProfileTarget, options: LaunchOptions, task: Task
) -> ProfilePreview:
    workspace, engine, machine = runtime.workspace, target.engine, target.machine
    if other := plan_other(workspace, target.model.ref, options, task, machine):
        return ProfilePreview(other.plan, machine, tuple(other.argv), {})
    options = absorb_flags(options)
    if options.engine or options.rpc:
        engine = current_engine(workspace, options, task)
        machine = runtime.server.discount(scan(workspace, task, engine))

    shape = read_shape(workspace, target.model, task)
    capabilities = engine.capabilities if engine else Capabilities()
    calibration = load_calibration(workspace, machine, engine)

    def planned(options: LaunchOptions) -> Plan:
        asked = with_defaults(workspace, options)
        return planner.plan(machine, shape, asked, capabilities, calibration)

    plan = planned(options)
    automatic = plan_values(plan)
    for key in chosen(options).keys() & automatic.keys():
        automatic[key] = plan_values(planned(reset(options, (key,))))[key]
    if options.reserve_mib is None and plan.devices:
        automatic["reserve_mib"] = plan.reserve_mib
    automatic["engine"] = target.engine.name if target.engine else None
    return ProfilePreview(
        plan, machine, tuple(plan_argv(target.model, options, engine, plan)), automatic
    )
