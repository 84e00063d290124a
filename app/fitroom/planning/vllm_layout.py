"""How vLLM would lay a checkpoint over some cards: what each holds, and how fast it runs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fitroom.core.checkpoint import Checkpoint
from fitroom.core.machine import Gpu
from fitroom.core.units import GIB, MIB

# From published start-up logs: CUDA sees less of a card than its size, and each worker takes
# memory outside PyTorch (0.75 GiB), for activations (1.6) and for CUDA graphs (0.1).
_UNSEEN_MIB = 450
WORKING_MIB = 2490
_MAX_SHARE = 0.92  # vLLM's own default
_CUDA_CONTEXT_MIB = 400  # taken before vLLM compares its share with what is free
# Fitted to two published results for the 35B, on two and on eight RTX 3090s.
_BANDWIDTH_REACHED = 0.7
_LAYER_MS = 0.125
_ALL_REDUCE_MS = 0.015
_MTP_GAIN = 1.25
_PCIE_GBPS = 12


@dataclass(frozen=True)
class Needs:
    """What is asked, whichever cards it lands on."""

    checkpoint: Checkpoint
    slots: int
    draft_tokens: int
    kv_value_bytes: int
    vision: bool
    reserve_mib: int


@dataclass(frozen=True)
class VllmLayout:
    needs: Needs
    gpus: tuple[Gpu, ...]  # on each node
    tensor: int
    pipeline: int
    offload_gib: int = 0  # from each card to RAM

    @property
    def share(self) -> float:
        """One share of their memory applies to all cards, so the fullest sets it."""
        spare_mib = max(self.needs.reserve_mib, _CUDA_CONTEXT_MIB)
        room = min((gpu.free_mib - spare_mib) / gpu.vram_mib for gpu in self.gpus)
        return max(min(math.floor(room * 100) / 100, _MAX_SHARE), 0.01)

    def budget_mib(self, gpu: Gpu) -> int:
        return max(round(self.share * (gpu.vram_mib - _UNSEEN_MIB)), 0)

    @property
    def weights_mib(self) -> int:
        """On the fullest card, before any offload."""
        model = self.needs.checkpoint
        size = self._loaded_bytes * math.ceil(model.layers / self.pipeline) / model.layers
        if self.pipeline > 1:  # the first and last stages also hold a whole vocabulary each
            size += self._embedding_bytes
        return math.ceil(size / self.tensor / MIB)

    @property
    def cache_mib(self) -> int:
        """What is left for the KV cache on the smallest card. Negative where nothing is."""
        weights_mib = self.weights_mib - self.offload_gib * 1024
        return min(map(self.budget_mib, self.gpus)) - weights_mib - WORKING_MIB

    def request_mib(self, context: int) -> float:
        return (self._state_bytes + context * self._token_bytes) / MIB

    @property
    def longest_context(self) -> int:
        room_bytes = self.cache_mib * MIB / self.needs.slots - self._state_bytes
        longest = max(int(room_bytes / max(self._token_bytes, 1)), 0)
        if longest >= self.needs.checkpoint.context_length:
            return self.needs.checkpoint.context_length
        step = 8192 if longest >= 32_768 else 1024
        return longest // step * step

    @property
    def decode_tps(self) -> float | None:
        model = self.needs.checkpoint
        slowest = min(gpu.gbps or 0 for gpu in self.gpus)
        if not slowest:
            return None
        idle_bytes = self._expert_bytes(model.layers) * (
            1 - model.experts_used / (model.expert_count or 1)
        )
        unread = idle_bytes + self._embedding_bytes + self._expert_bytes(model.mtp_layers)
        read_gb = max(model.size_bytes - model.vision_bytes - unread, model.size_bytes / 50) / 1e9
        in_ram = min(self.offload_gib * GIB / MIB / self.weights_mib, 1)
        seconds_per_gb = (1 - in_ram) / (slowest * _BANDWIDTH_REACHED) + in_ram / _PCIE_GBPS
        fixed_ms = model.layers * (_LAYER_MS + _ALL_REDUCE_MS * math.log2(self.tensor))
        seconds = read_gb * seconds_per_gb / self.tensor + fixed_ms / 1000
        return (_MTP_GAIN if self.needs.draft_tokens else 1) / seconds

    @property
    def _loaded_bytes(self) -> float:
        model = self.needs.checkpoint
        unused = 0.0 if self.needs.vision else model.vision_bytes
        unused += 0 if self.needs.draft_tokens else self._expert_bytes(model.mtp_layers)
        return max(model.size_bytes - unused, model.size_bytes / 2, 1)

    @property
    def _embedding_bytes(self) -> int:
        return self.needs.checkpoint.vocab_size * self.needs.checkpoint.hidden_size * 2

    def _expert_bytes(self, layers: int) -> float:
        model = self.needs.checkpoint
        weights = 3 * model.hidden_size * model.sharded_width * model.expert_count
        return weights * layers * model.bytes_per_weight

    @property
    def _token_bytes(self) -> int:
        """KV heads are copied, not cut, once there are more cards than heads."""
        model = self.needs.checkpoint
        layers = math.ceil(model.attention_layers / self.pipeline)
        layers += model.mtp_layers if self.needs.draft_tokens else 0
        heads = math.ceil(model.kv_heads / self.tensor)
        return layers * heads * model.kv_values * self.needs.kv_value_bytes

    @property
    def _state_bytes(self) -> float:
        copies = 1 + self.needs.draft_tokens
        return self.needs.checkpoint.state_bytes * copies / (self.tensor * self.pipeline)


def divides(model: Checkpoint, tensor: int) -> bool:
    return (
        all(count % tensor == 0 for count in model.head_counts)
        and (model.kv_heads % tensor == 0 or tensor % model.kv_heads == 0)
        and (tensor == 1 or model.sharded_width % (tensor * model.block_size) == 0)
    )


def layouts(needs: Needs, gpus: Sequence[Gpu], nodes: int) -> Iterator[VllmLayout]:
    """Every way to use the roomiest cards. Tensor parallelism stays inside a node."""
    roomiest = sorted(gpus, key=lambda gpu: -gpu.free_mib)
    for count in range(1, len(gpus) + 1):
        chosen = tuple(gpu for gpu in gpus if any(gpu is other for other in roomiest[:count]))
        for tensor in range(1, count + 1):
            pipeline = count // tensor * nodes
            if count % tensor == 0 and pipeline <= needs.checkpoint.layers:
                yield VllmLayout(needs, chosen, tensor, pipeline)
