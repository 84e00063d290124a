"""How fast a layout reads a prompt. This is bound by arithmetic, and by the link to the card."""

from fitroom.core.machine import Gpu
from fitroom.core.units import MIB
from fitroom.planning.caches import attends_in_ram
from fitroom.planning.decode import DISK_BYTES_PER_S
from fitroom.planning.devices import flops_per_byte, gpu_gbps, has_matrix_units, is_worker
from fitroom.planning.inputs import (
    BufferSettings,
    Layout,
    PlanInputs,
    gpu_shares,
    mtp_ubatch,
    ram_share,
)
from fitroom.planning.link import upload_bytes_per_s
from fitroom.planning.loading import Residence
from fitroom.planning.speed_constants import FITTED, Constants
from fitroom.planning.sums import Share, Sums

# Useful operations for each rated FP32 one. CUDA's matrix units do better than their rating.
_YIELD = {"cuda": 2.0, "metal": 0.7, "rpc": 0.15}
_OTHER_YIELD = 1.1
_CORE_FLOPS = {True: 45e9, False: 12e9}  # with and without vector kernels
_FLOAT_BYTES = 4
_MTP_FACTOR = 1.05  # its block reads the prompt as well
_ALIKE_TOKENS = 4  # so many tokens of one text choose about as many new experts as one at random


def prefill_seconds(
    inputs: PlanInputs,
    settings: BufferSettings,
    layout: Layout,
    residence: Residence,
    depth: int,
    known: Constants = FITTED,
) -> float:
    """Estimate the time for each token of a prompt, `depth` tokens into the context."""
    sums = inputs.sums
    in_ram = ram_share(sums, layout)
    ubatch = settings.ubatch
    seconds = 0.0
    for gpu, share in zip(layout.gpus, gpu_shares(sums, layout), strict=True):
        seconds += _on_gpu(inputs, known, gpu, share, ubatch, depth)
    cores = min(inputs.threads, max(inputs.machine.cpu.cores, 1))
    cpu_flops = cores * _CORE_FLOPS[inputs.capabilities.vectorised]
    if attends_in_ram(inputs, settings, layout):
        attention = Share(attention_layers=sums.running[-1].attention_layers)
        seconds += _operations(inputs, attention, depth) / cpu_flops
    needed_bytes = in_ram.dense_bytes + in_ram.expert_bytes * _experts_needed(sums, ubatch, known)
    helper = next((gpu for gpu in layout.gpus if not is_worker(gpu)), None)
    if helper and inputs.options.op_offload is not False:  # It fetches them for each micro-batch.
        seconds += _on_gpu(inputs, known, helper, in_ram, ubatch, depth)
        upload = upload_bytes_per_s(inputs, helper, residence.page_locked, known)
        seconds += needed_bytes / upload / ubatch
        if settings.draft_tokens and layout.draft_experts_in_ram:
            own_ubatch = mtp_ubatch(inputs.options, settings)
            head_bytes = sums.draft.expert_bytes * _experts_needed(sums, own_ubatch, known)
            seconds += head_bytes / upload / own_ubatch
    else:
        seconds += _operations(inputs, in_ram, depth) / cpu_flops
    seconds += min(residence.paged_mib * MIB, needed_bytes) / DISK_BYTES_PER_S / ubatch
    return max(seconds, 1e-6) * (_MTP_FACTOR if settings.draft_tokens else 1)


def expert_upload_seconds(inputs: PlanInputs, gpu: Gpu, ubatch: int, page_locked: bool) -> float:
    """Return what each byte of experts in RAM adds to each token of a prompt."""
    needed = _experts_needed(inputs.sums, ubatch, FITTED)
    return needed / upload_bytes_per_s(inputs, gpu, page_locked, FITTED) / ubatch


def _experts_needed(sums: Sums, ubatch: int, known: Constants) -> float:
    """Return the share of the experts that one micro-batch uses."""
    touched = 1 - (1 - sums.expert_share) ** (ubatch / _ALIKE_TOKENS)
    return float(touched * known.experts_in_use)


def processor_prefill_tps(weights: float, cores: int) -> float:
    """Return a rough speed for a dense model of which only the number of weights is known."""
    return cores * _CORE_FLOPS[True] / (2 * weights)


def _on_gpu(
    inputs: PlanInputs, known: Constants, gpu: Gpu, share: Share, ubatch: int, depth: int
) -> float:
    sums = inputs.sums
    rated = gpu_gbps(gpu, inputs.machine) * 1e9
    flops = rated * flops_per_byte(gpu.name) * _YIELD.get(gpu.backend, _OTHER_YIELD)
    flops *= 1 if has_matrix_units(gpu.name) else known.without_matrix_units
    seconds = _operations(inputs, share, depth) / flops
    if sums.is_mixture:
        # Each expert sees only a few tokens of a micro-batch, and is worked on in whole tiles.
        idle_tokens = min(known.tile_tokens / ubatch, known.tile_tokens * sums.expert_share)
        seconds += 2 * share.expert_bytes * sums.expert_weights_per_byte * idle_tokens / flops
        # Sorting tokens among the experts, and adding up their answers, is bound by memory.
        moved = share.layers * sums.activations.widest * _FLOAT_BYTES * known.activation_passes
        seconds += moved / rated
    return seconds


def _operations(inputs: PlanInputs, share: Share, depth: int) -> float:
    sums = inputs.sums
    shape = inputs.shape
    experts = share.expert_bytes * sums.expert_weights_per_byte * sums.expert_share
    attention = 2 * share.attention_layers * shape.head_count * shape.head_length * depth
    return 2 * (share.dense_weights + experts + attention)
