"""From a request to a launch: fetch what is missing, then plan for the memory that is free."""

from dataclasses import dataclass, replace

from fitroom.core.engine import Traits
from fitroom.core.errors import FitroomError
from fitroom.core.model import Model
from fitroom.core.options import STEP_DOWN, LaunchOptions, chosen
from fitroom.core.plan import Verdict
from fitroom.core.server import Launch
from fitroom.core.task import Progress, Task
from fitroom.engines.base import Download
from fitroom.engines.registry import backend_of
from fitroom.engines.snapshot import FreeMemory, Snapshot
from fitroom.launch.closing import closing_advice
from fitroom.launch.request import Request
from fitroom.launch.resolve import confirmed_launch, plan_launch, resolve, resolve_choices
from fitroom.models.library.pull import pull
from fitroom.storage.workspace import Workspace

_ELSEWHERE = (
    "Choose a smaller quant or model, or run it on another computer or a hosted server "
    "(the Engines page, or --engine URL)."
)


@dataclass(frozen=True)
class Fetched:
    """A request whose engine and model are on this computer."""

    request: Request
    model: Model
    usual_engine: str | None
    traits: Traits
    # The engine's name and the options that the request came to, with its profile. The service
    # has none for a model that it loads on request.
    resolved: tuple[str, LaunchOptions] | None = None

    @property
    def takes_memory(self) -> bool:
        return self.traits.runs_here


def fetch_missing(
    workspace: Workspace,
    request: Request,
    task: Task,
    free_memory: FreeMemory = lambda machine: machine,
    download: Download = pull,
) -> Fetched:
    quiet = replace(task, tell=lambda notice: None)  # the plan that counts will say it
    context = resolve_choices(Snapshot(workspace, free_memory), request, quiet)
    backend = backend_of(context.engine)
    engine = backend.install(workspace, context, task)
    usual = None if context.options.engine else engine.name
    if backend.must_download(context.model):  # before gigabytes are fetched in vain
        snapshot = Snapshot(workspace, free_memory, usual_engine=usual)
        require_fit(snapshot, plan_launch(resolve(snapshot, request, quiet, context.model)))
    model = backend.fetch(workspace, context, task, download)
    return Fetched(request, model, usual, engine.traits, (engine.name, context.options))


def plan_fetched(
    workspace: Workspace,
    fetched: Fetched,
    task: Task,
    free_memory: FreeMemory = lambda machine: machine,
) -> Launch:
    task.report(Progress("Planning"))
    snapshot = Snapshot(workspace, free_memory, usual_engine=fetched.usual_engine)
    context = resolve(snapshot, fetched.request, task, fetched.model)
    launch = confirmed_launch(workspace, context, task)
    require_fit(snapshot, launch)
    launch = replace(launch, update_advice=backend_of(launch.engine).update_advice(launch))
    advice = (launch.update_advice, closing_advice(snapshot, launch))
    for warning in dict.fromkeys(filter(None, (*launch.plan.warnings, *advice))):
        task.tell(warning)
    if launch.plan.mtp_draft and launch.engine.traits.tunable:
        return replace(launch, plan_without_mtp=plan_launch(launch, mtp=0).plan)
    return launch


def require_fit(snapshot: Snapshot, launch: Launch) -> None:
    """What the user has set by hand is tried all the same: they may know better."""
    plan = launch.plan
    model = launch.model
    by_hand = chosen(launch.options).keys() - launch.inherited
    insists = plan.ram_used_mib and not by_hand.isdisjoint(STEP_DOWN["speed"] + STEP_DOWN["room"])
    if plan.verdict is Verdict.NO and not insists:
        why = " ".join(plan.warnings or plan.reasons[:1])
        message = f"{model.name} ({model.quant}) does not fit this computer. {why}".strip()
        remedy = closing_advice(snapshot, launch) or _ELSEWHERE
        raise FitroomError("does_not_fit", f"{message} {remedy}")
