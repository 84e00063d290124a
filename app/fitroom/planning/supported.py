"""Drops the options that the engine, the file or the machine cannot meet, and says why."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fitroom.domain import units
from fitroom.domain.options import WHOLE_CONTEXT, LaunchOptions
from fitroom.planning import caches
from fitroom.planning.devices import usable_gpus
from fitroom.planning.inputs import PlanInputs, is_recent

LOAD_MODES = ("auto", "none", "mmap", "mlock", "mmap+mlock", "dio")
_SPLITS_ROWS = ("cuda", "rocm")  # any other back end refuses to load
_STRETCHES_CONTEXT = ("--rope-scaling", "--rope-scale", "--override-kv")

Drop = tuple[str, Any, str]  # an option, what it becomes, and the warning


def supported_options(inputs: PlanInputs) -> tuple[LaunchOptions, tuple[str, ...]]:
    drops = [*_of_the_file(inputs), *_of_the_engine(inputs), *_of_the_machine(inputs)]
    changes = {name: value for name, value, _ in drops}
    if inputs.options.mtp and (obstacle := mtp_obstacle(inputs)):
        changes["mtp"] = 0
        drops.append(("mtp", 0, f"MTP is off, though it was asked for: {obstacle}."))
    options = replace(inputs.options, **changes) if changes else inputs.options
    return options, tuple(warning for _, _, warning in drops if warning)


def mtp_obstacle(inputs: PlanInputs) -> str | None:
    if not inputs.shape.mtp_layers:
        return "this file has no MTP head"
    build = inputs.capabilities.build
    if not inputs.capabilities.mtp or (build is not None and build < inputs.shape.mtp_build):
        return "this engine is too old for it, and a newer build would add it"
    if (
        inputs.options.vision
        and inputs.shape.projector_bytes
        and not is_recent(inputs.capabilities)
    ):
        return "this engine crashes on an image while MTP is on, and a newer build does not"
    return None


def can_quantise_kv(inputs: PlanInputs) -> bool:
    length = inputs.shape.head_length
    return length > 0 and length % caches.QUANT_BLOCK == 0


def _of_the_file(inputs: PlanInputs) -> Iterator[Drop]:
    options, shape = inputs.options, inputs.shape
    stretched = any(flag in options.raw_flags for flag in _STRETCHES_CONTEXT)
    if options.context == WHOLE_CONTEXT:
        sharing = 1 if options.kv_unified else options.slots or 1
        yield "context", shape.context_length // sharing or None, ""
    elif 0 < shape.context_length < (options.context or 0) and not stretched:
        longest = units.tokens(shape.context_length)
        warning = f"The context is cut to {longest} tokens, the most that this model supports."
        yield "context", shape.context_length, warning
    if options.vision and not shape.projector_bytes:
        yield "vision", False, "Images are off: no vision projector was found for this model."
    if options.kv and options.kv not in caches.BYTES_PER_VALUE:
        yield "kv", None, f"The KV cache type {options.kv} is dropped: the engine has no such type."
    elif options.kv and caches.is_quantised(options.kv) and not can_quantise_kv(inputs):
        cause = f"this model's attention heads are not a multiple of {caches.QUANT_BLOCK} wide"
        yield "kv", None, f"The KV cache type {options.kv} is dropped: {cause}."
    if not inputs.sums.expert_names:
        for name, label in (("n_cpu_moe", "--n-cpu-moe"), ("moe_cache_mib", "The expert cache")):
            if (value := getattr(options, name)) is not None:
                yield name, None, f"{label} is dropped: this model has no experts." if value else ""


def _of_the_engine(inputs: PlanInputs) -> Iterator[Drop]:
    options, capabilities = inputs.options, inputs.capabilities
    if options.moe_cache_mib and not capabilities.expert_cache:
        yield "moe_cache_mib", None, "The expert cache is dropped: this engine has none."
    if options.n_cpu_moe is not None and not capabilities.offers("--n-cpu-moe"):
        warning = "--n-cpu-moe is dropped: this engine can only move whole layers."
        yield "n_cpu_moe", None, warning if options.n_cpu_moe else ""
    if options.rpc and not capabilities.rpc:
        yield "rpc", (), "The RPC workers are left out: this engine was built without RPC."
    if options.load_mode and options.load_mode not in LOAD_MODES:
        yield "load_mode", None, f"The load mode {options.load_mode} is dropped: no engine has it."


def _of_the_machine(inputs: PlanInputs) -> Iterator[Drop]:
    options = inputs.options
    gpus = usable_gpus(inputs.machine, options)
    if not gpus:
        if options.gpu_layers:
            yield "gpu_layers", None, "No layers go to a GPU: the engine has none to use."
        if options.moe_cache_mib:
            yield "moe_cache_mib", None, "The expert cache is dropped: it needs a GPU."
    if options.split_mode == "row" and any(gpu.backend not in _SPLITS_ROWS for gpu in gpus):
        yield "split_mode", None, "The row split is dropped: only CUDA and ROCm can do it."
    if options.tensor_split is not None:
        shares = options.tensor_split[: len(gpus)]
        if not any(shares) or not all(math.isfinite(share) and share >= 0 for share in shares):
            yield "tensor_split", None, "The tensor split is dropped: it gives no GPU a share."
        elif any(options.tensor_split[len(gpus) :]):
            warning = f"The tensor split is cut to the {units.count(len(gpus), 'usable GPU')}."
            yield "tensor_split", shares, warning
