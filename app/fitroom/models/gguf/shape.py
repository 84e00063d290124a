"""Builds a model's Shape from the headers of its files.

That includes what each block keeps for a sequence: a KV cache, a recurrent state, both or neither.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import replace

from fitroom.core.errors import FitroomError, Fix
from fitroom.core.shape import Layer, Shape, Tensor
from fitroom.models.gguf.cursor import damaged
from fitroom.models.gguf.families import (
    ASSISTANT,
    FAMILIES,
    MTP_BUILDS,
    Family,
    Recurrence,
    purpose_of,
)
from fitroom.models.gguf.header import MAX_KEPT_ITEMS, Header, Skipped

_BLOCK = re.compile(r"blk\.([0-9]{1,6})\.")
_USUAL_CONTEXT = 4096
_LARGEST_COUNT = 1 << 32
_STATE_VALUE_BYTES = 4  # the engine keeps recurrent state as F32, whatever the KV type
_COMPANIONS = {
    "mmproj": "a vision projector",
    "adapter": "an adapter for another model",
    "imatrix": "an importance matrix",
}


class Fields:
    """Reads an architecture's settings from a header, and checks their types.

    `fields.number("block_count")` reads `ARCHITECTURE.block_count`.
    """

    def __init__(self, header: Header, architecture: str) -> None:
        self._header = header
        self._prefix = f"{architecture}."

    def has(self, key: str) -> bool:
        return self._prefix + key in self._header.metadata

    def is_list(self, key: str) -> bool:
        return isinstance(self._header.metadata.get(self._prefix + key), tuple)

    def number(self, key: str, default: int = 0, layer: int | None = None) -> int:
        """Return a setting as a count.

        If it has a value for each layer, return that of `layer`, or the largest without one.
        """
        value = self._header.metadata.get(self._prefix + key, default)
        if isinstance(value, tuple) and value and all(isinstance(n, int) for n in value):
            # Some lists stop before the MTP blocks, which are built like the last layer.
            value = max(value) if layer is None else value[min(layer, len(value) - 1)]
        if not isinstance(value, int) or not 0 <= value < _LARGEST_COUNT:
            raise damaged(self._header.name, f"{self._prefix + key} is not a count")
        return int(value)


def shape_of(headers: Sequence[Header], projector_bytes: int = 0) -> Shape:
    """Return the Shape of a model.

    `headers` are those of the shards in order, then that of a separate MTP head, if any.
    """
    first = headers[0]
    shard_count = _shard_count(headers)
    architecture = _architecture(first)
    fields = Fields(first, architecture)
    family = FAMILIES.get(architecture, Family())
    tensors = tuple(tensor for header in headers[:shard_count] for tensor in header.tensors)
    if not tensors:
        raise FitroomError("not_a_model", f"{first.name} has no weights.")
    count = _layer_count(first, fields, tensors)
    trunk = tuple(tensor for tensor in tensors if _block(tensor) < count)
    head = tuple(tensor for tensor in tensors if _block(tensor) >= count)
    assisted = False
    if not head and len(headers) > shard_count:
        assisted = _text(headers[shard_count], "general.architecture") == architecture + ASSISTANT
        read_head = _assistant if assisted else _separate_head
        head = read_head(headers[shard_count], architecture, count)
    if architecture not in MTP_BUILDS or not any(".nextn." in tensor.name for tensor in head):
        head = ()  # the engine does not load blocks that it cannot draft with
    blocks = count + len({_block(tensor) for tensor in head})
    layers = tuple(_layer_of(fields, family, index, count) for index in range(blocks))
    if assisted:  # it attends to the model's own KV cache
        layers = layers[:count] + (Layer(),) * (blocks - count)
    return Shape(
        architecture=architecture,
        name=_text(first, "general.name"),
        tensors=trunk + head,
        layers=layers[:count],
        mtp_layers=layers[count:],
        context_length=fields.number("context_length") or _USUAL_CONTEXT,
        embedding_length=fields.number("embedding_length"),
        head_count=fields.number("attention.head_count"),
        head_length=_head_length(fields, "key"),
        vocab_size=_vocab_size(first, fields),
        expert_count=fields.number("expert_count"),
        experts_used=fields.number("expert_used_count"),
        projector_bytes=projector_bytes,
        block_count=fields.number("block_count") or count,
        purpose=purpose_of(first),
        pooling_type=fields.number("pooling_type"),
        mtp_build=MTP_BUILDS.get(architecture, 0),
        modelled=architecture in FAMILIES and any(x.key_values or x.state_bytes for x in layers),
    )


def _block(tensor: Tensor) -> int:
    """Return the number of the block that holds the tensor, or -1 if none does."""
    return _block_named(tensor.name)


@functools.lru_cache(maxsize=4096)  # every quant of a model has the same names
def _block_named(name: str) -> int:
    match = _BLOCK.match(name)
    return int(match[1]) if match else -1


def _text(header: Header, key: str) -> str:
    value = header.metadata.get(key)
    return value[:200] if isinstance(value, str) else ""


def _architecture(header: Header) -> str:
    architecture = _text(header, "general.architecture")
    kind = "mmproj" if architecture == "clip" else _text(header, "general.type")
    if kind in _COMPANIONS:
        raise FitroomError("not_a_model", f"{header.name} is {_COMPANIONS[kind]}, not a model.")
    if not architecture:
        raise FitroomError("not_a_model", f"{header.name} does not name a model's architecture.")
    return architecture


def _shard_count(headers: Sequence[Header]) -> int:
    count = Fields(headers[0], "split").number("count") or 1
    for position in range(count):
        if position == len(headers) or Fields(headers[position], "split").number("no") != position:
            message = (
                f"{headers[0].name} is one of {count} files, and file {position + 1} is missing."
            )
            raise FitroomError("missing_shard", message, Fix.DOWNLOAD_AGAIN)
    return count


def _layer_count(header: Header, fields: Fields, tensors: Sequence[Tensor]) -> int:
    blocks = fields.number("block_count") or max(map(_block, tensors)) + 1
    if max(blocks, *map(_block, tensors)) > MAX_KEPT_ITEMS:
        raise damaged(header.name, f"it claims more than {MAX_KEPT_ITEMS:,} layers")
    count = blocks - fields.number("nextn_predict_layers")
    if count <= 0:
        raise FitroomError("not_a_model", f"{header.name} has no layers of a language model.")
    if count < blocks and not any(0 <= _block(tensor) < count for tensor in tensors):
        raise FitroomError("not_a_model", f"{header.name} is an MTP head, not a whole model.")
    return count


def _separate_head(header: Header, architecture: str, layer_count: int) -> tuple[Tensor, ...]:
    """Return the tensors of an MTP head that is a file of its own.

    Its embeddings and output matrix are loaded only for drafting, so they count with its block.
    """
    if _text(header, "general.architecture") != architecture:
        return ()
    return tuple(
        replace(tensor, name=f"blk.{layer_count}.draft.{tensor.name}")
        if _block(tensor) < 0
        else tensor
        for tensor in header.tensors
        if not 0 <= _block(tensor) < layer_count
    )


def _assistant(header: Header, architecture: str, layer_count: int) -> tuple[Tensor, ...]:
    """Return the tensors of an "assistant" MTP head, renamed as further blocks of the model.

    Its embeddings also serve as its output matrix, so they are counted a second time.
    """
    fields = Fields(header, architecture + ASSISTANT)
    blocks = min(fields.number("block_count"), MAX_KEPT_ITEMS)
    tensors = [tensor for tensor in header.tensors if _block(tensor) < blocks]
    tensors += [replace(t, name="output.weight") for t in tensors if t.name == "token_embd.weight"]

    def renamed(tensor: Tensor) -> str:
        block = _block(tensor)
        if block < 0:
            return f"blk.{layer_count}.draft.{tensor.name}"
        return _BLOCK.sub(f"blk.{layer_count + block}.", tensor.name, count=1)

    return tuple(replace(tensor, name=renamed(tensor)) for tensor in tensors)


def _vocab_size(header: Header, fields: Fields) -> int:
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    return len(tokens) if isinstance(tokens, tuple | Skipped) else fields.number("vocab_size")


def _layer_of(fields: Fields, family: Family, index: int, layer_count: int) -> Layer:
    """Return what block `index` keeps for each sequence.

    Blocks from `layer_count` on are MTP blocks, which always have attention.
    """
    recurrent = index < layer_count and _is_recurrent(fields, family, index)
    state_bytes = _state_values(fields) * _STATE_VALUE_BYTES if recurrent else 0
    with_kv = family.layers_with_kv or layer_count - fields.number("attention.shared_kv_layers")
    reuses_kv = with_kv <= index < layer_count
    only_recurrent = recurrent and family.recurrence is not Recurrence.BESIDE_ATTENTION
    if reuses_kv or only_recurrent:
        return Layer(state_bytes=state_bytes)
    heads = _kv_heads(fields, index)
    window = _window(fields, family, index) if heads else None
    key_length = _head_length(fields, "key", window)
    value_length = _head_length(fields, "value", window)
    if fields.number("attention.key_length_mla") and fields.number("attention.value_length_mla"):
        value_length = 0  # latent attention derives the values from the cached key
    return Layer(heads * key_length, heads * value_length, window, state_bytes)


def _head_length(fields: Fields, kind: str, window: int | None = None) -> int:
    """Return the length of one attention head's "key" or "value"."""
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
    full_position = 0 if family.full_attention_first else period - 1
    has_full_attention = period and index % period == full_position
    return None if has_full_attention else window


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
    """Count the values of a recurrent state, with the last inputs of its convolution or shift."""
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
