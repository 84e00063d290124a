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
CPU_SHARES = (0.0, 0.5, 0.8, 0.95)  # A share of 1 would freeze the cache.
_CORE_WEIGHTS_PER_S = {True: 16e9, False: 6e9}  # with and without vector kernels
_MOST_OF_RAM_PEAK = 0.8  # what even a plain read reaches
_OVERLAP = 3
_FRESH_EXPERTS = 0.75  # Neighbouring tokens choose some of the same ones.
_CPU_LAYER_S = 50e-6
_WORKER_ROUND_TRIP_S = 4e-3
_CARDS_IN_STEP_S = 70e-6  # for each layer, when they share its matrices
_REUSE = 0.5  # Popular experts stay in RAM, so the missing share is asked for less than its due.
_F16 = 2
_BYTE_OF_EXPERTS = Share(expert_bytes=1)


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
    verify_rereads: bool = False  # A processor's kernels for a few tokens lose their streaming.
    unpack_kv_s: float = 0  # for each value of a quantised KV cache and each query head


class DecodeModel:
    """Estimates one model's speed on one machine. It keeps what every layout has in common."""

    def __init__(self, inputs: PlanInputs, known: Constants = FITTED) -> None:
        self._inputs = inputs
        self._known = known
        self._cpu = _processor(inputs, known)
        self._gpus: dict[str, _Device] = {}
        self._experts: dict[tuple[str, int, bool], ExpertTimes] = {}
        self._tails: dict[tuple[_Device, int, int], float] = {}

    def time(self, settings: BufferSettings, layout: Layout, residence: Residence) -> Decode:
        """Estimate the time of a written token. A step checks one token and its drafts at once."""
        inputs = self._inputs
        known = self._known
        sums = inputs.sums
        drafts = settings.draft_tokens
        tokens = 1 + drafts
        depth = min(inputs.options.depth, settings.context)
        gpus = [self._device(gpu) for gpu in layout.gpus]
        shares = gpu_shares(sums, layout)
        in_ram = ram_share(sums, layout)
        if inputs.options.kv_offload is False or attends_in_ram(inputs, settings, layout):
            kv = sums.running[-1]
            shares = [share._replace(full_values=0, window_values=0) for share in shares]
            in_ram = in_ram._replace(full_values=kv.full_values, window_values=kv.window_values)

        on_gpus = 0.0
        per_depth = 0.0
        for gpu, share in zip(gpus, shares, strict=True):
            on_gpus += self._seconds(gpu, share, tokens, depth)
            per_depth += _attention_seconds(inputs, settings, known, gpu, share)
        if len(gpus) > 1 and inputs.options.split_mode == "tensor":
            on_gpus = on_gpus / len(gpus) + sums.layers * _CARDS_IN_STEP_S
            per_depth /= len(gpus)
        if inputs.options.rpc:
            on_gpus += _WORKER_ROUND_TRIP_S * sum(map(is_worker, layout.gpus))

        on_cpu = _paging_seconds(sums, in_ram, tokens, residence.paged_mib)
        handed_over = _layers_handed_over(sums, layout)
        cpu_share = 0.0
        if gpus and layout.cache_mib and in_ram.expert_bytes:
            experts = self.experts(layout.gpus[0], drafts, residence.page_locked)
            cached_s, cpu_share = experts.cached(in_ram.expert_bytes, handed_over, layout.cache_mib)
            on_cpu += cached_s
            in_ram = in_ram._replace(expert_bytes=0)
        elif gpus:
            on_cpu += handed_over * known.handover_us * 1e-6
        cpu_per_depth = 0.0
        if any(in_ram):
            cpu_per_depth = _attention_seconds(inputs, settings, known, self._cpu, in_ram)
            on_cpu += self._seconds(self._cpu, in_ram, tokens, depth) + cpu_per_depth * depth

        last = gpus[-1] if gpus else self._cpu
        per_depth += drafts * sums.draft.full_values * _F16 / known.kv_efficiency / last.bytes_per_s
        step = on_gpus + per_depth * depth + on_cpu + self._tail_seconds(last, drafts, depth)
        written = written_per_step(drafts)
        return Decode(
            seconds=max(step, 1e-4) / written,
            processor_share=on_cpu / step if gpus and step else 1.0,
            seconds_per_depth=(per_depth + cpu_per_depth) / written,
            cache_cpu_share=cpu_share,
        )

    def experts(self, gpu: Gpu, drafts: int, page_locked: bool) -> "ExpertTimes":
        """Return the times of experts on this card, or behind its cache."""
        key = (gpu.id, drafts, page_locked)
        if key not in self._experts:
            upload = upload_bytes_per_s(self._inputs, gpu, page_locked, self._known)
            card = self._device(gpu)
            times = ExpertTimes(self._inputs, self._known, card, self._cpu, upload, drafts)
            self._experts[key] = times
        return self._experts[key]

    def _device(self, gpu: Gpu) -> _Device:
        if gpu.id not in self._gpus:
            self._gpus[gpu.id] = _gpu(self._inputs, gpu, self._known)
        return self._gpus[gpu.id]

    def _seconds(self, device: _Device, share: Share, tokens: int, depth: int) -> float:
        sums = self._inputs.sums
        seconds = _pass_seconds(sums, self._known, device, share, tokens)
        if share.window_values:
            window_bytes = share.window_values * min(depth, sums.window) * _F16
            seconds += window_bytes / self._known.kv_efficiency / device.bytes_per_s
        return seconds

    def _tail_seconds(self, device: _Device, drafts: int, depth: int) -> float:
        """The output matrix ends a step, and each draft runs it again after MTP's block."""
        key = (device, drafts, depth)
        if key not in self._tails:
            sums = self._inputs.sums
            own_output = sums.draft_output_bytes / max(sums.output.dense_bytes, 1) or 1
            draft_s = self._seconds(device, sums.draft, 1, depth)
            draft_s += own_output * self._seconds(device, sums.output, 1, depth)
            output_s = self._seconds(device, sums.output, 1 + drafts, depth)
            self._tails[key] = output_s + drafts * draft_s
        return self._tails[key]


def written_per_step(drafts: int) -> float:
    """Return how many tokens a step writes on average, with this many drafted ones."""
    return (1 - DRAFT_CHANCE ** (1 + drafts)) / (1 - DRAFT_CHANCE)


def experts_touched(sums: Sums, tokens: int) -> float:
    """Return the share of the experts that a step of this many tokens uses."""
    return float(1 - (1 - sums.expert_share) ** (1 + (tokens - 1) * _FRESH_EXPERTS))


def hit_rate(sums: Sums, cached: float, cpu_share: float, drafts: int, known: Constants) -> float:
    """Return the share of requests that hit, with the share `cached` of the experts on the card.

    What counts is how many tokens' experts the cache holds. With few, it evicts an expert before
    the text comes back to it, so the rate falls steeply.
    """
    tokens_held = cached / sums.expert_share
    if drafts and tokens_held:  # Drafted tokens crowd a small cache, and hardly touch a large one.
        tokens_held *= tokens_held / (tokens_held + known.draft_crowding * drafts)
    # A miss that the processor computes never enters the cache, which then lags behind the text.
    halving = known.miss_halving_tokens * (1 + known.cpu_share_lag * cpu_share * cpu_share)
    return 1 - (1 - cached) / (1 + tokens_held / halving)


class ExpertTimes:
    """The time that one step spends on experts: on a card, or in RAM behind that card's cache."""

    def __init__(
        self,
        inputs: PlanInputs,
        known: Constants,
        card: _Device,
        processor: _Device,
        upload_bytes_per_s: float,
        drafts: int,
    ) -> None:
        sums = inputs.sums
        tokens = 1 + drafts
        self._sums = sums
        self._known = known
        self._drafts = drafts
        touched = experts_touched(sums, tokens)
        # These four are for each byte of all the experts, used or not.
        self._card_s = _pass_seconds(sums, known, card, _BYTE_OF_EXPERTS, tokens)
        self._processor_s = _pass_seconds(sums, known, processor, _BYTE_OF_EXPERTS, tokens)
        self._upload_s = touched / upload_bytes_per_s
        self._ram_s = touched / (ram_gbps(inputs.machine) * 1e9 * _MOST_OF_RAM_PEAK)
        # What neighbouring tokens share is a hit already, so each drafted one adds its own misses.
        self._requests_per_expert = sums.expert_share * tokens / touched
        self._cpu_shares: tuple[float, ...] = (0.0,)
        if inputs.options.moe_cache_cpu_share is not None:
            self._cpu_shares = (inputs.options.moe_cache_cpu_share,)
        elif inputs.capabilities.offers("--moe-cache-cpu-share"):
            self._cpu_shares = CPU_SHARES

    def on_card(self, size_bytes: float) -> float:
        """Return the seconds for experts that are placed on the card."""
        return size_bytes * self._card_s

    def cached(self, size_bytes: float, layers: float, cache_mib: float) -> tuple[float, float]:
        """Return the seconds for experts behind the cache, and the CPU share that is quickest."""
        cached = min(cache_mib * MIB / size_bytes, 1)
        handover_s = layers * self._known.handover_us * 1e-6
        times = []
        for cpu_share in self._cpu_shares:
            hits = hit_rate(self._sums, cached, cpu_share, self._drafts, self._known)
            missed = min((1 - hits) * self._requests_per_expert, 1)
            computed = missed * cpu_share
            card_s = (missed - computed) * self._upload_s + (1 - computed) * self._card_s
            working_s = _overlapped(card_s, computed * self._processor_s)
            # Uploads and the processor work at once, but they read the same RAM.
            working_s = max(working_s, missed * self._ram_s)
            # Without a share, the processor learns which experts were chosen and answers nothing.
            waiting_s = handover_s if cpu_share else handover_s / 2
            times.append((size_bytes * working_s + waiting_s, cpu_share))
        return min(times)


def _layers_handed_over(sums: Sums, layout: Layout) -> float:
    """Return how many layers run on a GPU while some of their weights are in RAM."""
    moved_layers = sums.layers * layout.experts_in_ram / max(len(sums.expert_names), 1)
    if sums.overridden:
        moved_layers = min(moved_layers + sums.overridden_layers(CPU), sums.layers)
    return max(moved_layers - layout.ram_layers, 0)


def _overlapped(first_s: float, second_s: float) -> float:
    """Of two things that run at once, the slower one counts, and the other a little."""
    return float((first_s**_OVERLAP + second_s**_OVERLAP) ** (1 / _OVERLAP))


def _pass_seconds(
    sums: Sums, known: Constants, device: _Device, share: Share, tokens: int
) -> float:
    passes = 1 + (tokens - 1) * device.verify_share
    read = share.dense_bytes * (passes if device.verify_rereads else 1)
    read += share.state_bytes * (1 + tokens)  # It is read once, and written after each token.
    products = share.dense_weights * passes
    if share.expert_bytes:
        read += share.expert_bytes * experts_touched(sums, tokens)
        products += share.expert_bytes * sums.expert_weights_per_byte * sums.expert_share * tokens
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
    if settings.draft_tokens:  # CUDA's kernel for several tokens makes an f16 copy, and reads that.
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
    return (from_experts * experts_touched(sums, tokens) * _REUSE + from_dense) / DISK_BYTES_PER_S


def _processor(inputs: PlanInputs, known: Constants) -> _Device:
    cores = min(inputs.threads, max(inputs.machine.cpu.cores, 1))
    in_laptop = any(is_for_laptops(gpu.name) for gpu in inputs.machine.gpus)
    pace = known.laptop_factor if in_laptop else 1
    rate = ram_gbps(inputs.machine) * known.ram_efficiency * pace * 1e9
    weight_s = 1 / (pace * cores * _CORE_WEIGHTS_PER_S[inputs.capabilities.vectorised])
    return _Device(rate, _CPU_LAYER_S, weight_s, known.cpu_verify_share, verify_rereads=True)


def _gpu(inputs: PlanInputs, gpu: Gpu, known: Constants) -> _Device:
    rated = gpu_gbps(gpu, inputs.machine) * 1e9
    flop_s = 1 / (rated * flops_per_byte(gpu.name))
    efficiency = known.other_efficiency
    weight_flops = known.other_weight_flops
    layer_us = known.layer_us
    verify_share = known.gpu_verify_share
    if gpu.backend == "cuda":
        efficiency = known.cuda_efficiency
        weight_flops = known.cuda_weight_flops
    elif gpu.backend == "rocm":
        layer_us = known.rocm_layer_us
    elif gpu.backend == "metal":
        layer_us = known.metal_layer_us
        verify_share = known.metal_verify_share
    if not inputs.capabilities.mtp:
        layer_us *= known.old_build_factor
    unpack_kv_s = flop_s * known.kv_unpack_flops if gpu.backend in CUDA_KERNELS else 0
    return _Device(
        bytes_per_s=rated * efficiency,
        layer_s=layer_us * 1e-6,
        weight_s=flop_s * weight_flops,
        verify_share=verify_share,
        unpack_kv_s=unpack_kv_s,
    )
