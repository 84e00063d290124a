"""The candidates of a tuning run: what matters for this placement, as plans and as wishes."""

import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fitroom.backends.llama_cpp.backend import plan_model, with_defaults
from fitroom.backends.llama_cpp.calibration import load_calibration
from fitroom.backends.llama_cpp.selection import installed_engines
from fitroom.domain.calibration import Calibration
from fitroom.domain.engine import Engine
from fitroom.domain.machine import Machine
from fitroom.domain.option_table import ALL_LAYERS, SETTINGS, chosen
from fitroom.domain.options import Aim, LaunchOptions
from fitroom.domain.plan import Plan, Verdict
from fitroom.domain.server import Launch
from fitroom.domain.task import Task
from fitroom.hardware.machine import scan
from fitroom.library.shapes import read_shape
from fitroom.measuring.results import plan_values
from fitroom.measuring.timing import Method
from fitroom.measuring.trial import score
from fitroom.measuring.tuner.axes import NAMES, axes_for
from fitroom.measuring.tuner.belief import Point
from fitroom.measuring.tuner.space import Space
from fitroom.planning.planner import plan
from fitroom.storage.workspace import Workspace

_SPARE_LAYERS = (0, 2, 5)  # in RAM beyond the planner's, for a card that spills without an error
_CACHE_SHARES = (0.3, 0.6, 0.85)  # of the room that the experts have on the cards
_CACHE_STEP_MIB = 64
_UBATCHES = (256, 512, 1024, 2048, 4096)
_KV_TYPES = ("f16", "q8_0")  # coarser ones cost quality, which is not the tuner's to spend


@dataclass(frozen=True)
class _Build:
    engine: Engine
    machine: Machine  # engines name and see the GPUs differently
    calibration: Calibration


class Candidates:
    """Make it while no server of ours holds memory. What `given` sets is never varied."""

    def __init__(
        self, workspace: Workspace, launch: Launch, given: LaunchOptions, method: Method, task: Task
    ) -> None:
        self._workspace, self._first = workspace, launch
        self._shape = read_shape(workspace, launch.model, task)
        self._base = replace(launch.options, context=launch.plan.context, depth=0)
        self._defaults = with_defaults(workspace, self._base)
        self._builds = self._find_builds(given, task)
        self._start = launch_values(launch)
        self._start["n_cpu_moe"] = 0
        choices = {k: v for k, v in self._choices(method).items() if k not in chosen(given)}
        if "n_cpu_moe" in choices and launch.options.n_cpu_moe is not None:
            automatic = self._plan({key: self._start[key] for key in choices})
            self._start["n_cpu_moe"] = launch.plan.n_cpu_moe - automatic.n_cpu_moe
        values = {key: sorted({*offered, self._start[key]}) for key, offered in choices.items()}
        axes = axes_for(values, launch.options.aim)

        def point(**changes: Any) -> Point:
            return tuple(axis.values.index((self._start | changes)[axis.name]) for axis in axes)

        better = [n for n, b in self._builds.items() if _is_outclassed(launch.engine, [b.engine])]
        sure_step = point(engine=better[0]) if better else None
        self.space = Space(axes, point(), self._estimate, sure_step)

    def launch(self, point: Point, task: Task) -> Launch:
        if point == self.space.start:
            return self._first
        values = self._values(point)
        build, options = self._build(values), self._options(values)
        model = self._first.model
        planned = plan_model(
            self._workspace, model, options, task, build.engine, build.machine, True
        )
        return Launch(model, options, build.engine, planned, build.machine)

    def changed(self, point: Point) -> list[str]:
        """The keys of the settings in which a point differs from the start."""
        return [key for key, value in self._values(point).items() if value != self._start[key]]

    def describe(self, point: Point, launch: Launch) -> str:
        values = launch_values(launch)
        words = (f"{_SHORT.get(k, k)} {SETTINGS[k].show(values[k])}" for k in self.changed(point))
        return ", ".join(words) or "As it is"

    def to_keep(self, point: Point, launch: Launch) -> LaunchOptions:
        """The fewest wishes that plan the same, so that the rest adapts to another context."""
        varied = [axis.name for axis in self.space.axes]
        values = launch_values(launch)
        # The planner's opinion moves with what the trials have just taught it.
        build = self._builds[launch.engine.name]
        calibration = load_calibration(self._workspace, build.machine, build.engine)
        self._builds[launch.engine.name] = replace(build, calibration=calibration)
        # MTP is always pinned, so that a later measurement of another model cannot flip it.
        keys = {*self.changed(point), *({"mtp"} & {*varied})}
        options = replace(self._first.options, **{key: values[key] for key in keys}, depth=0)
        if "n_cpu_moe" in varied and point != self.space.start:
            options = replace(options, n_cpu_moe=launch.options.n_cpu_moe)
        for key in ("context", *(key for key in varied if key not in ("engine", "n_cpu_moe"))):
            again = self._plan_of(options, values)
            if plan_values(again)[key] != values[key]:
                options = replace(options, **{key: values[key]})
        return options

    def _find_builds(self, given: LaunchOptions, task: Task) -> dict[str, _Build]:
        first = self._first
        engines = [first.engine]
        if not (given.engine or first.options.rpc):
            others = installed_engines(self._workspace, task)
            rivals = (engine for engine in others if engine.server != first.engine.server)
            engines += (engine for engine in rivals if not _is_outclassed(engine, others))
        builds = {}
        for engine in engines:
            known = first.machine if engine is first.engine else None
            machine = known or scan(self._workspace, task, engine)
            calibration = load_calibration(self._workspace, machine, engine)
            builds[engine.name] = _Build(engine, machine, calibration)
        return builds

    def _choices(self, method: Method) -> dict[str, tuple[Any, ...]]:
        planned, builds = self._first.plan, self._builds.values()
        drafts = self._shape.mtp_layers and any(b.engine.capabilities.mtp for b in builds)
        caches = any(build.engine.capabilities.expert_cache for build in builds)
        experts_in_ram = planned.devices and planned.n_cpu_moe
        works_on_cpu = planned.verdict is not Verdict.GPU
        # For chat a micro-batch matters only by the room that a smaller one leaves on the card.
        longest = (
            method.prompt_tokens if self._base.aim is Aim.AGENT else 512 * bool(experts_in_ram)
        )
        choices: dict[str, tuple[object, tuple[Hashable, ...]]] = {
            "mtp": (drafts, tuple(range(7))),
            "mtp_p_min": (drafts, (0.0, 0.5, 0.75)),
            "n_cpu_moe": (experts_in_ram, _SPARE_LAYERS),
            "moe_cache_mib": (experts_in_ram and caches, (0, *self._cache_sizes())),
            "ubatch": (longest, tuple(size for size in _UBATCHES if size <= longest)),
            "kv": (True, _KV_TYPES),
            "threads": (works_on_cpu, self._thread_counts()),
            "load_mode": (works_on_cpu and planned.verdict is not Verdict.DISK, ("mmap", "none")),
            "split_mode": (len(planned.devices) > 1, ("layer", "row", "tensor")),
            "engine": (True, tuple(self._builds)),
        }
        return {key: choices[key][1] for key in NAMES if choices[key][0]}

    def _cache_sizes(self) -> list[int]:
        if not (self._shape.expert_count and self._first.plan.devices):
            return []
        build = self._builds[self._first.engine.name]
        bare = replace(self._defaults, n_cpu_moe=ALL_LAYERS, moe_cache_mib=0)
        least = plan(build.machine, self._shape, bare, build.engine.capabilities, build.calibration)
        room_mib = _vram_mib(self._first.plan) - _vram_mib(least)
        sizes = (
            int(room_mib * share) // _CACHE_STEP_MIB * _CACHE_STEP_MIB for share in _CACHE_SHARES
        )
        return [size for size in sizes if size > 0]

    def _thread_counts(self) -> tuple[int, ...]:
        cores = self._builds[self._first.engine.name].machine.cpu.cores
        every = min(os.cpu_count() or cores, 2 * cores)  # with SMT, or the efficiency cores
        return tuple(count for count in (cores // 2, cores - 1, cores, every) if count > 0)

    def _values(self, point: Point) -> dict[str, Any]:
        return {a.name: a.values[at] for a, at in zip(self.space.axes, point, strict=True)}

    def _build(self, values: dict[str, Any]) -> _Build:
        return self._builds[values.get("engine", self._first.engine.name)]

    def _options(self, values: dict[str, Any]) -> LaunchOptions:
        if "n_cpu_moe" not in values:
            return replace(self._base, **values)
        # The axis counts from the planner's choice, which moves with every other setting.
        spare = values["n_cpu_moe"]
        layers = max(self._plan(values).n_cpu_moe + spare, 0) if spare else None
        return replace(replace(self._base, **values), n_cpu_moe=layers)

    def _plan(self, values: dict[str, Any]) -> Plan:
        """With the experts placed by the planner."""
        return self._plan_of(replace(replace(self._base, **values), n_cpu_moe=None), values)

    def _plan_of(self, options: LaunchOptions, values: dict[str, Any]) -> Plan:
        build, options = (
            self._build(values),
            replace(options, reserve_mib=self._defaults.reserve_mib),
        )
        return plan(
            build.machine, self._shape, options, build.engine.capabilities, build.calibration
        )

    def _estimate(self, point: Point) -> float | None:
        values, first = self._values(point), self._first.plan
        options = self._options(values)
        planned = self._plan_of(options, values)
        estimate = score(options.aim, planned.decode_tps, planned.prefill_tps)
        if point == self.space.start:
            return estimate or 1.0
        got = plan_values(planned)
        asked = {key: getattr(options, key) for key in values.keys() & got.keys()}
        if not planned.mtp_draft:
            if "mtp_p_min" in self.changed(point):
                return None
            asked.pop("mtp_p_min", None)
        is_honoured = all(value in (None, got[key]) for key, value in asked.items())
        pages = planned.verdict is Verdict.DISK and first.verdict is not Verdict.DISK
        fits = planned.verdict is not Verdict.NO and not pages
        keeps = (planned.context, planned.vision) == (first.context, first.vision)
        return estimate if is_honoured and fits and keeps else None


_SHORT = {
    "mtp": "MTP",
    "mtp_p_min": "threshold",
    "n_cpu_moe": "expert layers in RAM",
    "moe_cache_mib": "expert cache",
    "ubatch": "micro-batch",
    "kv": "KV",
    "load_mode": "load",
    "split_mode": "split",
}


def launch_values(launch: Launch) -> dict[str, Any]:
    return {**plan_values(launch.plan), "engine": launch.engine.name}


def _is_outclassed(engine: Engine, others: Sequence[Engine]) -> bool:
    """It lacks vector kernels, and an engine that has them reaches the same kinds of GPU."""

    def backends(of: Engine) -> set[str]:
        return {gpu.backend for gpu in of.capabilities.gpus or ()}

    return not engine.capabilities.vectorised and any(
        other.capabilities.vectorised and backends(other) >= backends(engine) for other in others
    )


def _vram_mib(planned: Plan) -> int:
    return sum(device.used_mib for device in planned.devices)
