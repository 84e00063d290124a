"""Turns a plan into llama-server's flags, in the spellings that this build offers."""

import re
from collections.abc import Iterable, Iterator

from fitroom.domain.engine import Capabilities
from fitroom.domain.model import Model, ModelFile
from fitroom.domain.plan import Plan
from fitroom.domain.server import Launch

Flag = tuple[str, *tuple[object, ...]]

_LEAST_BATCH = 2048
_FULL_PRECISION = ("f16", "bf16", "f32")
_OLD_LOAD_FLAGS = {
    "none": ("--no-mmap",),
    "mlock": ("--no-mmap", "--mlock"),
    "mmap+mlock": ("--mlock",),
    "dio": ("--direct-io",),
}


def model_arguments(launch: Launch) -> list[str]:
    """The user's raw flags come last, so that they win."""
    model, plan, capabilities = launch.model, launch.plan, launch.engine.capabilities
    flags = [
        *_workers(launch),
        *_placement(plan),
        *_context(plan),
        *_host(plan, capabilities),
        *_projector(model, plan),
        *_mtp(model, plan),
        *_sampling(model),
    ]
    return ["--model", _where(model.files[0]), *_offered(flags, capabilities), *plan.raw_flags]


def accounting_arguments(launch: Launch) -> list[str]:
    """The part of the command that llama-fit-params understands."""
    flags = [*_placement(launch.plan), *_context(launch.plan)]
    offered = _offered(flags, launch.engine.capabilities)
    return ["--model", _where(launch.model.files[0]), *offered]


def _offered(flags: Iterable[Flag], capabilities: Capabilities) -> list[str]:
    return [str(word) for flag in flags if capabilities.offers(flag[0]) for word in flag]


def _where(file: ModelFile) -> str:
    return str(file.path or file.name)


def _workers(launch: Launch) -> Iterator[Flag]:
    if launch.options.rpc and launch.engine.capabilities.rpc:  # before any flag that names them
        yield "--rpc", ",".join(launch.options.rpc)


def _placement(plan: Plan) -> Iterator[Flag]:
    devices = ",".join(device.id for device in plan.devices)
    if plan.engine_fits:  # it gives up if any placement flag is set
        yield "--fit", "on"
        yield "--fit-target", plan.reserve_mib
        return
    yield "--fit", "off"
    yield "--device", devices or "none"
    yield "--n-gpu-layers", plan.gpu_layers
    if plan.n_cpu_moe:
        yield "--n-cpu-moe", plan.n_cpu_moe
    if plan.ram_tensors:
        yield "--override-tensor", ",".join(f"{re.escape(name)}=CPU" for name in plan.ram_tensors)
    if plan.tensor_split:
        yield "--split-mode", plan.split_mode
        yield "--tensor-split", ",".join(f"{share:g}" for share in plan.tensor_split)
    if plan.moe_cache_mib:
        yield "--moe-cache-mib", plan.moe_cache_mib


def _context(plan: Plan) -> Iterator[Flag]:
    yield "--ctx-size", plan.context * plan.slots
    yield "--parallel", plan.slots
    yield "--cache-type-k", plan.kv
    yield "--cache-type-v", plan.kv
    # A quantised cache needs it. Otherwise the engine knows best whether the GPU has the kernels.
    yield "--flash-attn", "auto" if plan.kv in _FULL_PRECISION else "on"
    yield "--batch-size", max(plan.ubatch, _LEAST_BATCH)
    yield "--ubatch-size", plan.ubatch


def _host(plan: Plan, capabilities: Capabilities) -> Iterator[Flag]:
    yield "--threads", plan.threads
    if capabilities.offers("--load-mode"):
        yield "--load-mode", plan.load_mode
    else:
        yield from ((flag,) for flag in _OLD_LOAD_FLAGS.get(plan.load_mode, ()))
    if not plan.repack:
        yield ("--no-repack",)
    yield "--cache-ram", plan.cache_ram_mib
    yield "--ctx-checkpoints", plan.checkpoints


def _projector(model: Model, plan: Plan) -> Iterator[Flag]:
    if plan.vision and model.projector:
        yield "--mmproj", _where(model.projector)
        if all(device.id.startswith("RPC") for device in plan.devices):
            yield ("--no-mmproj-offload",)


def _mtp(model: Model, plan: Plan) -> Iterator[Flag]:
    if plan.mtp_draft:
        yield "--spec-type", "draft-mtp"
        yield "--spec-draft-n-max", plan.mtp_draft  # builds differ in both defaults
        yield "--spec-draft-p-min", f"{plan.mtp_p_min:g}"
        if model.mtp_head:
            yield "--spec-draft-model", _where(model.mtp_head)


def _sampling(model: Model) -> Iterator[Flag]:
    for _, advice in model.sampling[:1]:
        yield "--temp", f"{advice.temperature:g}"
        yield "--top-p", f"{advice.top_p:g}"
        yield "--top-k", advice.top_k
        yield "--min-p", f"{advice.min_p:g}"
        yield "--presence-penalty", f"{advice.presence_penalty:g}"
