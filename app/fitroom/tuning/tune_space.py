"""Builds the tuner's search space for a launch, and turns its points into options and plans."""

import os
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any

from fitroom.core.engine import Engine
from fitroom.core.options import OPTIONS, Aim, GivenOptions, LaunchOptions, chosen, settings_words
from fitroom.core.plan import Plan, Verdict
from fitroom.core.server import Launch, PlanContext
from fitroom.core.speculation import DFLASH, NGRAM
from fitroom.core.task import Task
from fitroom.engines.llama_cpp.companions import with_shape
from fitroom.engines.llama_cpp.selection import installed_engines
from fitroom.engines.snapshot import Snapshot
from fitroom.launch.profiles.profile import AUTOMATIC
from fitroom.launch.request import Request
from fitroom.launch.resolve import (
    confirmed_launch,
    plan_launch,
    resolve_again,
    resolve_choices,
    usual_reserve_mib,
)
from fitroom.measuring.duel_plans import cache_size_mib, largest_cache
from fitroom.measuring.timing import Method
from fitroom.measuring.trial import score
from fitroom.storage.workspace import Workspace
from fitroom.tuning.tuner.gaussian_process import Point
from fitroom.tuning.tuner.space import NAMES, Space, axes_for

# Expert layers to keep in RAM beyond the planner's choice, for a card that spills without an error.
_SPARE_LAYERS = (0, 2, 5)
# The expert cache's size as a share of the planner's fastest, which depends on every other setting.
# A smaller cache is a split that keeps more layers' experts on the card.
_CACHE_SHARES = (0.0, 0.6, 1.0)
_CPU_SHARE = "moe_cache_cpu_share"
# The options whose values depend on the other settings.
_DEPENDENT_OPTIONS = ("n_cpu_moe", "moe_cache_mib", _CPU_SHARE, "draft_model")


class Candidates:
    """The settings that a tuning run may try. An option that the request sets is never varied.

    Create it while no server of ours holds memory.
    """

    def __init__(
        self,
        workspace: Workspace,
        launch: Launch,
        request: Request,
        method: Method,
        task: Task,
        only: Collection[str] = NAMES,
    ) -> None:
        self._workspace = workspace
        self._first = launch
        self._snapshot = Snapshot(workspace, usual_engine=launch.engine.name)
        without_profile = replace(request, profile=AUTOMATIC)
        asked = resolve_choices(self._snapshot, without_profile, task, launch.model)
        given = chosen(asked.options)
        fixed = {*given, *(key for key in NAMES if given.keys() & OPTIONS[key].replaces)}
        fixed |= set(NAMES) - set(only)
        self._dflash = None
        if {"draft_model", "ngram_tokens"} & given.keys():
            fixed.add("speculation")
        elif not {"speculation", "mtp"} & fixed:
            self._dflash = self._with_drafts(launch, (DFLASH,), None).options.draft_model
        self._base = replace(launch.options, context=launch.plan.context, depth=0)
        # Engines name and see the GPUs differently, and each has its own calibration.
        self._contexts = self._find_engines("engine" in fixed, task)
        self._start = launch_values(launch)
        self._start["n_cpu_moe"] = 0
        choices = {k: v for k, v in self._choices(method, fixed).items() if k not in fixed}
        if "moe_cache_mib" in choices:
            self._start |= self._cache_at_start(given)
        self._start[_CPU_SHARE] = self._start[_CPU_SHARE] or 0.0
        if "n_cpu_moe" in choices and launch.options.n_cpu_moe is not None:
            automatic = self._plan({key: self._start[key] for key in choices})
            self._start["n_cpu_moe"] = _expert_layers(launch.plan) - _expert_layers(automatic)
        values = {key: _in_order({*offered, self._start[key]}) for key, offered in choices.items()}
        axes = axes_for(values, launch.options.aim, bool(self._dflash))

        def point(**changes: Any) -> Point:
            return tuple(axis.values.index((self._start | changes)[axis.name]) for axis in axes)

        better = [n for n, c in self._contexts.items() if _is_outclassed(launch.engine, [c.engine])]
        sure_step = point(engine=better[0]) if better else None
        self.space = Space(axes, point(), self._estimate, sure_step)

    def launch(self, point: Point, task: Task) -> Launch:
        """Return the launch that tries a point."""
        if point == self.space.start:
            return self._first
        values = self._values(point)
        context = replace(self._context(values), options=self._options(values))
        return confirmed_launch(self._workspace, context, task)

    def changed(self, point: Point) -> list[str]:
        """Return the keys of the settings in which a point differs from the start."""
        return [key for key, value in self._values(point).items() if value != self._start[key]]

    def describe(self, point: Point, launch: Launch) -> str:
        """Return a trial's label, which names the settings that it changes."""
        values = launch_values(launch)
        changes = {key: values[key] for key in self.changed(point)}
        return settings_words(changes) if changes else "Current settings"

    def to_keep(self, point: Point, launch: Launch, task: Task) -> LaunchOptions:
        """Return the fewest options that give the same plan as `launch`.

        The other options stay automatic, so that they adapt to another context.
        """
        varied = [axis.name for axis in self.space.axes]
        values = launch_values(launch)
        # The trials have just changed the calibration, and so the planner's choices.
        now = Snapshot(self._workspace, usual_engine=launch.engine.name)
        taught = resolve_again(now, launch, task).calibration
        name = launch.engine.name
        self._contexts[name] = replace(self._contexts[name], calibration=taught)
        keys = set(self.changed(point))
        # MTP is always saved, so that a later measurement of another model cannot flip it.
        if "mtp" in varied:
            keys.add("mtp")
        options = replace(self._first.options, **{key: values[key] for key in keys}, depth=0)
        if point != self.space.start:
            dependent = {key: getattr(launch.options, key) for key in _DEPENDENT_OPTIONS}
            options = replace(options, **dependent)
        settable = [key for key in varied if key not in ("engine", "n_cpu_moe")]
        settable.sort(key=lambda key: key in _DEPENDENT_OPTIONS)
        # Make two passes, because setting the cache can change the planner's other choices.
        for _ in range(2):
            for key in ("context", *settable):
                again = self._plan_of(options, values)
                if getattr(again.options, key) != values[key]:
                    options = replace(options, **{key: values[key]})
        is_usual = options.reserve_mib == usual_reserve_mib(self._snapshot)
        return replace(options, reserve_mib=None) if is_usual else options

    def _find_engines(self, is_fixed: bool, task: Task) -> dict[str, PlanContext]:
        first = self._first
        contexts: dict[str, PlanContext] = {first.engine.name: first}
        others = () if is_fixed or first.options.rpc else installed_engines(self._workspace, task)
        for engine in others:
            if engine.server != first.engine.server and not _is_outclassed(engine, others):
                contexts[engine.name] = resolve_again(
                    self._snapshot, first, task, engine=engine.name
                )
        return contexts

    def _choices(self, method: Method, fixed: set[str]) -> dict[str, tuple[Any, ...]]:
        """Return the values to try for each option that matters to this placement."""
        planned = self._first.plan
        engines = [context.engine.capabilities for context in self._contexts.values()]
        drafts = self._first.known_shape.mtp_layers and any(engine.mtp for engine in engines)
        experts_in_ram = planned.devices and _expert_layers(planned)
        works_on_cpu = planned.verdict is not Verdict.GPU
        # A chat's trial would show what a large micro-batch costs, and not what it gains.
        longest = method.prompt_tokens if self._base.aim is Aim.AGENT else 0
        caches = experts_in_ram and any(engine.expert_cache for engine in engines)
        may_cache = caches and ("moe_cache_mib" not in fixed or planned.options.moe_cache_mib)
        on_cuda = any(device.id.startswith("CUDA") for device in planned.devices)

        def is_offered(key: str) -> bool:
            return any(engine.offers(OPTIONS[key].flags[0]) for engine in engines)

        matters = {
            "mtp": drafts,
            "mtp_p_min": drafts,
            "n_cpu_moe": experts_in_ram,
            "moe_cache_mib": caches,
            _CPU_SHARE: may_cache and is_offered(_CPU_SHARE),
            "backend_sampling": planned.devices and is_offered("backend_sampling"),
            "draft_sampling": drafts and is_offered("draft_sampling"),
            "cuda_graph_opt": on_cuda,
            "speculation": any(engine.offers("--spec-type") for engine in engines),
            "ubatch": longest,
            "threads": works_on_cpu,
            "load_mode": works_on_cpu and planned.verdict is not Verdict.DISK,
            "split_mode": len(planned.devices) > 1,
        }
        speculations: list[tuple[str, ...]] = [(), (NGRAM,)]
        if self._dflash:
            speculations.append((DFLASH,))
        for_this_machine: dict[str, tuple[Hashable, ...]] = {
            "n_cpu_moe": _SPARE_LAYERS,
            "moe_cache_mib": _CACHE_SHARES,
            "speculation": tuple(speculations),
            "ubatch": tuple(size for size in OPTIONS["ubatch"].tuner_values if size <= longest),
            "threads": self._thread_counts(),
            "engine": tuple(self._contexts),
        }
        return {
            key: for_this_machine.get(key, OPTIONS[key].tuner_values)
            for key in NAMES
            if matters.get(key, True)
        }

    def _cache_at_start(self, given: GivenOptions) -> dict[str, Any]:
        """Return the starting cache's share of its room, and the CPU share it has or would get."""
        decided = self._first.plan.options
        first = plan_launch(self._first, n_cpu_moe=given.get("n_cpu_moe"))
        if decided.moe_cache_mib:
            share = decided.moe_cache_mib / max(cache_size_mib(first), decided.moe_cache_mib)
            return {"moe_cache_mib": round(share, 2) if first.options.moe_cache_mib else 1.0}
        cached = plan_launch(first, moe_cache_mib=largest_cache(first)).plan
        return {"moe_cache_mib": 0.0, _CPU_SHARE: cached.options.moe_cache_cpu_share}

    def _thread_counts(self) -> tuple[int, ...]:
        cores = self._first.machine.cpu.cores
        every = min(os.cpu_count() or cores, 2 * cores)  # with SMT, or the efficiency cores
        return tuple(count for count in (cores // 2, cores - 1, cores, every) if count > 0)

    def _values(self, point: Point) -> dict[str, Any]:
        return {a.name: a.values[at] for a, at in zip(self.space.axes, point, strict=True)}

    def _context(self, values: dict[str, Any]) -> PlanContext:
        context = self._contexts[values.get("engine", self._first.engine.name)]
        file = self._draft_model(values)
        if "speculation" not in values or file == context.options.draft_model:
            return context
        return self._with_drafts(context, values["speculation"], file)

    def _with_drafts(
        self, context: PlanContext, methods: tuple[str, ...], file: str | None
    ) -> PlanContext:
        """Set the drafting methods. Without a `file`, look for a draft model beside the model."""
        options = replace(context.options, speculation=methods, draft_model=file)
        return with_shape(self._snapshot, replace(context, options=options), Task())

    def _draft_model(self, values: dict[str, Any]) -> str | None:
        methods = values.get("speculation", self._base.speculation)
        if methods == self._base.speculation:
            return self._base.draft_model
        return self._dflash if DFLASH in methods else None

    def _options(self, values: dict[str, Any]) -> LaunchOptions:
        options = self._options_before_placement(values)
        if "n_cpu_moe" not in values:
            return options
        # The axis counts from the planner's choice, which moves with every other setting.
        spare = values["n_cpu_moe"]
        layers = max(_expert_layers(self._plan(values)) + spare, 0) if spare else None
        return replace(options, n_cpu_moe=layers)

    def _options_before_placement(self, values: dict[str, Any]) -> LaunchOptions:
        """Return the values as options, with the cache in MiB. The caller sets `n_cpu_moe`."""
        options = replace(self._base, **values, draft_model=self._draft_model(values))
        if "n_cpu_moe" in values:
            options = replace(options, n_cpu_moe=None)
        context = self._context(values)
        if not context.engine.capabilities.offers(OPTIONS[_CPU_SHARE].flags[0]):
            options = replace(options, moe_cache_cpu_share=None)
        share = values.get("moe_cache_mib")
        if share is None:
            return options
        if not share:
            return replace(options, moe_cache_mib=0, moe_cache_cpu_share=None)
        context = replace(context, options=options)
        is_left_to_planner = share == 1 and not values.get("n_cpu_moe")
        size = largest_cache(context) if is_left_to_planner else cache_size_mib(context, share)
        return replace(options, moe_cache_mib=size)

    def _plan(self, values: dict[str, Any]) -> Plan:
        """Return the plan for these values when the planner places the experts."""
        return self._plan_of(self._options_before_placement(values), values)

    def _plan_of(self, options: LaunchOptions, values: dict[str, Any]) -> Plan:
        return plan_launch(replace(self._context(values), options=options)).plan

    def _estimate(self, point: Point) -> float | None:
        """Return the planner's score for a point, or None if the point should not be tried."""
        values = self._values(point)
        first = self._first.plan
        options = self._options(values)
        planned = self._plan_of(options, values)
        estimate = score(options.aim, planned.decode_tps, planned.prefill_tps)
        if point == self.space.start:
            return estimate or 1.0
        # With a cache, the cure for a card that spills is a smaller cache, and not spare layers.
        spares_layers = "n_cpu_moe" in self.changed(point)
        if values.get("moe_cache_mib") and (spares_layers or not planned.options.moe_cache_mib):
            return None
        got = vars(planned.options)
        asked = {key: getattr(options, key) for key in values.keys() - {"engine"}}
        if not planned.mtp_draft:
            if {"mtp_p_min", "draft_sampling"} & set(self.changed(point)):
                return None
            asked.pop("mtp_p_min", None)
        is_honoured = all(value in (None, got[key]) for key, value in asked.items())
        pages = planned.verdict is Verdict.DISK and first.verdict is not Verdict.DISK
        fits = planned.verdict is not Verdict.NO and not pages
        keeps = (planned.context, planned.vision) == (first.context, first.vision)
        return estimate if is_honoured and fits and keeps else None


def launch_values(launch: Launch) -> dict[str, Any]:
    """Return the value of every option in a launch's plan, with the engine's name."""
    return vars(launch.plan.options) | {"engine": launch.engine.name}


def _in_order(values: Collection[Any]) -> list[Any]:
    """Sort an option's values. None, which leaves it to the engine, comes first."""
    return sorted(values, key=lambda value: (value is not None, value))


def _expert_layers(plan: Plan) -> int:
    return plan.options.n_cpu_moe or 0


def _is_outclassed(engine: Engine, others: Sequence[Engine]) -> bool:
    """Return whether the engine lacks vector kernels that another one has.

    The other engine must reach the same kinds of GPU.
    """

    def backends(of: Engine) -> set[str]:
        return {gpu.backend for gpu in of.capabilities.gpus or ()}

    return not engine.capabilities.vectorised and any(
        other.capabilities.vectorised and backends(other) >= backends(engine) for other in others
    )
