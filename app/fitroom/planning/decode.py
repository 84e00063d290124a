"""How fast a layout writes: the bytes that a token reads on each device, and a cost a layer."""

from typing import NamedTuple

from fitroom.domain.machine import Gpu
from fitroom.domain.units import MIB
from fitroom.planning.caches import attends_in_ram
from fitroom.planning.devices import flops_per_byte, gpu_gbps, is_worker, ram_gbps
from fitroom.planning.inputs import BufferSettings, Layout, PlanInputs, gpu_shares, ram_share
from fitroom.planning.speed_constants import FITTED, Constants
from fitroom.planning.sums import CPU, Share, Sums

# The chance that a drafted token is right, given that those before it were. Published rates run
# from half of all drafts on prose to four fifths on code.
DRAFT_CHANCE = 0.8
DISK_BYTES_PER_S = 1e9  # page faults on an NVMe drive
_CORE_WEIGHTS_PER_S = {True: 16e9, False: 6e9}  # with and without vector kernels
_OVERLAP = 3
_FRESH_EXPERTS = 0.75  # neighbouring tokens choose some of the same ones
_CPU_LAYER_S = 50e-6
_WORKER_ROUND_TRIP_S = 4e-3
_CARDS_IN_STEP_S = 70e-6  # for each layer, when they share its matrices
_REUSE = 0.5  # popular experts stay in RAM, so the missing share is asked for less than its due


class Decode(NamedTuple):
    seconds: float  # for each token written
    processor_share: float


class _Device(NamedTuple):
    bytes_per_s: float
    layer_s: float
    weight_s: float  # to unpack a weight and multiply it with one token
    verify_share: float
    verify_rereads: bool = False  # a processor's kernels for a few tokens lose their streaming


def decode_time(
    inputs: PlanInputs,
    settings: BufferSettings,
    layout: Layout,
    missing_mib: int = 0,
    known: Constants = FITTED,
) -> Decode:
    sums, drafts = inputs.sums, settings.draft_tokens
    depth = min(inputs.options.depth, settings.context)
    cpu, gpus = _processor(inputs, known), [_gpu(inputs, gpu, known) for gpu in layout.gpus]

    def seconds(device: _Device, share: Share, tokens: int = 1 + drafts) -> float:
        return _pass_seconds(sums, known, device, share, tokens, depth)

    shares, in_ram = gpu_shares(sums, layout), ram_share(sums, layout)
    if inputs.options.kv_offload is False or attends_in_ram(inputs, settings, layout):
        whole = sums.running[-1]
        shares = [share._replace(full_values=0, window_values=0) for share in shares]
        in_ram = in_ram._replace(full_values=whole.full_values, window_values=whole.window_values)
    on_gpus = sum(map(seconds, gpus, shares))
    if len(gpus) > 1 and inputs.options.split_mode == "tensor":
        on_gpus = on_gpus / len(gpus) + sums.layers * _CARDS_IN_STEP_S
    on_gpus += _WORKER_ROUND_TRIP_S * sum(map(is_worker, layout.gpus))

    cached_bytes = (
        min((inputs.options.moe_cache_mib or 0) * MIB, in_ram.expert_bytes) if gpus else 0
    )
    if cached_bytes:
        on_gpus += seconds(gpus[0], Share(expert_bytes=cached_bytes))
        in_ram = in_ram._replace(expert_bytes=in_ram.expert_bytes - cached_bytes)
    on_cpu = seconds(cpu, in_ram) + _paging_seconds(sums, in_ram, 1 + drafts, missing_mib)
    if gpus and (layout.experts_in_ram or CPU in sums.overridden):
        moved_layers = sums.layers * layout.experts_in_ram / max(len(sums.expert_names), 1)
        moved_layers = min(moved_layers + sums.overridden_layers(CPU), sums.layers)
        on_cpu += max(moved_layers - layout.ram_layers, 0) * known.handover_us * 1e-6

    last = gpus[-1] if gpus else cpu
    tail = seconds(last, sums.output)
    if drafts:  # each runs the MTP block and the output matrix
        tail += drafts * (seconds(last, sums.draft, 1) + seconds(last, sums.output, 1))
    step = on_gpus + on_cpu + tail
    written = sum(DRAFT_CHANCE**position for position in range(drafts + 1))
    return Decode(max(step, 1e-4) / written, on_cpu / step if gpus and step else 1.0)


def _experts_touched(sums: Sums, tokens: int) -> float:
    return float(1 - (1 - sums.expert_share) ** (1 + (tokens - 1) * _FRESH_EXPERTS))


def _pass_seconds(
    sums: Sums, known: Constants, device: _Device, share: Share, tokens: int, depth: int
) -> float:
    passes = 1 + (tokens - 1) * device.verify_share
    read = share.dense_bytes * (passes if device.verify_rereads else 1)
    read += share.expert_bytes * _experts_touched(sums, tokens)
    read += share.state_bytes * (1 + tokens)  # read once, and written after each token
    experts = share.expert_bytes * sums.expert_weights_per_byte * sums.expert_share
    products = share.dense_weights * passes + experts * tokens
    # Reading and arithmetic overlap, so the slower one counts, and the other a little.
    times = read / device.bytes_per_s, products * device.weight_s
    weights_s: float = (times[0] ** _OVERLAP + times[1] ** _OVERLAP) ** (1 / _OVERLAP)
    # A quantised cache is smaller but must be unpacked, so it counts as f16.
    cache = 2 * (share.full_values * depth + share.window_values * min(depth, sums.window))
    # A mixture's many small kernels are fused for one token only.
    launches = share.layers * (known.expert_layer_factor * passes if sums.expert_names else 1)
    return weights_s + cache / known.kv_efficiency / device.bytes_per_s + launches * device.layer_s


def _paging_seconds(sums: Sums, in_ram: Share, tokens: int, missing_mib: int) -> float:
    if not missing_mib:
        return 0.0
    missing = missing_mib * MIB
    from_experts = min(missing, in_ram.expert_bytes)
    from_dense = min(missing - from_experts, in_ram.dense_bytes)
    return (from_experts * _experts_touched(sums, tokens) * _REUSE + from_dense) / DISK_BYTES_PER_S


def _processor(inputs: PlanInputs, known: Constants) -> _Device:
    cores = min(inputs.threads, max(inputs.machine.cpu.cores, 1))
    rate = ram_gbps(inputs.machine) * known.ram_efficiency * 1e9
    weight_s = 1 / (cores * _CORE_WEIGHTS_PER_S[inputs.capabilities.vectorised])
    return _Device(rate, _CPU_LAYER_S, weight_s, known.cpu_verify_share, verify_rereads=True)


def _gpu(inputs: PlanInputs, gpu: Gpu, known: Constants) -> _Device:
    rated = gpu_gbps(gpu, inputs.machine) * 1e9
    cuda, metal = gpu.backend == "cuda", gpu.backend == "metal"
    rate = rated * (known.cuda_efficiency if cuda else known.other_efficiency)
    layer_s = (known.metal_layer_us if metal else known.layer_us) * 1e-6
    layer_s *= 1 if inputs.capabilities.mtp else known.old_build_factor
    flops = known.cuda_weight_flops if cuda else known.other_weight_flops
    verify_share = known.metal_verify_share if metal else known.gpu_verify_share
    return _Device(rate, layer_s, flops / (rated * flops_per_byte(gpu.name)), verify_share)
