"""The Shape of a catalogue model before its header is read: known geometry, guessed types."""

import functools
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from fitroom.domain.model import Model
from fitroom.domain.shape import Shape, Tensor
from fitroom.models.gguf.header import Header
from fitroom.models.gguf.shape import shape_of
from fitroom.models.gguf.types import BY_NAME
from fitroom.storage.resources import resource

Geometry = Mapping[str, int]  # a header's settings, without the architecture's prefix
_Dims = tuple[int, ...]
_F32_PARTS = ("norm", "ssm_conv1d", "ssm_alpha", "ssm_beta", "ffn_gate_inp")
_LADDER = ("IQ1_M", "IQ2_XXS", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "F16")
_HEADER_BYTES_PER_TOKEN = 44


def approximate_shape(model: Model) -> Shape | None:
    if model.geometry not in _geometries() or not all(file.size_bytes for file in model.files):
        return None
    projector_bytes = (model.projector.size_bytes or 0) if model.projector else 0
    size_bytes = model.size_bytes + ((model.mtp_head.size_bytes or 0) if model.mtp_head else 0)
    shape = _shape(model.geometry, model.mtp_expected, size_bytes)
    return replace(shape, name=model.name, projector_bytes=projector_bytes, approximate=True)


@functools.cache
def _geometries() -> dict[str | None, tuple[str, Geometry]]:
    families = json.loads(resource("geometry.json").read_bytes())
    return {
        name: (architecture + ("moe" if "expert_count" in own else ""), family["shared"] | own)
        for architecture, family in families.items()
        for name, own in family["models"].items()
    }


@functools.lru_cache(maxsize=64)
def _shape(name: str, mtp: bool, size_bytes: int) -> Shape:
    architecture, geometry = _geometries()[name]
    blocks = {"block_count": geometry["block_count"] + mtp, "nextn_predict_layers": int(mtp)}
    metadata = {f"{architecture}.{key}": value for key, value in {**geometry, **blocks}.items()}
    weights_bytes = size_bytes - geometry["vocab_size"] * _HEADER_BYTES_PER_TOKEN
    tensors = _quantised(dict(_tensors(geometry, mtp)), weights_bytes)
    settings = {"general.architecture": architecture, **metadata}
    return shape_of([Header(name, settings, tensors, (), 0, size_bytes)])


def _tensors(geometry: Geometry, mtp: bool) -> Iterator[tuple[str, _Dims]]:
    width, layers = geometry["embedding_length"], geometry["block_count"]
    yield "token_embd.weight", (width, geometry["vocab_size"])
    yield "output_norm.weight", (width,)
    if not geometry.get("tied_output"):
        yield "output.weight", (width, geometry["vocab_size"])
    for index in range(layers + mtp):
        attends = (index + 1) % geometry.get("full_attention_interval", 1) == 0 or index == layers
        parts = _attention(geometry) if attends else _delta_net(geometry)
        parts |= {"attn_norm": (width,), **_feed_forward(geometry)}
        if index == layers:
            parts["nextn.eh_proj"] = (2 * width, width)
        yield from ((f"blk.{index}.{part}.weight", dims) for part, dims in parts.items())


def _attention(geometry: Geometry) -> dict[str, _Dims]:
    width, head = geometry["embedding_length"], geometry["attention.key_length"]
    queries = head * geometry["attention.head_count"]
    keys = head * geometry["attention.head_count_kv"]
    gated = "full_attention_interval" in geometry  # the gate shares the queries' matrix
    return {
        "attn_q": (width, queries * (1 + gated)),
        "attn_k": (width, keys),
        "attn_v": (width, keys),
        "attn_output": (queries, width),
    }


def _delta_net(geometry: Geometry) -> dict[str, _Dims]:
    width, inner = geometry["embedding_length"], geometry["ssm.inner_size"]
    mixed = 2 * geometry["ssm.state_size"] * geometry["ssm.group_count"] + inner
    return {
        "attn_qkv": (width, mixed),
        "attn_gate": (width, inner),
        "ssm_conv1d": (geometry["ssm.conv_kernel"], mixed),
        "ssm_alpha": (width, geometry["ssm.time_step_rank"]),
        "ssm_beta": (width, geometry["ssm.time_step_rank"]),
        "ssm_out": (inner, width),
    }


def _feed_forward(geometry: Geometry) -> dict[str, _Dims]:
    width, inner = geometry["embedding_length"], geometry["feed_forward_length"]
    parts: dict[str, _Dims] = {
        "ffn_gate": (width, inner),
        "ffn_up": (width, inner),
        "ffn_down": (inner, width),
    }
    if not (experts := geometry.get("expert_count")):
        return parts
    routed = {f"{part}_exps": (*dims, experts) for part, dims in parts.items()}
    shared = {f"{part}_shexp": dims for part, dims in parts.items()}
    return {"ffn_gate_inp": (width, experts), **routed, **shared}


def _quantised(tensors: Mapping[str, _Dims], weights_bytes: int) -> tuple[Tensor, ...]:
    """Publishers keep some tensors precise; the bulk gets whatever the file's size leaves."""
    counts = {name: math.prod(dims) for name, dims in tensors.items()}
    mean_bits = 8 * weights_bytes / sum(counts.values())
    has_experts = any("_exps" in name for name in tensors)
    precise = {name: _precise_bits(name, mean_bits, has_experts) for name in tensors}
    left_bits = 8 * weights_bytes - sum(counts[name] * (precise[name] or 0) for name in tensors)
    bulk_bits = max(left_bits / sum(counts[name] for name in tensors if not precise[name]), 1)
    bits = {name: precise[name] or bulk_bits for name in tensors}
    types = {value: _nearest_type(value) for value in set(bits.values())}
    return tuple(
        Tensor(name, dims, types[bits[name]], round(counts[name] * bits[name] / 8))
        for name, dims in tensors.items()
    )


def _precise_bits(name: str, mean_bits: float, has_experts: bool) -> float | None:
    if any(part in name for part in _F32_PARTS):
        return BY_NAME["F32"].bits
    if has_experts and "_exps" not in name:
        return max(BY_NAME["Q8_0" if mean_bits > 3.5 else "Q6_K"].bits, mean_bits)
    if name == "output.weight":
        return max(BY_NAME["Q6_K"].bits, mean_bits)
    return None


def _nearest_type(bits: float) -> str:
    return min((*_LADDER, "F32"), key=lambda name: abs(BY_NAME[name].bits - bits))
