"""vLLM: planned from a checkpoint's config, with or without vLLM installed."""

import hashlib
import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from fitroom.backends.llama_cpp.server_command import without_our_flags
from fitroom.backends.names import given_program
from fitroom.backends.registry import Fetch
from fitroom.backends.vllm.command import absorb_sizes, node_commands, serve_command
from fitroom.backends.vllm.program import HOW_TO_INSTALL, find_vllm, vllm_version
from fitroom.backends.vllm.server import VllmServer
from fitroom.domain import units
from fitroom.domain.checkpoint import Checkpoint
from fitroom.domain.engine import Capabilities, Engine, Kind
from fitroom.domain.errors import Cancelled, FitroomError
from fitroom.domain.machine import Machine
from fitroom.domain.model import Model, ModelFile
from fitroom.domain.options import LaunchOptions
from fitroom.domain.plan import Plan
from fitroom.domain.server import Launch
from fitroom.domain.task import Choice, Progress, Question, Task
from fitroom.engines.interface import ServeOptions
from fitroom.hardware.machine import scan
from fitroom.models.address import parse_address
from fitroom.models.checkpoint import catalogued_checkpoints
from fitroom.models.hub import hub_endpoint, open_hub
from fitroom.models.stores import hugging_face_home
from fitroom.planning.devices import with_ids
from fitroom.planning.vllm import plan_vllm
from fitroom.storage.files import write_atomically
from fitroom.storage.workspace import Workspace
from fitroom.transfer.disk import free_bytes
from fitroom.transfer.retry import RetryPolicy

MAX_NODES = 64
_BRISK = RetryPolicy(waits_s=(), longest_wait_s=0, connect_s=4, stall_s=8)


@dataclass(frozen=True)
class Cluster:
    plan: Plan  # of one node
    commands: tuple[tuple[str, ...], ...]

    @property
    def script(self) -> str:
        remarks = (" ".join(remark.split()) for remark in (*self.plan.reasons, *self.plan.warnings))
        steps = (
            f"\n# On computer {number}:\n{shlex.join(argv)}"
            for number, argv in enumerate(self.commands, 1)
        )
        return "\n".join((*(f"# {remark}" for remark in remarks), *steps))


def installed(engine: str | None = None) -> Path | None:
    return given_program(engine) or find_vllm()


def model_names(workspace: Workspace, engine: str, task: Task) -> tuple[str, ...]:
    return tuple(catalogued_checkpoints())


def find(workspace: Workspace, ref: str, engine: str, task: Task) -> Model:
    checkpoint = _read(workspace, ref, task)
    weights = ModelFile("*.safetensors", checkpoint.size_bytes)
    return Model(checkpoint.ref, Path(checkpoint.ref).name, checkpoint.quant, (weights,))


def fetch(workspace: Workspace, model: Model, engine: str, task: Task, pull: Fetch) -> Model:
    """vLLM downloads for itself as it starts."""
    if installed(engine) is None:
        raise FitroomError("engine_missing", f"vLLM is not installed. {HOW_TO_INSTALL}")
    return model


def plan(
    workspace: Workspace,
    model: Model,
    options: LaunchOptions,
    machine: Machine,
    task: Task,
    nodes: int = 1,
) -> Launch:
    checkpoint = _read(workspace, model.ref, task, just_read=True)
    program = installed(options.engine)
    version = vllm_version(program, task.cancel) if program else None
    raw_flags, warnings = without_our_flags(options.raw_flags)
    options, parallel = absorb_sizes(replace(options, raw_flags=raw_flags))
    planned = plan_vllm(
        with_ids(machine), checkpoint, options, version, replace(parallel, nodes=nodes)
    )
    if program is None:
        warnings += (f"vLLM is not installed, so this is for a current one. {HOW_TO_INSTALL}",)
    command = serve_command(str(program or "vllm"), checkpoint, planned, version)
    capabilities = Capabilities(expert_cache=False, rpc=False)
    engine = Engine(Kind.VLLM.value, command, capabilities, kind=Kind.VLLM)
    return Launch(
        model, options, engine, replace(planned.plan, warnings=planned.plan.warnings + warnings)
    )


def start(workspace: Workspace, launch: Launch, serving: ServeOptions, task: Task) -> VllmServer:
    _confirm_download(launch.model, task)
    hub = open_hub(workspace)
    # Left to itself, vLLM would send the login of the hf program to a mirror from our settings.
    token = {"HF_TOKEN": hub.token} if hub.token else {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    return VllmServer(launch, serving, {"HF_ENDPOINT": hub.endpoint, **token})


def plan_cluster(
    workspace: Workspace,
    ref: str,
    options: LaunchOptions,
    nodes: int,
    head: str,
    task: Task,
    machine: Machine | None = None,
) -> Cluster:
    """The commands for `nodes` computers, each like `machine`. `head` is the first's address."""
    if not 2 <= nodes <= MAX_NODES or not re.fullmatch(r"[0-9A-Za-z:][\w.:-]{0,252}", head):
        message = f"Give 2 to {MAX_NODES} nodes, and the first one's address, such as 192.168.1.10."
        raise FitroomError("bad_address", message)
    model = find(workspace, ref, Kind.VLLM, task)
    launch = plan(workspace, model, options, machine or scan(workspace, task), task, nodes)
    if not launch.plan.devices:
        raise FitroomError("does_not_fit", launch.plan.warnings[0])
    warning = "The nodes talk without authentication or encryption. Use a network that you trust."
    planned = replace(launch.plan, warnings=(*launch.plan.warnings, warning))
    return Cluster(planned, node_commands(("vllm", *launch.engine.server[1:]), nodes, head))


def _confirm_download(model: Model, task: Task) -> None:
    cache = Path(os.environ.get("HF_HUB_CACHE") or hugging_face_home() / "hub")
    if Path(model.ref).is_dir() or (cache / f"models--{model.ref.replace('/', '--')}").is_dir():
        return
    text = (
        f"vLLM will download {model.ref}, {units.file_size(model.size_bytes)}, to {cache}, "
        f"which has {units.file_size(free_bytes(cache))} free."
    )
    task.ask(Question("confirm_download", text, (Choice("download", "Download"),), "download"))


def _read(workspace: Workspace, ref: str, task: Task, just_read: bool = False) -> Checkpoint:
    """A folder's, or the hub's, or else what we remember of the hub's."""
    from fitroom.models.checkpoint_files import CheckpointClient, local_checkpoint

    if os.path.isdir(folder := os.path.expanduser(ref)):  # noqa: PTH111, PTH112 (these never raise)
        return local_checkpoint(Path(folder).absolute())
    address = parse_address(ref.strip(), hub_endpoint(workspace))
    if address is None or address.pick or address.branch:
        message = (
            "vLLM takes a folder or a repository of safetensors files, such as "
            f"Qwen/Qwen3.6-35B-A3B-FP8, and “{ref[:200]}” is neither."
        )
        raise FitroomError("unknown_model", message)
    repo = address.repo.casefold()
    path = (
        workspace.cache / "checkpoints" / f"{hashlib.sha256(repo.encode()).hexdigest()[:32]}.json"
    )
    known = next(
        (c for name, c in catalogued_checkpoints().items() if name.casefold() == repo), None
    )
    with suppress(OSError, msgspec.DecodeError):
        known = msgspec.json.decode(path.read_bytes(), type=Checkpoint)
    if known and just_read:
        return known
    task.report(Progress(f"Reading the config of {address.repo}"))
    client = CheckpointClient(
        open_hub(workspace), task, _BRISK if known else RetryPolicy((0.5, 1, 2))
    )
    try:
        checkpoint = client.checkpoint(known.ref if known else address.repo)
    except FitroomError as error:
        if known is None or isinstance(error, Cancelled):
            raise
        return known
    with suppress(OSError):
        write_atomically(path, msgspec.json.encode(checkpoint))
    return checkpoint
