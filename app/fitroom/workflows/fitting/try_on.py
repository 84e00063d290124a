"""Measure a model without downloading it, by running the real engine on a hollow copy."""

from dataclasses import dataclass, replace
from pathlib import Path

from fitroom.backends.llama_cpp.calibration import record_measurement
from fitroom.backends.registry import backend_for
from fitroom.domain import units
from fitroom.domain.engine import Traits
from fitroom.domain.errors import FitroomError
from fitroom.domain.measurement import Measurement
from fitroom.domain.model import Model, ModelFile
from fitroom.domain.plan import Verdict
from fitroom.domain.server import Launch
from fitroom.domain.shape import Shape
from fitroom.domain.task import Progress, Task
from fitroom.launch.pool import Pool
from fitroom.launch.request import Request
from fitroom.launch.resolve import resolve_choices
from fitroom.launch.temporary_server import temporary_server
from fitroom.library.pull import pull
from fitroom.library.shapes import can_be_read, model_files, open_file
from fitroom.measuring.hollow import Hollow, fill, write_hollow
from fitroom.measuring.hollow_disk import require_holes
from fitroom.measuring.hollow_drafts import draft_flags, with_assumed_drafts
from fitroom.measuring.hollow_folder import hollow_folder, unlinked
from fitroom.measuring.timing import Method, measure
from fitroom.models.gguf.cache import HeaderCache
from fitroom.storage.workspace import Workspace
from fitroom.transfer.disk import writing_to

METHOD = Method(tokens=96, warmup_tokens=16, runs=3, prompt_tokens=512)
_HOLLOW_NOTE = "Measured on a hollow copy: the model's real shape, without its weights."


@dataclass(frozen=True)
class TryOnResult:
    launch: Launch  # as it would be with the real files
    measurement: Measurement


def try_on(pool: Pool, request: Request, task: Task, method: Method = METHOD) -> TryOnResult:
    """A running server is stopped, after asking, only once nothing is left that could refuse."""
    workspace, quiet = pool.workspace, Task(task.cancel, task.report)
    _require_tunable(backend_for(workspace, request.engine).traits)
    context = resolve_choices(pool.snapshot(), request, quiet)
    _require_tunable(context.engine.traits)  # a profile may have chosen it
    model = _with_header(workspace, context.model, task)
    with hollow_folder(workspace, task) as folder:
        copier = _Copier(workspace, folder, model, task)
        fetched = pool.fetch(request, task, copier.fetch)
        launch = pool.plan(fetched, quiet)
        _refuse_swapping(launch)
        shape = launch.known_shape
        fill(copier.weights, bool(shape.expert_count), bool(shape.mtp_layers), task)
        with pool.exclusive_use(task) as alone:
            launch = pool.plan(fetched, task)  # for the memory that has really been freed
            _refuse_swapping(launch)
            measurement = _measure(workspace, launch, shape, folder, method, task)
    launch = replace(launch, model=model)
    if alone:
        record_measurement(workspace, launch, measurement)
    return TryOnResult(launch, measurement)


def _require_tunable(traits: Traits) -> None:
    if not traits.tunable:
        message = "Try on works only with llama.cpp. `fitroom bench` measures any engine."
        raise FitroomError("unsupported_engine", message)


def _with_header(workspace: Workspace, model: Model, task: Task) -> Model:
    if can_be_read(model):
        return model
    task.tell("The starter is converted on this computer, so it has no header until it is fetched.")
    return pull(workspace, model, task)


class _Copier:
    """Stands in for the download. It comes first, so that planning finds the headers cached."""

    def __init__(self, workspace: Workspace, folder: Path, model: Model, task: Task) -> None:
        self._workspace, self._folder, self._task = workspace, folder, task
        with writing_to(folder):
            require_holes(folder)
        task.report(Progress(f"Reading the header of {model.quant}"))
        count = len(model.files)
        # The engine finds later shards by their names.
        names = [f"hollow-{n + 1:05}-of-{count:05}" for n in range(count)]
        files = zip(model_files(model), [*names, "mtp-hollow"], strict=False)
        self.weights = [self._copy(file, name) for file, name in files]

    def fetch(self, _: Workspace, model: Model, task: Task, vision: bool) -> Model:
        files = [
            replace(file, path=hollow.path)
            for file, hollow in zip(model_files(model), self.weights, strict=True)
        ]
        head = files.pop() if len(files) > len(model.files) else None
        projector = model.projector
        if projector and vision:
            projector = replace(projector, path=self._copy(projector, "mmproj-hollow").path)
        return replace(model, files=tuple(files), mtp_head=head, projector=projector)

    def _copy(self, file: ModelFile, name: str) -> Hollow:
        with open_file(self._workspace, file, self._task) as source:
            hollow = write_hollow(source, self._folder / f"{name}.gguf", self._task)
        HeaderCache(self._workspace.cache).put(file, hollow.header)
        return hollow


def _refuse_swapping(launch: Launch) -> None:
    """Holes take RAM as weights do. A GPU that is asked for too much fails, which is an answer."""
    plan, model = launch.plan, launch.model
    free_mib = launch.machine.ram_free_mib
    if plan.verdict is Verdict.DISK or plan.ram_used_mib > free_mib:
        missing_mib = max(plan.missing_mib, plan.ram_used_mib - free_mib)
        raise FitroomError(
            "would_swap",
            f"{model.name} ({model.quant}) needs {units.memory(missing_mib)} more RAM than is "
            "free. Trying it on would make this computer swap, and a hollow copy cannot show the "
            "disk's speed. Close other programs, shorten the context or choose a smaller quant.",
        )


def _measure(
    workspace: Workspace, launch: Launch, shape: Shape, folder: Path, method: Method, task: Task
) -> Measurement:
    # A hollow head is sure of nothing, so any threshold would stop it from drafting.
    drafting = tuple(replace(each, threshold=0.0) for each in launch.plan.speculation)
    hollow = replace(launch, plan=replace(launch.plan, speculation=drafting))
    # A short prompt would not fill a large micro-batch, which is what makes long prompts fast.
    prompt_tokens = method.prompt_tokens
    if launch.plan.devices:
        prompt_tokens = max(prompt_tokens, launch.plan.options.ubatch or 0)
    method = replace(
        method,
        prompt_tokens=prompt_tokens,
        depth=launch.options.depth,
        random_vocab=shape.vocab_size,
    )
    method.within(launch.plan.context)  # refuses now what it would refuse after the load
    with temporary_server(workspace, hollow, task, draft_flags(launch)) as server, unlinked(folder):
        measurement = measure(server, method, task, launch.plan.context)
    measurement = replace(measurement, notes=(_HOLLOW_NOTE, *measurement.notes))
    return with_assumed_drafts(measurement, launch)
