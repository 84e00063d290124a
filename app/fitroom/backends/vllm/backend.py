"""vLLM: planned from a checkpoint's config, with or without vLLM installed."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from fitroom.backends.base import COMMON_OPTIONS, Backend, KnownEngine
from fitroom.backends.names import given_program, is_called
from fitroom.backends.snapshot import Snapshot
from fitroom.backends.vllm.checkpoints import find_checkpoint
from fitroom.backends.vllm.command import read_sizes, serve_command
from fitroom.backends.vllm.program import HOW_TO_INSTALL, find_vllm, vllm_version
from fitroom.backends.vllm.server import VllmServer
from fitroom.domain import units
from fitroom.domain.checkpoint import Checkpoint
from fitroom.domain.engine import Capabilities, Engine, Traits
from fitroom.domain.errors import FitroomError
from fitroom.domain.model import Model, ModelFile
from fitroom.domain.options import LaunchOptions
from fitroom.domain.plan import Plan
from fitroom.domain.server import Launch, PlanContext
from fitroom.domain.task import Choice, Question, Task
from fitroom.engines.interface import ServeOptions
from fitroom.models.checkpoint import catalogued_checkpoints
from fitroom.models.hub import open_hub
from fitroom.models.stores import hugging_face_home
from fitroom.planning.devices import with_ids
from fitroom.planning.vllm import Version, plan_vllm
from fitroom.storage.workspace import Workspace
from fitroom.transfer.disk import free_bytes


@dataclass(frozen=True)
class VllmFacts:
    checkpoint: Checkpoint
    version: Version | None
    nodes: int = 1


class Vllm(Backend):
    name, title = "vllm", "vLLM"
    traits = Traits(fetches_models=True, checks_images=True)
    options = COMMON_OPTIONS | {"slots", "kv", "mtp", "raw_flags"}

    def claims(self, workspace: Workspace, engine: str) -> bool:
        return is_called(engine, self.name)

    def known_engines(self, workspace: Workspace, task: Task) -> tuple[KnownEngine, ...]:
        program = find_vllm()
        return (KnownEngine(self.name, self.name, str(program)),) if program else ()

    def model_names(self, workspace: Workspace, engine: str, task: Task) -> tuple[str, ...]:
        return tuple(catalogued_checkpoints())

    def read_flags(self, options: LaunchOptions) -> tuple[LaunchOptions, tuple[str, ...]]:
        options, notes = super().read_flags(options)
        return read_sizes(options)[0], notes

    def find_engine(self, snapshot: Snapshot, options: LaunchOptions, task: Task) -> Engine:
        program = given_program(options.engine) or find_vllm()
        return Engine(
            name=self.name,
            kind=self.name,
            traits=self.traits,
            server=(str(program or self.name),),
            capabilities=Capabilities(expert_cache=False, rpc=False),
            installed=program is not None,
        )

    def find_model(self, workspace: Workspace, ref: str, engine: Engine, task: Task) -> Model:
        checkpoint = find_checkpoint(workspace, ref, task)
        weights = ModelFile("*.safetensors", checkpoint.size_bytes)
        return Model(checkpoint.ref, Path(checkpoint.ref).name, checkpoint.quant, (weights,))

    def install(self, workspace: Workspace, context: PlanContext, task: Task) -> Engine:
        if not context.engine.installed:
            raise FitroomError("engine_missing", f"vLLM is not installed. {HOW_TO_INSTALL}")
        return context.engine

    def read_inputs(self, snapshot: Snapshot, context: PlanContext, task: Task) -> PlanContext:
        engine, ref = context.engine, context.model.ref

        def read() -> VllmFacts:
            checkpoint = find_checkpoint(snapshot.workspace, ref, task, just_read=True)
            program = Path(engine.server[0])
            return VllmFacts(
                checkpoint, vllm_version(program, task.cancel) if engine.installed else None
            )

        return replace(context, facts=snapshot.remember((engine, ref), read))

    @staticmethod
    def on_nodes(context: PlanContext, nodes: int) -> PlanContext:
        return replace(context, facts=replace(_facts(context), nodes=nodes))

    def plan(self, context: PlanContext) -> Plan:
        facts, parallel = _facts(context), read_sizes(context.options)[1]
        plan = plan_vllm(
            with_ids(context.machine),
            facts.checkpoint,
            context.options,
            facts.version,
            replace(parallel, nodes=facts.nodes),
        )
        if context.engine.installed:
            return plan
        warning = f"vLLM is not installed, so this is for a current one. {HOW_TO_INSTALL}"
        return replace(plan, warnings=(*plan.warnings, warning))

    def command(self, launch: Launch) -> tuple[str, ...]:
        facts = _facts(launch)
        return serve_command(launch.engine.server[0], facts.checkpoint, launch.plan, facts.version)

    def start(
        self, workspace: Workspace, launch: Launch, serving: ServeOptions, task: Task
    ) -> VllmServer:
        _confirm_download(launch.model, task)
        hub = open_hub(workspace)
        hub = replace(hub, token=hub.usable_token)
        # Left to itself, vLLM would send the hf program's login to a mirror from our settings.
        token = {"HF_TOKEN": hub.token} if hub.token else {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
        environment = {"HF_ENDPOINT": hub.endpoint, **token}
        return VllmServer(launch, self.command(launch), serving, environment)


def _facts(context: PlanContext) -> VllmFacts:
    assert isinstance(context.facts, VllmFacts)
    return context.facts


def _confirm_download(model: Model, task: Task) -> None:
    cache = Path(os.environ.get("HF_HUB_CACHE") or hugging_face_home() / "hub")
    if Path(model.ref).is_dir() or (cache / f"models--{model.ref.replace('/', '--')}").is_dir():
        return
    text = (
        f"vLLM will download {model.ref}, {units.file_size(model.size_bytes)}, to {cache}, "
        f"which has {units.file_size(free_bytes(cache))} free."
    )
    task.ask(Question("confirm_download", text, (Choice("download", "Download"),), "download"))
