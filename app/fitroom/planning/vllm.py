"""Plans a launch of vLLM: the cards, the parallel sizes, the context and MTP."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fitroom.core import units
from fitroom.core.checkpoint import Checkpoint
from fitroom.core.errors import FitroomError
from fitroom.core.machine import Gpu, Machine
from fitroom.core.options import WHOLE_CONTEXT, LaunchOptions
from fitroom.core.plan import DeviceUse, Plan, Verdict
from fitroom.core.speculation import METHODS, MTP, Speculation
from fitroom.planning.vllm_layout import WORKING_MIB, Needs, VllmLayout, divides, layouts

Version = tuple[int, ...]
MTP_WITH_PIPELINE: Version = (0, 30)
_KV_TYPES = {None: "auto", "f16": "auto", "bf16": "auto", "q8_0": "fp8"}
_DRAFT_TOKENS = 2
_SHORTEST_USEFUL = 8192
_CONTEXT_WITH_OFFLOAD = 32_768
_WORKER_RAM_MIB = 3072
_SPREAD = 0.35  # of the speed estimate, which rests on two published results


@dataclass(frozen=True)
class Parallel:
    """Sizes that the user has set. None leaves one to the plan."""

    tensor: int | None = None
    pipeline: int | None = None
    nodes: int = 1


@dataclass(frozen=True)
class VllmDetail:
    tensor: int = 1
    pipeline: int = 1
    share: float | None = None
    offload_gib: int = 0


def plan_vllm(
    machine: Machine,
    model: Checkpoint,
    options: LaunchOptions,
    version: Version | None = None,
    parallel: Parallel = Parallel(),
) -> Plan:
    """`version` is the installed vLLM's. Without one, plan for a current release."""
    kv = _KV_TYPES.get(options.kv, "auto")
    draft = (_DRAFT_TOKENS if options.mtp is None else options.mtp) if model.mtp_layers else 0
    vision = options.vision and model.vision_bytes > 0
    kv_value_bytes = 1 if kv == "fp8" else 2
    needs = Needs(
        model, options.slots or 1, draft, kv_value_bytes, vision, options.reserve_mib or 0
    )
    asked = min(options.context, model.context_length) if options.context else None
    context = asked or min(_CONTEXT_WITH_OFFLOAD, model.context_length)
    decided = replace(options, context=context, slots=needs.slots, kv=kv, mtp=draft, vision=vision)
    plan = Plan(
        verdict=Verdict.NO, options=decided, approximate=model.approximate, detail=VllmDetail()
    )
    warnings = list(_dropped(machine, model, options))
    gpus = [gpu for gpu in machine.gpus if _usable(gpu)]
    if not gpus:
        why = "vLLM needs an NVIDIA or AMD card, and this computer has none. llama.cpp needs none."
        return replace(plan, warnings=(why, *warnings))
    choices = [_for_version(o, version) for o in _allowed(needs, gpus, parallel)]
    layout = max(choices, key=lambda option: _merit(option, asked))
    if layout.longest_context >= (asked or min(_SHORTEST_USEFUL, context)):
        context = asked or layout.longest_context
    else:
        roomiest = max(choices, key=lambda option: (option.cache_mib, option.tensor))
        short_mib = roomiest.request_mib(context) * needs.slots - roomiest.cache_mib
        layout = replace(roomiest, offload_gib=max(math.ceil(short_mib / 1024), 0))
    if draft and not layout.needs.draft_tokens:
        warnings.append("MTP is off: with pipeline parallelism it needs vLLM 0.30 or later.")
    plan = _placed(
        replace(plan, options=replace(decided, context=context)), layout, machine, warnings
    )
    detail = VllmDetail(layout.tensor, layout.pipeline, layout.share, layout.offload_gib)
    return replace(plan, reasons=tuple(_reasons(plan, layout, len(gpus))), detail=detail)


def _usable(gpu: Gpu) -> bool:
    made_by = re.search("NVIDIA|GeForce|RTX|AMD|Radeon", gpu.name) and not gpu.unified
    return gpu.vram_mib > 0 and (gpu.backend in ("cuda", "rocm") or bool(made_by))


def _allowed(needs: Needs, gpus: list[Gpu], parallel: Parallel) -> list[VllmLayout]:
    choices = [
        layout
        for layout in layouts(needs, gpus, parallel.nodes)
        if parallel.pipeline in (None, layout.pipeline)
        and parallel.tensor in (None, layout.tensor)
        and divides(needs.checkpoint, layout.tensor)
    ]
    if not choices:
        sizes = [str(n) for n in range(1, len(gpus) + 1) if divides(needs.checkpoint, n)]
        nodes = f" on each of {parallel.nodes} nodes" if parallel.nodes > 1 else ""
        message = (
            f"Those parallel sizes cannot be used with {units.count(len(gpus), 'card')}{nodes}. "
            f"The tensor size can be {' or '.join(sizes)}. Multiplied by the pipeline size, it "
            "must not exceed the number of cards, and each stage needs a layer."
        )
        raise FitroomError("bad_parallel_size", message)
    return choices


def _for_version(layout: VllmLayout, version: Version | None) -> VllmLayout:
    if layout.pipeline > 1 and version and version < MTP_WITH_PIPELINE:
        return replace(layout, needs=replace(layout.needs, draft_tokens=0))
    return layout


def _merit(layout: VllmLayout, asked: int | None) -> tuple[float, ...]:
    """Context first, then speed, then room for more requests."""
    context = min(layout.longest_context, asked or math.inf)
    return (context, layout.tensor, layout.needs.draft_tokens, layout.pipeline)


def _placed(plan: Plan, layout: VllmLayout, machine: Machine, warnings: list[str]) -> Plan:
    cards = len(layout.gpus)
    offload_mib = layout.offload_gib * 1024
    ram_parts = (("Weights", cards * offload_mib), ("vLLM itself", (cards + 1) * _WORKER_RAM_MIB))
    ram_mib = sum(mib for _, mib in ram_parts)
    # Embeddings and the output matrix cannot leave the card.
    overflow_mib = (offload_mib - round(0.9 * layout.weights_mib)) * cards
    missing_mib = max(ram_mib - machine.ram_free_mib, overflow_mib, 0) if offload_mib else 0
    verdict = Verdict.NO if missing_mib else Verdict.SPLIT if offload_mib else Verdict.GPU
    if missing_mib:
        warnings.insert(0, f"It needs {units.memory(missing_mib)} more memory under vLLM.")
    if offload_mib:
        warnings.append(
            "Weights in RAM cross the PCIe bus for every token, which is slow. llama.cpp with a "
            "GGUF quant, which computes on them where they lie, suits this computer better."
        )
    weights_mib = max(layout.weights_mib - offload_mib, 0)
    devices = []
    for gpu in layout.gpus:
        cache_mib = max(layout.budget_mib(gpu) - weights_mib - WORKING_MIB, 0)
        parts = (("Weights", weights_mib), ("KV cache", cache_mib), ("Working space", WORKING_MIB))
        devices.append(DeviceUse(gpu.id, gpu.name, weights_mib, sum(m for _, m in parts), parts))
    drafts = layout.needs.draft_tokens
    speed = None if missing_mib else layout.decode_tps
    return replace(
        plan,
        verdict=verdict,
        options=replace(plan.options, mtp=drafts, gpu_layers=layout.needs.checkpoint.layers),
        speculation=(Speculation(METHODS[MTP], drafts),) if drafts else (),
        devices=tuple(devices),
        ram_used_mib=ram_mib,
        ram_parts_mib=tuple(part for part in ram_parts if part[1]),
        missing_mib=missing_mib,
        decode_tps=speed and round(speed, 1),
        decode_tps_range=(round(speed * (1 - _SPREAD), 1), round(speed * (1 + _SPREAD), 1))
        if speed
        else None,
        warnings=tuple(warnings),
    )


def _reasons(plan: Plan, layout: VllmLayout, card_count: int) -> Iterator[str]:
    model = layout.needs.checkpoint
    cards = layout.tensor * layout.pipeline
    if cards > 1:
        yield (
            f"Tensor size {layout.tensor} and pipeline size {layout.pipeline}: {cards} cards "
            f"hold {units.memory(layout.weights_mib)} of weights each."
        )
    if len(layout.gpus) > layout.tensor and not divides(model, len(layout.gpus)):
        yield f"The model's heads and matrices cannot be cut into {len(layout.gpus)} equal parts."
    if len(layout.gpus) < card_count:
        idle = units.count(card_count - len(layout.gpus), "card")
        yield f"This leaves {idle} free, which would add no context."
    if layout.offload_gib:
        yield f"As a last resort, {layout.offload_gib} GiB of weights move from each card to RAM."
    elif plan.context == model.context_length:
        yield f"The model's whole context of {plan.context:,} tokens fits."
    else:
        yield f"The longest context that fits is {layout.longest_context:,} tokens."
    if cards > 2:
        requests = int(layout.cache_mib // max(layout.request_mib(plan.context), 1))
        room = f" There is room for {requests} full requests (--slots)." if requests > 1 else ""
        yield f"More cards buy context and concurrency rather than speed.{room}"
    if plan.mtp_draft:
        yield f"MTP drafts {plan.mtp_draft} tokens ahead."
    if model.approximate:
        yield "The hub could not be asked, so this is planned from the catalogue's copy."


def _dropped(machine: Machine, model: Checkpoint, options: LaunchOptions) -> Iterator[str]:
    if machine.system != "linux":
        yield "vLLM runs on Linux. On Windows, start it in WSL and add it as a remote server."
    if options.kv not in _KV_TYPES:
        yield f"vLLM has no {options.kv} KV cache, so 16 bits are used. q8_0 stands for its fp8."
    if options.mtp and not model.mtp_layers:
        yield "MTP is off: this model has no MTP head."
    if options.vision and not model.vision_bytes:
        yield "This model cannot see images."
    if model.context_length < (options.context or 0) < WHOLE_CONTEXT:
        yield f"The context was cut to the model's own {model.context_length:,} tokens."
