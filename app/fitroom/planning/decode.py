"""How fast a layout writes: the bytes that a token reads on each device, and a cost a layer."""

from typing import NamedTuple

from fitroom.core.machine import Gpu
from fitroom.core.units import MIB
from fitroom.planning.caches import CUDA_KERNELS, attends_in_ram, is_quantised, main_cache
from fitroom.planning.devices import flops_per_byte, gpu_gbps, is_for_laptops, is_worker, ram_gbps
from fitroom.planning.inputs import BufferSettings, Layout, PlanInputs, gpu_shares, ram_share
from fitroom.planning.link import upload_bytes_per_s
from fitroom.planning.loading import Residence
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
_CPU_SHARES = (0.0, 0.5, 0.8, 0.95)  # 1 would freeze the cache
_F16 = 2


class Decode(NamedTuple):
    seconds: float  # for each token written
    processor_share: float  # of that time, spent on the weights in RAM
    seconds_per_depth: float  # what each further token in the context adds
    cache_cpu_share: float


class _Device(NamedTuple):
    bytes_per_s: float
    layer_s: float
    weight_s: float  # to unpack a weight and multiply it with one token
    verify_share: float
    verify_rereads: bool = False  # a processor's kernels for a few tokens lose their streaming
    unpack_kv_s: float = 0  # for each value of a quantised KV cache and each query head


def decode_time(
    inputs: PlanInputs,
    settings: BufferSettings,
    layout: Layout,
    residence: Residence,
    known: Constants = FITTED,
) -> Decode:
    sums = inputs.sums
    drafts = settings.draft_tokens
    tokens = 1 + drafts
    depth = min(inputs.options.depth, settings.context)
    cpu = _processor(inputs, known)
    gpus = [_gpu(inputs, gpu, known) for gpu in layout.gpus]

    def seconds(device: _Device, share: Share, tokens: int = tokens) -> float:
        window = share.window_values * min(depth, sums.window) * _F16
        window_s = window / known.kv_efficiency / device.bytes_per_s
        return _pass_seconds(sums, known, device, share, tokens) + window_s

    shares = gpu_shares(sums, layout)
    in_ram = ram_share(sums, layout)
    if inputs.options.kv_offload is False or attends_in_ram(inputs, settings, layout):
        whole = sums.running[-1]
        shares = [share._replace(full_values=0, window_values=0) for share in shares]
        in_ram = in_ram._replace(full_values=whole.full_values, window_values=whole.window_values)
    on_gpus = sum(map(seconds, gpus, shares))
    per_depth = sum(
        _attention_seconds(inputs, settings, known, gpu, share)
        for gpu, share in zip(gpus, shares, strict=True)
    )
    if len(gpus) > 1 and inputs.options.split_mode == "tensor":
        on_gpus = on_gpus / len(gpus) + sums.layers * _CARDS_IN_STEP_S
        per_depth /= len(gpus)
    on_gpus += _WORKER_ROUND_TRIP_S * sum(map(is_worker, layout.gpus))

    on_cpu = _paging_seconds(sums, in_ram, tokens, residence.paged_mib)
    cpu_share = 0.0
    if gpus and layout.cache_mib and in_ram.expert_bytes:
        cached_s, cpu_share = _cached_seconds(inputs, known, layout, residence, in_ram, tokens)
        on_cpu = on_cpu + cached_s
        in_ram = in_ram._replace(expert_bytes=0)
    elif gpus:
        on_cpu += _handover_seconds(sums, known, layout)
    cpu_per_depth = _attention_seconds(inputs, settings, known, cpu, in_ram)
    on_cpu += seconds(cpu, in_ram) + cpu_per_depth * depth

    last = gpus[-1] if gpus else cpu
    tail = seconds(last, sums.output)
    if drafts:  # each runs the MTP block and the output matrix
        own_output = sums.draft_output_bytes / max(sums.output.dense_bytes, 1) or 1
        tail += drafts * (seconds(last, sums.draft, 1) + own_output * seconds(last, sums.output, 1))
        per_depth += drafts * sums.draft.full_values * _F16 / known.kv_efficiency / last.bytes_per_s
    step = on_gpus + per_depth * depth + on_cpu + tail
    written = sum(DRAFT_CHANCE**position for position in range(tokens))
    return Decode(
        max(step, 1e-4) / written,
        on_cpu / step if gpus and step else 1.0,
        (per_depth + cpu_per_depth) / written,
        cpu_share,
    )


def hit_rate(sums: Sums, cached: float, cpu_share: float, tokens: int, known: Constants) -> float:
    """With the share `cached` of the experts on the card. A few experts take most of the work."""
    # A miss that the processor computes never enters the cache, which then lags behind the text.
    exponent = known.hit_exponent * (1 + known.cpu_share_lag * cpu_share**2)
    # One step evicts its own experts from a cache that cannot hold them.
    return float(cached**exponent * min(cached / _experts_touched(sums, tokens), 1))


def _cached_seconds(
    inputs: PlanInputs,
    known: Constants,
    layout: Layout,
    residence: Residence,
    in_ram: Share,
    tokens: int,
) -> tuple[float, float]:
    """One step's work on the experts behind the cache, and the CPU share that makes it least."""
    sums = inputs.sums
    size = in_ram.expert_bytes
    asked = inputs.options.moe_cache_cpu_share
    cpu = _processor(inputs, known)
    gpu = _gpu(inputs, layout.gpus[0], known)
    experts = Share(expert_bytes=size)
    touched = _experts_touched(sums, tokens)
    all_on_gpu, all_on_cpu = (_pass_seconds(sums, known, d, experts, tokens) for d in (gpu, cpu))
    upload = upload_bytes_per_s(inputs, layout.gpus[0], residence.page_locked, known)
    cached = min(layout.cache_mib * MIB / size, 1)
    handover_s = _handover_seconds(sums, known, layout)

    def seconds(cpu_share: float) -> float:
        # What neighbouring tokens share is a hit already, so each drafted one adds its own misses.
        misses = (1 - hit_rate(sums, cached, cpu_share, tokens, known)) * sums.expert_share * tokens
        missed = min(misses / touched, 1)
        computed = missed * cpu_share
        sent = missed - missed * cpu_share
        card_s = sent * touched * size / upload + (1 - computed) * all_on_gpu
        # Without a share, the processor only learns which experts were chosen, and answers nothing.
        return _overlapped(card_s, computed * all_on_cpu) + handover_s / (1 if cpu_share else 2)

    offered = _CPU_SHARES if inputs.capabilities.offers("--moe-cache-cpu-share") else (0.0,)
    return min((seconds(share), share) for share in (offered if asked is None else (asked,)))


def _handover_seconds(sums: Sums, known: Constants, layout: Layout) -> float:
    moved_layers = sums.layers * layout.experts_in_ram / max(len(sums.expert_names), 1)
    moved_layers = min(moved_layers + sums.overridden_layers(CPU), sums.layers)
    return max(moved_layers - layout.ram_layers, 0) * known.handover_us * 1e-6


def _experts_touched(sums: Sums, tokens: int) -> float:
    return float(1 - (1 - sums.expert_share) ** (1 + (tokens - 1) * _FRESH_EXPERTS))


def _overlapped(first_s: float, second_s: float) -> float:
    """Of two things that run at once, the slower one counts, and the other a little."""
    return float((first_s**_OVERLAP + second_s**_OVERLAP) ** (1 / _OVERLAP))


def _pass_seconds(
    sums: Sums, known: Constants, device: _Device, share: Share, tokens: int
) -> float:
    passes = 1 + (tokens - 1) * device.verify_share
    read = share.dense_bytes * (passes if device.verify_rereads else 1)
    read += share.expert_bytes * _experts_touched(sums, tokens)
    read += share.state_bytes * (1 + tokens)  # read once, and written after each token
    experts = share.expert_bytes * sums.expert_weights_per_byte * sums.expert_share
    products = share.dense_weights * passes + experts * tokens
    weights_s = _overlapped(read / device.bytes_per_s, products * device.weight_s)
    # A mixture's many small kernels are fused for one token only.
    launches = share.layers * (known.expert_layer_factor * passes if sums.expert_names else 1)
    return weights_s + launches * device.layer_s


def _attention_seconds(
    inputs: PlanInputs, settings: BufferSettings, known: Constants, device: _Device, share: Share
) -> float:
    """For each token in the context. A quantised cache is smaller, but must be unpacked."""
    byte_s = share.full_values / known.kv_efficiency / device.bytes_per_s
    if not (byte_s and device.unpack_kv_s and is_quantised(settings.kv)):
        return byte_s * _F16
    read_s = byte_s * main_cache(inputs, settings).bytes_per_value
    if settings.draft_tokens:  # CUDA's kernel for several tokens makes an f16 copy, and reads that
        return read_s + 2 * _F16 * share.full_values / device.bytes_per_s
    # Its kernel for one token unpacks each value again for every query head that shares it.
    unpacked = 2 * share.attention_layers * inputs.shape.head_count * inputs.shape.head_length
    return _overlapped(read_s, unpacked * device.unpack_kv_s)


def _paging_seconds(sums: Sums, in_ram: Share, tokens: int, missing_mib: int) -> float:
    if not missing_mib:
        return 0.0
    missing = missing_mib * MIB
    from_experts = min(missing, in_ram.expert_bytes)
    from_dense = min(missing - from_experts, in_ram.dense_bytes)
    return (from_experts * _experts_touched(sums, tokens) * _REUSE + from_dense) / DISK_BYTES_PER_S


def _processor(inputs: PlanInputs, known: Constants) -> _Device:
    cores = min(inputs.threads, max(inputs.machine.cpu.cores, 1))
    in_laptop = any(is_for_laptops(gpu.name) for gpu in inputs.machine.gpus)
    pace = known.laptop_factor if in_laptop else 1
    rate = ram_gbps(inputs.machine) * known.ram_efficiency * pace * 1e9
    weight_s = 1 / (pace * cores * _CORE_WEIGHTS_PER_S[inputs.capabilities.vectorised])
    return _Device(rate, _CPU_LAYER_S, weight_s, known.cpu_verify_share, verify_rereads=True)


def _gpu(inputs: PlanInputs, gpu: Gpu, known: Constants) -> _Device:
    rated = gpu_gbps(gpu, inputs.machine) * 1e9
    cuda = gpu.backend == "cuda"
    metal = gpu.backend == "metal"
    rate = rated * (known.cuda_efficiency if cuda else known.other_efficiency)
    layer_s = (known.metal_layer_us if metal else known.layer_us) * 1e-6
    layer_s *= 1 if inputs.capabilities.mtp else known.old_build_factor
    flop_s = 1 / (rated * flops_per_byte(gpu.name))
    weight_s = flop_s * (known.cuda_weight_flops if cuda else known.other_weight_flops)
    verify_share = known.metal_verify_share if metal else known.gpu_verify_share
    unpack_kv_s = flop_s * known.kv_unpack_flops * (gpu.backend in CUDA_KERNELS)
    return _Device(rate, layer_s, weight_s, verify_share, unpack_kv_s=unpack_kv_s)
