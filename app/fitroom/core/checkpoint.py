"""A model in safetensors files, as far as its config.json and their sizes describe it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Checkpoint:
    ref: str  # a repository or a folder
    size_bytes: int
    model_type: str
    quant: str
    bytes_per_weight: float
    layers: int
    attention_layers: int  # the rest are recurrent
    kv_heads: int
    kv_values: int  # for each token, attention layer and KV head
    hidden_size: int
    vocab_size: int
    context_length: int
    head_counts: tuple[int, ...]  # every count that the tensor size must divide
    sharded_width: int  # of the narrowest feed-forward matrix, which tensor parallelism cuts
    block_size: int = 1  # of the quantisation; a cut may not fall inside a block
    state_bytes: int = 0  # of all the recurrent layers, for one sequence
    mtp_layers: int = 0
    expert_count: int = 0
    experts_used: int = 0
    vision_bytes: int = 0
    thinks: bool | None = None  # by its chat template; None where that could not be read
    approximate: bool = False  # from the catalogue's copy
