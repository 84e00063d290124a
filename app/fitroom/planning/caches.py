"""What a model remembers of a conversation: the KV cache and the recurrent state."""

from typing import NamedTuple

from fitroom.core.machine import Gpu
from fitroom.core.options import LaunchOptions
from fitroom.planning.inputs import BufferSettings, Layout, PlanInputs, is_recent
from fitroom.planning.sums import Share

BYTES_PER_VALUE = {
    "f32": 4.0,
    "f16": 2.0,
    "bf16": 2.0,
    "q8_0": 34 / 32,
    "q5_1": 24 / 32,
    "q5_0": 22 / 32,
    "q4_1": 20 / 32,
    "q4_0": 18 / 32,
    "iq4_nl": 18 / 32,
}
QUANT_BLOCK = 32
CUDA_KERNELS = ("cuda", "rocm")  # ROCm's back end is built from CUDA's source
_NO_CUDA_ATTENTION = "iq4_nl"
_CELL_PADDING = 256


class KvCache(NamedTuple):
    """One context's. A cell holds one token."""

    types: tuple[str, str]  # of the keys, and of the values
    streams: int  # one for each slot, unless they share it
    cells: int  # in one stream
    window_cells: int  # the same, in layers with a sliding window
    bytes_per_value: float
    not_f16_share: float  # of its values

    def size_bytes(self, share: Share) -> float:
        values = share.full_values * self.cells + share.window_values * self.window_cells
        return values * self.streams * self.bytes_per_value

    def attends_on(self, gpu: Gpu) -> bool:
        return _has_kernel(gpu, self.types)


def is_quantised(kv: str) -> bool:
    return BYTES_PER_VALUE[kv] < 2


def cells(tokens: int) -> int:
    return -(-tokens // _CELL_PADDING) * _CELL_PADDING


def kv_types(options: LaunchOptions, settings: BufferSettings) -> tuple[str, str]:
    return options.kv_k or settings.kv, options.kv_v or settings.kv


def attends_in_ram(inputs: PlanInputs, settings: BufferSettings, layout: Layout) -> bool:
    """Without a kernel for its type, the processor fetches each layer's cache and attends."""
    types = kv_types(inputs.options, settings)
    return not all(_has_kernel(gpu, types) for gpu in layout.gpus)


def _has_kernel(gpu: Gpu, types: tuple[str, str]) -> bool:
    return gpu.backend not in CUDA_KERNELS or _NO_CUDA_ATTENTION not in types


def main_cache(inputs: PlanInputs, settings: BufferSettings) -> KvCache:
    return _cache(inputs, settings, kv_types(inputs.options, settings))


def mtp_cache(inputs: PlanInputs, settings: BufferSettings) -> KvCache:
    """In a recent build it is f16, whatever the type of the main one."""
    options = inputs.options
    head = inputs.sums.draft
    if not head.full_values + head.window_values:  # Gemma 4's head attends to the model's own
        return main_cache(inputs, settings)
    keys, values = ("f16", "f16") if is_recent(inputs.capabilities) else kv_types(options, settings)
    return _cache(inputs, settings, (options.draft_kv_k or keys, options.draft_kv_v or values))


def _cache(inputs: PlanInputs, settings: BufferSettings, types: tuple[str, str]) -> KvCache:
    options = inputs.options
    sums = inputs.sums
    (keys, values) = types
    streams = 1 if options.kv_unified else settings.slots
    tokens = options.kv_pool or settings.context
    window = sums.window * settings.slots // streams + settings.ubatch
    window = tokens if options.swa_full else min(tokens, window)
    of_keys = sums.key_share
    of_values = 1 - sums.key_share
    return KvCache(
        types,
        streams,
        cells(tokens),
        cells(window) if sums.window else 0,
        bytes_per_value=of_keys * BYTES_PER_VALUE[keys] + of_values * BYTES_PER_VALUE[values],
        not_f16_share=of_keys * (keys != "f16") + of_values * (values != "f16"),
    )


def state_bytes(share: Share, slots: int, draft_tokens: int) -> int:
    # A rejected draft is undone from a snapshot, so each drafted token costs one more copy.
    return share.state_bytes * slots * (1 + draft_tokens)


def checkpoint_bytes(inputs: PlanInputs, settings: BufferSettings) -> float:
    """A checkpoint keeps what cannot be wound back: recurrent state and sliding windows."""
    whole = inputs.sums.running[-1]
    tokens = 0 if inputs.options.swa_full else min(inputs.sums.window, settings.context)
    window = whole.window_values * tokens * main_cache(inputs, settings).bytes_per_value
    return whole.state_bytes + window
