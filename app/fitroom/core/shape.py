"""What a GGUF header says about a model's size in memory."""

from dataclasses import dataclass
from typing import Literal

Purpose = Literal["chat", "embedding", "drafting"]  # a drafter runs only beside another model


@dataclass(frozen=True)
class Tensor:
    name: str
    dims: tuple[int, ...]  # in GGUF order, fastest first
    type: str  # "Q4_K", "F16"…
    size_bytes: int


@dataclass(frozen=True)
class Layer:
    """What one block keeps for each sequence."""

    key_values: int = 0  # KV cache elements for each token: KV heads × key length
    value_values: int = 0  # 0 under latent attention, and both 0 without attention
    window: int | None = None  # tokens, under sliding-window attention
    state_bytes: int = 0  # of a recurrent layer


@dataclass(frozen=True)
class Shape:
    """A model's architecture and tensors: all that the planner needs from its files."""

    architecture: str
    name: str
    tensors: tuple[Tensor, ...]  # of every shard, and of a separate MTP head
    layers: tuple[Layer, ...]  # without the MTP blocks
    mtp_layers: tuple[Layer, ...]  # numbered on from the last layer; empty without a head
    context_length: int
    embedding_length: int
    head_count: int
    head_length: int  # of a key
    vocab_size: int
    expert_count: int = 0
    experts_used: int = 0
    projector_bytes: int = 0  # 0 where there is no vision projector
    modelled: bool = True  # False where `layers` cannot be trusted for this architecture
    approximate: bool = False  # True where this comes from the catalogue and not from a header
    mtp_build: int = 0  # the oldest engine build known to draft with this head
    block_count: int | None = None  # the main file's count, by which the engine assigns layers
    purpose: Purpose = "chat"
    pooling_type: int = 0  # of an embedding model, by GGUF's numbers
    draft: "Shape | None" = None  # of a draft model that is loaded beside it
