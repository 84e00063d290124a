"""Benchmarks: one model, a sweep over depth, or quants, profiles or engines side by side."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from fitroom.backends.llama_cpp.backend import plan_model
from fitroom.backends.llama_cpp.calibration import record_measurement
from fitroom.domain import units
from fitroom.domain.engine import Kind
from fitroom.domain.errors import Cancelled, FitroomError
from fitroom.domain.measurement import Measurement
from fitroom.domain.model import Model
from fitroom.domain.options import LaunchOptions
from fitroom.domain.server import Launch
from fitroom.domain.task import Task
from fitroom.launch.prepare import prepare_launch, temporary_server
from fitroom.library.find import find_model, list_quants
from fitroom.library.shapes import read_shape
from fitroom.measuring.results import Prediction, Result, Study, now, save_result, settings_of
from fitroom.measuring.timing import Method, measure_each
from fitroom.models.names import comparable_name
from fitroom.profiles.profile import AUTOMATIC, engine_label
from fitroom.storage.workspace import Workspace
from fitroom.workflows.runtime import Runtime
from fitroom.workflows.tuning.profile_book import offers, open_target

_SWEEP_SHARES = (8, 4, 2)  # the context over each of these, between empty and full
_TELLING_PROMPT_TOKENS = 200  # a shorter prompt's speed is mostly overhead


@dataclass(frozen=True)
class Contestant:
    """One contestant."""

    ref: str
    options: LaunchOptions
    profile: str | None = None
    label: str = ""


@dataclass(frozen=True)
class BenchmarkRequest:
    study: Study
    entry: Contestant
    method: Method = Method()  # noqa: RUF009 (it is frozen)
    depths: tuple[int, ...] = ()  # of a sweep; by default from an empty context to a full one
    rivals: tuple[Contestant, ...] = ()  # of a comparison of engines
    random_tokens: bool = False


def benchmark(
    runtime: Runtime,
    request: BenchmarkRequest,
    task: Task,
    on_result: Callable[[Result], object] = lambda result: None,
) -> list[Result]:
    """Each result is stored as it arrives, so cancelling keeps those that are complete."""
    workspace, run = runtime.workspace, uuid.uuid4().hex
    entries, results = _entries(runtime, request, task), []
    launches = _launches(runtime, entries, task)
    is_local = any(launch.engine.kind is not Kind.REMOTE for _, launch in launches)
    with runtime.server.lent(task) if is_local else nullcontext():
        for entry, launch in launches:
            labelled = _prefixed(task, entry.label) if len(entries) > 1 else task
            try:
                for result in _results(workspace, request, entry, launch, run, labelled):
                    results.append(save_result(workspace.database, result))
                    on_result(results[-1])
            except FitroomError as error:
                is_last_hope = not results and launch is launches[-1][1]
                if isinstance(error, Cancelled) or is_last_hope:
                    raise
                task.tell(f"{entry.label or 'The rest'} could not be measured. {error.message}")
    return results


def _prefixed(task: Task, words: str) -> Task:
    return replace(task, report=lambda p: task.report(replace(p, step=f"{words} · {p.step}")))


def result_of(
    launch: Launch, run: str, study: Study, label: str, method: Method, measurement: Measurement
) -> Result:
    return Result(
        run,
        study,
        label,
        now(),
        launch.model.ref,
        launch.model.name,
        launch.model.quant,
        engine_label(launch.engine),
        None if launch.engine.kind is Kind.REMOTE else launch.machine,
        settings_of(launch),
        method,
        measurement,
        Prediction.of(launch.plan) if launch.engine.kind is Kind.LLAMA_CPP else Prediction(),
    )


def teach_planner(
    workspace: Workspace, launch: Launch, method: Method, measurement: Measurement, task: Task
) -> None:
    """Give the planner the figures that stand for real use."""
    if launch.engine.kind is not Kind.LLAMA_CPP or launch.machine is None:
        return
    if method.random_vocab and launch.plan.mtp_draft:
        return  # drafts of noise are refused, unlike those of text
    if method.prompt_tokens < _TELLING_PROMPT_TOKENS:
        measurement = replace(measurement, prefill_tps=None)
    shape = read_shape(workspace, launch.model, Task(report=task.report))
    record_measurement(workspace, launch.machine, shape, launch, measurement)


def _downloaded_quants(workspace: Workspace, model: Model, task: Task) -> list[Model]:
    """The model's quants on this computer: of its repository, or else beside its file."""
    source = model.files[0].repo or (model.path and str(model.path.parent))
    listed = list_quants(workspace, source, task, online=False).models if source else ()
    same = [other for other in listed if comparable_name(other.name) == comparable_name(model.name)]
    # In a folder of several models, the listing puts the model's name before each quant.
    here = (replace(m, quant=m.quant.removeprefix(f"{m.name} ")) for m in same if m.path)
    return list(here) or [model]


def _entries(runtime: Runtime, request: BenchmarkRequest, task: Task) -> list[Contestant]:
    workspace, entry = runtime.workspace, request.entry
    if request.study is Study.QUANTS:
        quants = _downloaded_quants(workspace, find_model(workspace, entry.ref, task), task)
        if len(quants) == 1:
            task.tell(
                "Only one quant of this model is on this computer. Download another to compare."
            )
        return [replace(entry, ref=model.ref, label=model.quant) for model in quants]
    if request.study is Study.PROFILES:
        target = open_target(runtime, entry.ref, task)
        names = [AUTOMATIC.title(), *(o.profile.name for o in offers(workspace, target, task))]
        if len(names) == 1:
            task.tell("This model has no profiles yet. Tune it, or make one, to compare.")
        return [replace(entry, profile=name, label=name) for name in names]
    return [entry, *request.rivals]


def _launches(
    runtime: Runtime, entries: Sequence[Contestant], task: Task
) -> list[tuple[Contestant, Launch]]:
    """Download and plan everything while the running server still answers."""
    launches: list[tuple[Contestant, Launch]] = []
    for entry in entries:
        try:
            launch = prepare_launch(
                runtime.workspace,
                entry.ref,
                entry.options,
                task,
                entry.profile,
                discount=runtime.server.discount,
            )
        except FitroomError as error:
            # Quants and profiles are ours to list; an engine that the user named must take part.
            is_last_hope = not launches and entry is entries[-1]
            if isinstance(error, Cancelled) or is_last_hope or not entry.label:
                raise
            task.tell(f"{entry.label} is left out. {error.message}")
            continue
        if len(entries) > 1 and not entry.label:
            entry = replace(entry, label=engine_label(launch.engine))
        launches.append((entry, launch))
    return launches


def _methods(
    workspace: Workspace, request: BenchmarkRequest, launch: Launch, task: Task
) -> list[Method]:
    method, context = request.method, launch.plan.context
    if request.random_tokens:
        if launch.engine.kind is not Kind.LLAMA_CPP:
            raise FitroomError("unsupported_engine", "Only llama.cpp can be sent random tokens.")
        method = replace(method, random_vocab=read_shape(workspace, launch.model, task).vocab_size)
    depths: Sequence[int] = (method.depth,)
    if request.study is Study.DEPTH:
        if not (request.depths or context):
            message = "This engine does not say how long its context is. Give the depths."
            raise FitroomError("context_unknown", message)
        deepest = method.deepest(context) // 256 * 256
        between = (context // share for share in _SWEEP_SHARES if context // share < deepest)
        depths = sorted({*request.depths} or {0, *between, deepest})
    return [replace(method, depth=depth).within(context) for depth in depths]


def _predicted(workspace: Workspace, launch: Launch, depth: int, task: Task) -> Prediction:
    if launch.engine.kind is not Kind.LLAMA_CPP:
        return Prediction()
    if depth == launch.options.depth:
        return Prediction.of(launch.plan)
    options = replace(launch.options, depth=depth, mtp=launch.plan.mtp_draft)
    plan = plan_model(workspace, launch.model, options, task, launch.engine, launch.machine)
    return Prediction.of(plan)


def _results(
    workspace: Workspace,
    request: BenchmarkRequest,
    entry: Contestant,
    launch: Launch,
    run: str,
    task: Task,
) -> Iterator[Result]:
    methods = _methods(workspace, request, launch, task)
    # Asked for now, before the first result teaches the planner about the others.
    predictions = [_predicted(workspace, launch, method.depth, task) for method in methods]
    with temporary_server(workspace, launch, task) as server:
        timed = measure_each(server, methods, task, launch.plan.context)
        for predicted, (method, measurement) in zip(predictions, timed, strict=True):
            label = entry.label or launch.model.quant or launch.model.name
            if request.study is Study.DEPTH:
                label = f"Depth {units.tokens(method.depth)}"
            teach_planner(workspace, launch, method, measurement, task)
            result = result_of(launch, run, request.study, label, method, measurement)
            yield replace(result, predicted=predicted)
