"""What each block keeps for a sequence: a KV cache, a recurrent state, both or neither."""

from fitroom.core.shape import Layer
from fitroom.models.gguf.families import Family, Recurrence
from fitroom.models.gguf.fields import Fields

_STATE_VALUE_BYTES = 4  # the engine keeps recurrent state as F32, whatever the KV type


def layer_of(fields: Fields, family: Family, index: int, layer_count: int) -> Layer:
    """Blocks from `layer_count` on are MTP blocks, which always attend."""
    recurrent = index < layer_count and _is_recurrent(fields, family, index)
    state_bytes = _state_values(fields) * _STATE_VALUE_BYTES if recurrent else 0
    with_kv = family.layers_with_kv or layer_count - fields.number("attention.shared_kv_layers")
    if with_kv <= index < layer_count or (
        recurrent and family.recurrence is not Recurrence.BESIDE_ATTENTION
    ):
        return Layer(state_bytes=state_bytes)
    heads = _kv_heads(fields, index)
    window = _window(fields, family, index) if heads else None
    key_length, value_length = (head_length(fields, kind, window) for kind in ("key", "value"))
    if fields.number("attention.key_length_mla") and fields.number("attention.value_length_mla"):
        value_length = 0  # latent attention derives the values from the cached key
    return Layer(heads * key_length, heads * value_length, window, state_bytes)


def head_length(fields: Fields, kind: str, window: int | None = None) -> int:
    heads = fields.number("attention.head_count")
    usual = fields.number("embedding_length") // heads if heads else 0
    length = fields.number(f"attention.{kind}_length", usual)
    return fields.number(f"attention.{kind}_length_swa", length) if window else length


def _kv_heads(fields: Fields, index: int) -> int:
    heads = fields.number("attention.head_count", layer=index)
    return fields.number("attention.head_count_kv", heads, index)


def _window(fields: Fields, family: Family, index: int) -> int | None:
    window = fields.number("attention.sliding_window", family.window)
    if family.window_period is None or not window:
        return None
    window = family.forced_window or window
    pattern = "attention.sliding_window_pattern"
    if fields.is_list(pattern):
        return window if fields.number(pattern, layer=index) else None
    period = fields.number(pattern, family.window_period)
    full = period and index % period == (0 if family.full_attention_first else period - 1)
    return None if full else window


def _is_recurrent(fields: Fields, family: Family, index: int) -> bool:
    match family.recurrence:
        case Recurrence.NONE:
            return False
        case Recurrence.ALL | Recurrence.BESIDE_ATTENTION:
            return True
        case Recurrence.WITHOUT_KV_HEADS:
            return not _kv_heads(fields, index)
        case Recurrence.WITHOUT_KV_HEADS_OR_FFN:
            return not (_kv_heads(fields, index) or fields.number("feed_forward_length", 0, index))
        case Recurrence.BETWEEN_ATTENTION:
            if fields.has("attention.recurrent_layers"):
                return bool(fields.number("attention.recurrent_layers", layer=index))
            return (index + 1) % (fields.number("full_attention_interval") or 4) != 0


def _state_values(fields: Fields) -> int:
    """The last few inputs of the layer's convolution or token shift, and the state proper."""
    width = fields.number("embedding_length")
    rwkv_head = fields.number("wkv.head_size")
    if rwkv_head:
        return width * (fields.number("token_shift_count", 2) + rwkv_head)
    short_kernel = fields.number("shortconv.l_cache")
    if short_kernel:
        return width * (short_kernel - 1)
    history = max(fields.number("ssm.conv_kernel") - 1, 0)
    delta_head = fields.number("kda.head_dim")
    if delta_head:
        return fields.number("attention.head_count") * delta_head * (3 * history + delta_head)
    inner = fields.number("ssm.inner_size")
    state = fields.number("ssm.state_size")
    return history * (inner + 2 * fields.number("ssm.group_count") * state) + state * inner
