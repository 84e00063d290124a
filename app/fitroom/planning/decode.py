"""How fast a layout writes: the bytes that a token reads on each device, and a cost a layer."""

from itertools import pairwise
from typing import NamedTuple

from fitroom.domain.machine import Gpu
from fitroom.domain.units import MIB
from fitroom.planning.devices import gpu_gbps, is_worker, ram_gbps
from fitroom.planning.job import Job, Layout, Settings
from fitroom.planning.ledger import ram_share
from fitroom.planning.speed_constants import FITTED, Constants
from fitroom.planning.sums import Share, Sums

# The chance that a drafted token is right, given that those before it were. Published rates run
# from half of all drafts on prose to four fifths on code.
DRAFT_CHANCE = 0.8
DISK_BYTES_PER_S = 1e9  # page faults on an NVMe drive
_CORE_GBPS = {True: 12.0, False: 4.8}  # what one core can unpack, with and without vector kernels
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
    unpack_bytes: float
    verify_bytes: float


def decode_time(
    job: Job, settings: Settings, layout: Layout, missing_mib: int = 0, known: Constants = FITTED
) -> Decode:
    sums, drafts = job.sums, settings.draft_tokens
    depth = min(job.wishes.depth, settings.context)
    cpu, gpus = _processor(job, known), [_gpu(job, gpu, known) for gpu in layout.gpus]

    def seconds(device: _Device, share: Share, tokens: int = 1 + drafts) -> float:
        return _pass_seconds(sums, known, device, share, tokens, depth)

    shares = [
        sums.share(start, stop, layout.experts_in_ram) for start, stop in pairwise(layout.bounds)
    ]
    on_gpus = sum(map(seconds, gpus, shares))
    if len(gpus) > 1 and job.wishes.split_mode in ("row", "tensor"):
        on_gpus = on_gpus / len(gpus) + sums.layers * _CARDS_IN_STEP_S
    on_gpus += _WORKER_ROUND_TRIP_S * sum(map(is_worker, layout.gpus))

    in_ram = ram_share(job, layout)
    cached_bytes = min((job.wishes.moe_cache_mib or 0) * MIB, in_ram.expert_bytes) if gpus else 0
    if cached_bytes:
        on_gpus += seconds(gpus[0], Share(expert_bytes=cached_bytes))
        in_ram = in_ram._replace(expert_bytes=in_ram.expert_bytes - cached_bytes)
    on_cpu = seconds(cpu, in_ram) + _paging_seconds(sums, in_ram, 1 + drafts, missing_mib)
    if gpus and layout.experts_in_ram:
        moved_layers = sums.layers * layout.experts_in_ram / len(sums.expert_names)
        on_cpu += max(moved_layers - layout.ram_layers, 0) * known.handover_us * 1e-6

    last = gpus[-1] if gpus else cpu
    tail = seconds(last, sums.output)
    if drafts:  # each runs the MTP block and the output matrix
        tail += drafts * (seconds(last, sums.draft, 1) + seconds(last, sums.output, 1))
    step = on_gpus + on_cpu + tail
    written = sum(DRAFT_CHANCE**position for position in range(drafts + 1))
    return Decode(max(step, 1e-4) / written, on_cpu / step if gpus and step else 1.0)


def _experts_touched(sums: Sums, tokens: int) -> float:
    return 1 - (1 - sums.expert_share) ** tokens


def _pass_seconds(
    sums: Sums, known: Constants, device: _Device, share: Share, tokens: int, depth: int
) -> float:
    read = share.dense_bytes + share.expert_bytes * _experts_touched(sums, tokens)
    read += share.state_bytes * (1 + tokens)  # read once, and written after each token
    experts = share.expert_bytes * sums.expert_weights_per_byte * sums.expert_share
    arithmetic = (share.dense_weights + experts * tokens) * device.unpack_bytes
    arithmetic += share.dense_weights * (tokens - 1) * device.verify_bytes
    # A quantised cache is smaller but must be unpacked, so it counts as f16.
    cache = 2 * (share.full_values * depth + share.window_values * min(depth, sums.window))
    launches = share.layers * (known.expert_layer_factor if sums.expert_names else 1)
    moved = read + arithmetic + cache / known.kv_efficiency
    return moved / device.bytes_per_s + launches * device.layer_s


def _paging_seconds(sums: Sums, in_ram: Share, tokens: int, missing_mib: int) -> float:
    if not missing_mib:
        return 0.0
    missing = missing_mib * MIB
    from_experts = min(missing, in_ram.expert_bytes)
    from_dense = min(missing - from_experts, in_ram.dense_bytes)
    return (from_experts * _experts_touched(sums, tokens) * _REUSE + from_dense) / DISK_BYTES_PER_S


def _processor(job: Job, known: Constants) -> _Device:
    cores = min(job.threads, max(job.machine.cpu.cores, 1))
    gbps = min(
        ram_gbps(job.machine) * known.ram_efficiency,
        cores * _CORE_GBPS[job.capabilities.vectorised],
    )
    return _Device(gbps * 1e9, _CPU_LAYER_S, 0.0, known.cpu_verify_bytes)


def _gpu(job: Job, gpu: Gpu, known: Constants) -> _Device:
    rate = gpu_gbps(gpu, job.machine) * known.gpu_efficiency * 1e9
    layer_s = (known.cuda_layer_us if gpu.backend == "cuda" else known.other_layer_us) * 1e-6
    if gpu.backend == "metal":
        return _Device(rate, layer_s, known.metal_unpack_bytes, known.metal_verify_bytes)
    return _Device(rate, layer_s, known.gpu_unpack_bytes, known.gpu_verify_bytes)
