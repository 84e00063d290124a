"""From the headers of a model's files to its Shape."""

import functools
import re
from collections.abc import Sequence
from dataclasses import replace

from fitroom.core.errors import FitroomError, Fix
from fitroom.core.shape import Layer, Shape, Tensor
from fitroom.models.gguf.cursor import damaged
from fitroom.models.gguf.families import ASSISTANT, FAMILIES, MTP_BUILDS, Family, purpose_of
from fitroom.models.gguf.fields import Fields
from fitroom.models.gguf.header import MAX_KEPT_ITEMS, Header, Skipped
from fitroom.models.gguf.layers import head_length, layer_of

_BLOCK = re.compile(r"blk\.([0-9]{1,6})\.")
_USUAL_CONTEXT = 4096
_COMPANIONS = {
    "mmproj": "a vision projector",
    "adapter": "an adapter for another model",
    "imatrix": "an importance matrix",
}


def shape_of(headers: Sequence[Header], projector_bytes: int = 0) -> Shape:
    """`headers` are those of the shards in order, then that of a separate MTP head, if any."""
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
    layers = tuple(layer_of(fields, family, index, count) for index in range(blocks))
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
        head_length=head_length(fields, "key"),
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
    """The number of the block that holds it, or -1."""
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
    """Its own embeddings and output are loaded only for drafting, so they count with its block."""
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
    """Its blocks are numbered on from the model's, and its embeddings are its output matrix too."""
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
