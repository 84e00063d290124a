"""What a model remembers of a conversation: the KV cache and the recurrent state."""

from fitroom.planning.inputs import BufferSettings, PlanInputs, is_recent
from fitroom.planning.sums import Share, Sums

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
_CELL_PADDING = 256


def is_quantised(kv: str) -> bool:
    return BYTES_PER_VALUE[kv] < 2


def cells(tokens: int) -> int:
    return -(-tokens // _CELL_PADDING) * _CELL_PADDING


def window_cells(sums: Sums, settings: BufferSettings) -> int:
    return cells(min(settings.context, sums.window + settings.ubatch)) if sums.window else 0


def kv_bytes(sums: Sums, share: Share, settings: BufferSettings) -> float:
    values = share.full_values * cells(settings.context)
    values += share.window_values * window_cells(sums, settings)
    return values * settings.slots * BYTES_PER_VALUE[settings.kv]


def state_bytes(share: Share, settings: BufferSettings) -> int:
    # A rejected draft is undone from a snapshot, so each drafted token costs one more copy.
    return share.state_bytes * settings.slots * (1 + settings.draft_tokens)


def draft_kv_bytes(inputs: PlanInputs, settings: BufferSettings) -> float:
    """In a recent build MTP's cache is f16, whatever the type of the main one."""
    kv = "f16" if is_recent(inputs.capabilities) else settings.kv
    return kv_bytes(inputs.sums, inputs.sums.draft, settings._replace(kv=kv))


def checkpoint_bytes(sums: Sums, settings: BufferSettings) -> float:
    """A checkpoint keeps what cannot be wound back: recurrent state and sliding windows."""
    whole = sums.running[-1]
    window = whole.window_values * min(sums.window, settings.context)
    return whole.state_bytes + window * BYTES_PER_VALUE[settings.kv]
