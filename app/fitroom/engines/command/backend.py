"""An engine that is known by its command line. Its memory is what it was seen to take."""

from dataclasses import dataclass, replace
from pathlib import Path

from fitroom.core.engine import Capabilities, Engine, Traits
from fitroom.core.errors import FitroomError
from fitroom.core.machine import gpu_label
from fitroom.core.model import Model
from fitroom.core.options import LaunchOptions
from fitroom.core.plan import Plan, Verdict
from fitroom.core.server import Launch, PlanContext
from fitroom.core.task import Task
from fitroom.engines.base import COMMON_OPTIONS, Backend, Download, KnownEngine
from fitroom.engines.command.memory import MemoryRecords, SeenMemory, with_seen_memory
from fitroom.engines.command.saved import SavedCommand, saved_commands
from fitroom.engines.command.server import DIALECT, CommandServer
from fitroom.engines.interface import ServeOptions
from fitroom.engines.snapshot import Snapshot
from fitroom.models.find import find_model
from fitroom.planning import planner
from fitroom.planning.devices import with_ids
from fitroom.storage.workspace import Workspace

_CAPABILITIES = Capabilities(mtp=False, expert_cache=False, rpc=False)


@dataclass(frozen=True)
class CommandFacts:
    command: SavedCommand
    seen: tuple[SeenMemory, ...]  # With the shortest context first.


class Command(Backend):
    name = "command"
    title = "A command engine"
    traits = Traits()
    options = COMMON_OPTIONS

    def claims(self, workspace: Workspace, engine: str) -> bool:
        name = engine.strip().casefold()
        return bool(name) and name in saved_commands(workspace)

    def known_engines(self, workspace: Workspace, task: Task) -> tuple[KnownEngine, ...]:
        saved = saved_commands(workspace).items()
        return tuple(KnownEngine(name, self.name, command.program) for name, command in saved)

    def model_names(self, workspace: Workspace, engine: str, task: Task) -> tuple[str, ...]:
        only = _saved(workspace, engine).model
        if only is None:
            message = f"{engine} has no models of its own. `fitroom models` lists those to give it."
            raise FitroomError("unsupported_engine", message)
        return (only,)

    def find_engine(self, snapshot: Snapshot, options: LaunchOptions, task: Task) -> Engine:
        name = (options.engine or "").strip().casefold()
        program = _saved(snapshot.workspace, name).program
        if not Path(program).is_file():
            message = f"The program of the engine {name} has gone: there is no {program}."
            raise FitroomError("engine_missing", message)
        return Engine(
            name=name,
            kind=self.name,
            traits=self.traits,
            server=(program,),
            capabilities=_CAPABILITIES,
            dialect=DIALECT,
        )

    def find_model(self, workspace: Workspace, ref: str, engine: Engine, task: Task) -> Model:
        return find_model(workspace, ref, task)

    def must_download(self, model: Model) -> bool:
        return model.path is None

    def fetch(
        self, workspace: Workspace, context: PlanContext, task: Task, download: Download
    ) -> Model:
        """A command that is not given the file has a copy of its own."""
        name = context.engine.name
        command = _saved(workspace, name)
        _require_model(workspace, name, command, context.model, task)
        if not command.takes("model"):
            return context.model
        return download(workspace, context.model, task, False)

    def read_inputs(self, snapshot: Snapshot, context: PlanContext, task: Task) -> PlanContext:
        workspace = snapshot.workspace
        name = context.engine.name
        model = context.model
        context = replace(context, shape=snapshot.shape(model, task))

        def read() -> CommandFacts:
            command = _saved(workspace, name)
            _require_model(workspace, name, command, model, task)
            return CommandFacts(command, MemoryRecords(workspace, command, context).read())

        return replace(context, facts=snapshot.remember((self.name, name, model), read))

    def plan(self, context: PlanContext) -> Plan:
        facts = _facts(context)
        name = context.engine.name
        plan = _guess(context)
        takes_context = facts.command.takes("context")
        if not takes_context and context.options.context:
            warning = f"The command of {name} has no {{context}}, so its own context applies."
            plan = replace(plan, warnings=(warning,))
        given = plan.context if takes_context else 0
        seen = next((each for each in facts.seen if each.context >= given), None)
        if seen is None:
            reason = (
                f"{name} has not yet run this model with this context here. Until it has, its "
                "memory is guessed from llama.cpp's."
            )
            return replace(plan, reasons=(reason,), detail=given)
        machine = with_ids(context.machine)
        plan = with_seen_memory(plan, seen, machine)
        reasons = [f"The memory is what {name} was seen to take for this model here."]
        reasons += (
            f"The use of the {gpu_label(gpu, machine)} cannot be read, so that part is a guess."
            for gpu in machine.gpus
            if gpu.id not in seen.gpus_mib and any(use.id == gpu.id for use in plan.devices)
        )
        if seen.stated_context and seen.context == given:
            tokens = min(seen.stated_context, given or seen.stated_context)
            plan = replace(plan, options=replace(plan.options, context=tokens))
        return replace(plan, reasons=tuple(reasons), detail=given)

    def check_can_load(self, launch: Launch) -> None:
        path = launch.model.path
        if _facts(launch).command.takes("model") and not (path and path.is_file()):
            raise FitroomError("missing_file", f"{launch.model.name} is not on this computer.")
        self.command(launch)

    def command(self, launch: Launch) -> tuple[str, ...]:
        return _facts(launch).command.argv(_values(launch))

    def start(
        self, workspace: Workspace, launch: Launch, serving: ServeOptions, task: Task
    ) -> CommandServer:
        self.check_can_load(launch)
        command = _facts(launch).command
        records = MemoryRecords(workspace, command, launch)
        return CommandServer(launch, command, _values(launch), serving, records)


def _saved(workspace: Workspace, name: str) -> SavedCommand:
    command = saved_commands(workspace).get(name.strip().casefold())
    if command is None:
        raise FitroomError("unknown_engine", f"The engine {name} has been removed.")
    return command


def _facts(context: PlanContext) -> CommandFacts:
    assert isinstance(context.facts, CommandFacts)
    return context.facts


def _require_model(
    workspace: Workspace, name: str, command: SavedCommand, model: Model, task: Task
) -> None:
    """Raise unless the command would run this model, and not another in its name."""
    if command.model and command.model != model.ref:
        # One file can be named both by its path and by its repository.
        own_path = find_model(workspace, command.model, task).path
        if not (own_path and model.path and own_path.samefile(model.path)):
            message = f"The engine {name} runs only {command.model}."
            raise FitroomError("unsupported_model", message)
    if command.takes("repo") and not model.files[0].repo:
        message = (
            f"The engine {name} takes a repository's name, and {model.name} is only a file here. "
            "Name the model as OWNER/REPOSITORY:QUANT."
        )
        raise FitroomError("unsupported_model", message)


def _guess(context: PlanContext) -> Plan:
    """Return llama.cpp's context and memory for the same file, and none of its speeds."""
    options = replace(context.options, vision=False)
    like = planner.plan(context.machine, context.known_shape, options, _CAPABILITIES)
    return Plan(
        # Another engine may run what llama.cpp cannot, so a guess refuses nothing.
        verdict=Verdict.DISK if like.verdict is Verdict.NO else like.verdict,
        options=LaunchOptions(context=like.context, vision=context.options.vision),
        devices=like.devices,
        ram_used_mib=like.ram_used_mib,
        ram_parts_mib=like.ram_parts_mib,
        ram_spare_mib=like.ram_spare_mib,
        missing_mib=like.missing_mib,
        short_of=like.short_of,
        approximate=like.approximate,
    )


def _values(launch: Launch) -> dict[str, str]:
    """Return the placeholders' values, but for the port and the key, which only a start has."""
    model = launch.model
    return {
        "model": str(model.path or model.files[0].name),
        "context": str(launch.plan.detail),  # The plan's own may be less, if the engine says so.
        "repo": model.files[0].repo or "",
        "quant": model.quant,
    }
