"""How fast a layout reads a prompt. This is bound by arithmetic, and by the link to the card.

It is rougher than the decode model: no table of measurements stands behind these figures.
"""

from fitroom.domain.machine import Gpu
from fitroom.domain.units import MIB
from fitroom.planning.caches import attends_in_ram
from fitroom.planning.decode import DISK_BYTES_PER_S
from fitroom.planning.devices import flops_per_byte, gpu_gbps, is_worker
from fitroom.planning.inputs import BufferSettings, Layout, PlanInputs, gpu_shares, ram_share
from fitroom.planning.sums import Share

# Useful operations for each rated FP32 one. CUDA's matrix units do better than their rating.
_YIELD = {"cuda": 2.0, "metal": 0.7, "rpc": 0.15}
_OTHER_YIELD = 1.1
_CORE_FLOPS = {True: 45e9, False: 12e9}  # with and without vector kernels
_MIXTURE_EFFICIENCY = 0.4  # on a GPU: each expert sees only a few tokens of a micro-batch
_LANE_BYTES_PER_S = {1: 0.2e9, 2: 0.4e9, 3: 0.75e9}
_FAST_LANE_BYTES_PER_S = 1.0e9  # from PCIe 4 on, RAM and the driver are the limit
_MTP_FACTOR = 1.05  # its block reads the prompt as well


def prefill_seconds(
    inputs: PlanInputs, settings: BufferSettings, layout: Layout, depth: int, missing_mib: int = 0
) -> float:
    """For each token of a prompt, `depth` tokens into the context."""
    sums, in_ram = inputs.sums, ram_share(inputs.sums, layout)
    seconds = sum(
        _operations(inputs, share, depth) / _flops(inputs, gpu)
        for gpu, share in zip(layout.gpus, gpu_shares(sums, layout), strict=True)
    )
    cores = min(inputs.threads, max(inputs.machine.cpu.cores, 1))
    cpu_flops = cores * _CORE_FLOPS[inputs.capabilities.vectorised]
    if attends_in_ram(inputs, settings, layout):
        attention = Share(attention_layers=sums.running[-1].attention_layers)
        seconds += _operations(inputs, attention, depth) / cpu_flops
    # Some experts are so unpopular that a whole micro-batch passes them by.
    touched = 0.85 * (1 - (1 - sums.expert_share) ** (settings.ubatch / 4))
    needed_bytes = in_ram.dense_bytes + in_ram.expert_bytes * touched
    helper = next((gpu for gpu in layout.gpus if not is_worker(gpu)), None)
    if helper:  # it fetches the weights in RAM once for each micro-batch
        seconds += _operations(inputs, in_ram, depth) / _flops(inputs, helper)
        seconds += needed_bytes / _link_bytes_per_s(helper) / settings.ubatch
    else:
        seconds += _operations(inputs, in_ram, depth) / cpu_flops
    seconds += min(missing_mib * MIB, needed_bytes) / DISK_BYTES_PER_S / settings.ubatch
    return max(seconds, 1e-6) * (_MTP_FACTOR if settings.draft_tokens else 1)


def _operations(inputs: PlanInputs, share: Share, depth: int) -> float:
    sums, shape = inputs.sums, inputs.shape
    experts = share.expert_bytes * sums.expert_weights_per_byte * sums.expert_share
    attention = 2 * share.attention_layers * shape.head_count * shape.head_length * depth
    return 2 * (share.dense_weights + experts + attention)


def _flops(inputs: PlanInputs, gpu: Gpu) -> float:
    ratio = flops_per_byte(gpu.name) * _YIELD.get(gpu.backend, _OTHER_YIELD)
    efficiency = _MIXTURE_EFFICIENCY if inputs.sums.expert_names else 1
    return gpu_gbps(gpu, inputs.machine) * 1e9 * ratio * efficiency


def _link_bytes_per_s(gpu: Gpu) -> float:
    lane = _LANE_BYTES_PER_S.get(gpu.pcie_generation or 3, _FAST_LANE_BYTES_PER_S)
    return lane * (gpu.pcie_width or gpu.pcie_max_width or 16)
