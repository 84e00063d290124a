"""Reads a Transformers config.json into a Checkpoint."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from fitroom.core.checkpoint import Checkpoint
from fitroom.core.errors import FitroomError
from fitroom.storage.resources import resource

MAX_CONFIG_BYTES = 5_000_000  # a quantised model's config lists every unquantised module
_MAX_NUMBER = 1 << 27
_HALF = 2  # bytes


@dataclass(frozen=True)
class _TextConfig:
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    vocab_size: int = 0
    max_position_embeddings: int = 4096
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    kv_lora_rank: int | None = None
    qk_rope_head_dim: int | None = None
    intermediate_size: int | None = None
    moe_intermediate_size: int | None = None
    num_experts: int | None = None
    num_local_experts: int | None = None
    n_routed_experts: int | None = None
    num_experts_per_tok: int | None = None
    layer_types: tuple[str, ...] | None = None
    full_attention_interval: int | None = None
    linear_num_key_heads: int = 0
    linear_num_value_heads: int = 0
    linear_key_head_dim: int = 0
    linear_value_head_dim: int = 0
    linear_conv_kernel_dim: int = 1
    mtp_num_hidden_layers: int | None = None
    num_nextn_predict_layers: int | None = None


@dataclass(frozen=True)
class _Vision:
    depth: int = 0
    num_hidden_layers: int = 0
    hidden_size: int = 0


@dataclass(frozen=True)
class _Quantisation:
    quant_method: str = ""
    bits: int | None = None
    weight_block_size: tuple[int, ...] | None = None
    group_size: int | None = None


@dataclass(frozen=True)
class _Config:
    model_type: str = ""
    text_config: dict[str, Any] | None = None
    vision_config: _Vision | None = None
    quantization_config: _Quantisation | None = None


def read_checkpoint(ref: str, config_text: str, size_bytes: int) -> Checkpoint:
    """Parse the text of a config.json. `size_bytes` is the size of the weights."""
    try:
        # Python wrote it, so it may hold Infinity, which a strict reader refuses.
        return _checkpoint(ref, json.loads(config_text), size_bytes)
    except (ValueError, RecursionError) as error:
        message = f"The config.json of {ref} does not describe a language model: {error}."
        raise FitroomError("bad_config", message) from error


def catalogued_checkpoints() -> dict[str, Checkpoint]:
    """Return the catalogue's checkpoints by repository, for planning without the hub."""
    listed = json.loads(resource("checkpoints.json").read_bytes())
    return {
        ref: replace(
            _checkpoint(ref, listed["configs"][e["config"]] | e["changes"], e["bytes"]),
            approximate=True,
        )
        for ref, e in listed["repositories"].items()
    }


def _checkpoint(ref: str, fields: Mapping[str, Any], size_bytes: int) -> Checkpoint:
    config = msgspec.convert(fields, _Config, strict=False)
    text = msgspec.convert(config.text_config or fields, _TextConfig, strict=False)
    numbers = [value for value in vars(text).values() if isinstance(value, int)]
    needed = (text.hidden_size, text.num_hidden_layers, text.num_attention_heads)
    if min(*needed, text.max_position_embeddings) < 1 or min(numbers) < 0:
        raise ValueError("one of its sizes is zero or negative")
    if max(numbers) > _MAX_NUMBER:
        raise ValueError(f"one of its sizes is above {_MAX_NUMBER:,}")
    quant = config.quantization_config or _Quantisation()
    vision = config.vision_config
    method = quant.quant_method.lower()
    heads = text.num_attention_heads
    latent = text.kv_lora_rank
    head_length = text.head_dim or text.hidden_size // heads
    attention_layers = _attention_layers(text)
    depth = (vision.depth or vision.num_hidden_layers) if vision else 0
    if latent:
        kv_heads = 1
        kv_values = latent + (text.qk_rope_head_dim or 0)
    else:
        kv_heads = text.num_key_value_heads or heads
        kv_values = 2 * head_length
    return Checkpoint(
        ref=ref,
        size_bytes=size_bytes,
        model_type=config.model_type.lower(),
        quant=method.upper() or "BF16",
        bytes_per_weight=(quant.bits or {"": 16, "fp8": 8}.get(method, 4)) / 8,
        layers=text.num_hidden_layers,
        attention_layers=attention_layers,
        kv_heads=kv_heads,
        kv_values=kv_values,
        hidden_size=text.hidden_size,
        vocab_size=text.vocab_size,
        context_length=text.max_position_embeddings,
        head_counts=(heads, text.linear_num_key_heads, text.linear_num_value_heads),
        sharded_width=text.moe_intermediate_size or text.intermediate_size or 0,
        block_size=max(*(quant.weight_block_size or ()), quant.group_size or 1, 1),
        state_bytes=_state_bytes(text) * (text.num_hidden_layers - attention_layers),
        mtp_layers=text.mtp_num_hidden_layers or text.num_nextn_predict_layers or 0,
        expert_count=text.num_experts or text.num_local_experts or text.n_routed_experts or 0,
        experts_used=text.num_experts_per_tok or 0,
        # A transformer layer has about 12 × width² weights. The vision tower is not quantised.
        vision_bytes=12 * depth * vision.hidden_size**2 * _HALF if vision else 0,
    )


def _attention_layers(text: _TextConfig) -> int:
    """Count the layers with a KV cache. A sliding-window layer counts in full, to be safe."""
    if text.layer_types:
        recurrent = sum(kind in ("linear_attention", "mamba") for kind in text.layer_types)
        return max(text.num_hidden_layers - recurrent, 0)
    return text.num_hidden_layers // (text.full_attention_interval or 1)


def _state_bytes(text: _TextConfig) -> int:
    keys = text.linear_num_key_heads * text.linear_key_head_dim
    values = text.linear_num_value_heads * text.linear_value_head_dim
    convolution = max(text.linear_conv_kernel_dim - 1, 0) * (2 * keys + values) * _HALF
    return convolution + values * text.linear_key_head_dim * 4
