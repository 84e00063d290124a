"""The engine's compute buffers: the peak of what is alive while one micro-batch runs.

The terms are those of its graph. Their factors were read off b11669 and b9222 under Vulkan, and
off published CUDA logs; `./run benchmarks planner` states what error remains.
"""

from typing import NamedTuple

from fitroom.domain.machine import Gpu
from fitroom.domain.units import GIB, MIB
from fitroom.planning import caches
from fitroom.planning.inputs import BufferSettings, PlanInputs, is_recent

_PIPELINE_COPIES = 4  # of a graph's inputs, so that several cards can work on one prompt
_VULKAN_BLOCK_BYTES = GIB  # a larger tensor gets an allocation of its own, and shares nothing
_UNPACKS_KV = ("cuda", "rocm")  # their flash attention copies a quantised layer to f16


class GpuRole(NamedTuple):
    """What a GPU does besides running its own layers."""

    outputs: bool = True
    staged_expert_bytes: int = 0  # prompts run here, so weights in RAM are copied over in turn
    stages_layers: bool = False
    pipelined: bool = False


class Buffers:
    def __init__(self, inputs: PlanInputs, settings: BufferSettings) -> None:
        sums, tokens = inputs.sums, min(settings.ubatch, settings.context * settings.slots)
        self._inputs, self._settings = inputs, settings
        self._recent = is_recent(inputs.capabilities)
        self._cells = caches.cells(settings.context)
        self._mask = 2 * tokens * (self._cells + caches.window_cells(sums, settings))
        self._activations = 4 * tokens * sums.activation_floats
        self._residual = 4 * tokens * inputs.shape.embedding_length
        served = settings.slots * (1 + settings.draft_tokens) if self._recent else tokens
        self._logits = 4 * (settings.outputs or served) * inputs.shape.vocab_size

    def on_gpu(self, gpu: Gpu, role: GpuRole) -> float:
        sums, kv = self._inputs.sums, self._settings.kv
        layer_kv = sums.widest_layer_values * self._cells * self._settings.slots
        peaks: list[float] = [self._activations]
        if tensor := role.staged_expert_bytes:
            # The last of them leave a hole that the next cannot use, so those count twice.
            peaks += [2 * tensor + self._activations / 3, self._activations + 0.55 * tensor]
            peaks.append(sums.largest_expert_bytes + 0.75 * self._activations)
        if role.stages_layers:
            peaks.append(1.25 * self._activations + sums.largest_dense_bytes / 4)
        if role.stages_layers and self._recent:
            peaks.append(layer_kv * caches.BYTES_PER_VALUE[kv] + 0.75 * self._activations)
        if gpu.backend in _UNPACKS_KV and caches.is_quantised(kv):
            peaks.append(2 * layer_kv + self._activations)
        layers = self._with_mask(max(peaks), self._is_pipelined(gpu, role))
        return self._with_logits(layers, gpu) if role.outputs else layers

    def for_drafts(self, gpu: Gpu | None, role: GpuRole) -> float:
        pipelined = gpu is not None and self._is_pipelined(gpu, role)
        block = max(self._with_mask(0.7 * self._activations, pipelined), 0.92 * self._activations)
        return self._with_logits(block, gpu)

    def on_processor(self) -> float:
        return self._with_logits(self._with_mask(self._activations, pipelined=False), None)

    def beside_gpus(self, role: GpuRole) -> float:
        """The inputs of a graph wait in RAM."""
        copies = _PIPELINE_COPIES if role.pipelined and self._recent else 1
        inputs = self._mask * (1 if self._recent else 2) * copies + 4 * self._residual
        return inputs + (self._activations / 3 if role.stages_layers else 0)

    def _is_pipelined(self, gpu: Gpu, role: GpuRole) -> bool:
        return role.pipelined and (self._recent or gpu.backend != "vulkan")

    def _with_mask(self, peak: float, pipelined: bool) -> float:
        if pipelined:
            masks = self._mask * (_PIPELINE_COPIES if self._recent else 2 * _PIPELINE_COPIES + 1)
            return masks + peak + 9 * self._residual
        if self._recent:
            return self._mask + peak
        # Older builds send the mask as f32 and convert it, so for a moment both exist.
        return max(self._mask + peak, 3 * self._mask + peak / 2)

    def _with_logits(self, layers: float, gpu: Gpu | None) -> float:
        if gpu and gpu.backend == "vulkan" and self._logits > _VULKAN_BLOCK_BYTES:
            return layers + self._logits
        return max(layers, self._logits + 3 * self._residual)


def projector_compute_bytes(projector_bytes: int) -> float:
    """For the largest image: 248 MiB beside Qwen3.6's 888 MiB, and 76 beside next to nothing."""
    return 76 * MIB + 0.194 * min(projector_bytes, GIB)
