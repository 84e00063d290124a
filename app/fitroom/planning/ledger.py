"""Where every byte goes under one layout, and whether there is room for it."""

import math
from typing import NamedTuple

from fitroom.domain.machine import Gpu
from fitroom.domain.plan import Verdict
from fitroom.domain.units import MIB
from fitroom.planning import caches
from fitroom.planning.compute import Buffers, GpuRole, projector_compute_bytes
from fitroom.planning.devices import is_worker, keeps_upload_buffer
from fitroom.planning.inputs import BufferSettings, Layout, PlanInputs, is_recent
from fitroom.planning.sums import Share

WEIGHTS, KV, STATE, COMPUTE = "Weights", "KV cache", "Recurrent state", "Compute buffers"
MTP, PROJECTOR, EXPERT_CACHE = "MTP cache and buffer", "Image projector", "Expert cache"
DRIVER, PROGRAM, UPLOADS = "Driver", "The engine itself", "Upload buffers"

Parts = dict[str, float]  # bytes, by the names above

# What a back end holds on its GPU beyond the engine's buffers, and what its libraries take of RAM.
_DRIVER_MIB = {"cuda": 140, "rocm": 140}  # Vulkan's pipelines come out of the reserve
_RUNTIME_MIB = {"cuda": 400, "rocm": 400, "vulkan": 130}
_PROGRAM_MIB = 50
_MAPPED = ("auto", "mmap", "mmap+mlock")
_BYTES_PER_VOCABULARY_ENTRY = 400
# The share of its weights in RAM that must stay there for paging to be slow, and not hopeless.
# A mixture reads few of them for each token; a dense model reads them all.
_LEAST_RESIDENT = {"mixture": 0.5, "dense": 0.85}


class Ledger(NamedTuple):
    gpus: tuple[Parts, ...]
    ram: Parts
    verdict: Verdict
    spare_ram_mib: int  # negative where weights must be paged from disk
    overfull: Gpu | None  # the GPU that is furthest over, which only a user's placement can be
    missing_mib: int


def total_mib(parts: Parts) -> int:
    return math.ceil(sum(parts.values()) / MIB)


def ram_share(inputs: PlanInputs, layout: Layout) -> Share:
    share = inputs.sums.running[layout.ram_layers]
    return share._replace(expert_bytes=inputs.sums.expert_bytes[layout.experts_in_ram])


def staging(inputs: PlanInputs, experts_in_ram: int, ram_layers: int) -> tuple[int, bool, bool]:
    """All that a GPU's fixed parts depend on, of what is in RAM."""
    return inputs.sums.staged_bytes[experts_in_ram], experts_in_ram > 0, ram_layers > 0


class Accountant:
    """Counts one job's memory under one set of settings."""

    def __init__(self, inputs: PlanInputs, settings: BufferSettings) -> None:
        self.inputs, self.settings = inputs, settings
        self._buffers = Buffers(inputs, settings)
        self._fixed: dict[object, Parts] = {}  # the search and then the ledger both ask
        self._drafting = settings.draft_tokens > 0
        built_in = inputs.sums.blocks > inputs.sums.layers
        self._holds_draft = self._drafting or (built_in and not is_recent(inputs.capabilities))
        self._corrections = {
            correction.device: correction.mib * MIB
            for correction in inputs.calibration.corrections
            if (correction.model_key, correction.context) == (inputs.sums.key, settings.context)
        }

    def fixed_parts(self, layout: Layout, index: int) -> Parts:
        """What a GPU holds however many layers it gets."""
        group = (layout.gpus[index].id, index, len(layout.gpus))
        key = (group, staging(self.inputs, layout.experts_in_ram, layout.ram_layers))
        if key not in self._fixed:
            self._fixed[key] = self._fixed_parts(layout, index)
        return dict(self._fixed[key])

    def _fixed_parts(self, layout: Layout, index: int) -> Parts:
        inputs, gpu, role = self.inputs, layout.gpus[index], self._role(layout, index)
        compute = self._buffers.on_gpu(gpu, role) + self._corrections.get(gpu.id, 0)
        parts: Parts = {WEIGHTS: 0, KV: 0, STATE: 0, COMPUTE: compute}
        if role.outputs:
            parts[WEIGHTS] = inputs.sums.output.dense_bytes + self._draft_weights(
                layout, on_gpu=True
            )
        if role.outputs and self._drafting:
            parts[MTP] = self._draft_kv() + self._buffers.for_drafts(gpu, role)
        if inputs.options.vision and index == _first_local(layout):
            parts[PROJECTOR] = self._projector()
        if inputs.options.moe_cache_mib and layout.experts_in_ram:
            parts[EXPERT_CACHE] = inputs.options.moe_cache_mib * MIB / len(layout.gpus)
        parts[DRIVER] = _DRIVER_MIB.get(gpu.backend, 0) * MIB
        return parts

    def ledger(self, layout: Layout) -> Ledger:
        gpus = tuple(self._gpu_parts(layout, index) for index in range(len(layout.gpus)))
        ram = self._ram_parts(layout)
        used = [(gpu, total_mib(parts)) for gpu, parts in zip(layout.gpus, gpus, strict=True)]
        unified_mib = sum(mib for gpu, mib in used if gpu.unified)
        spare_mib = self.inputs.machine.ram_free_mib - total_mib(ram) - unified_mib
        over_mib = max((mib - gpu.free_mib for gpu, mib in used), default=0)
        if over_mib > 0:
            overfull = next(gpu for gpu, mib in used if mib - gpu.free_mib == over_mib)
            return Ledger(gpus, ram, Verdict.NO, spare_mib, overfull, over_mib)
        verdict = self._verdict(layout, ram, spare_mib)
        return Ledger(gpus, ram, verdict, spare_mib, None, max(-spare_mib, 0))

    def _verdict(self, layout: Layout, ram: Parts, spare_mib: int) -> Verdict:
        if spare_mib >= 0:
            if not layout.gpus:
                return Verdict.CPU
            return Verdict.SPLIT if layout.uses_ram else Verdict.GPU
        least = _LEAST_RESIDENT["mixture" if self.inputs.sums.expert_names else "dense"]
        lookups = self.inputs.sums.lookup_bytes  # a row at a time, so they page well
        pageable = lookups + (1 - least) * (ram[WEIGHTS] - lookups)
        can_page = self.inputs.options.load_mode in (None, "auto", "mmap")
        return Verdict.DISK if can_page and -spare_mib * MIB <= pageable else Verdict.NO

    def _gpu_parts(self, layout: Layout, index: int) -> Parts:
        start, stop = layout.bounds[index : index + 2]
        share = self.inputs.sums.share(start, stop, layout.experts_in_ram)
        parts = self.fixed_parts(layout, index)
        parts[WEIGHTS] += share.dense_bytes + share.expert_bytes
        parts[KV] = caches.kv_bytes(self.inputs.sums, share, self.settings)
        parts[STATE] = caches.state_bytes(share, self.settings)
        return parts

    def _ram_parts(self, layout: Layout) -> Parts:
        inputs, sums, share = self.inputs, self.inputs.sums, ram_share(self.inputs, layout)
        weights = sums.lookup_bytes + share.dense_bytes + share.expert_bytes
        if not layout.gpus and not sums.output_is_tied:
            weights += sums.output.dense_bytes
        role = self._role(layout, 0)
        buffers = self._buffers
        parts: Parts = {
            WEIGHTS: weights + self._draft_weights(layout, on_gpu=False),
            KV: caches.kv_bytes(sums, share, self.settings),
            STATE: caches.state_bytes(share, self.settings),
            COMPUTE: buffers.beside_gpus(role) if layout.gpus else buffers.on_processor(),
        }
        if self._drafting and layout.gpus:
            parts[MTP] = buffers.beside_gpus(GpuRole(pipelined=role.pipelined))
        elif self._drafting:
            parts[MTP] = self._draft_kv() + buffers.for_drafts(None, role)
        if inputs.options.vision and _first_local(layout) is None:
            parts[PROJECTOR] = self._projector()
        # We map a file only when RAM is tight, and then the embeddings page out to make this room.
        if inputs.options.load_mode in _MAPPED:
            parts[UPLOADS] = self._upload_buffers(layout)
        runtime_mib = max((_RUNTIME_MIB.get(gpu.backend, 0) for gpu in layout.gpus), default=0)
        vocabulary = inputs.shape.vocab_size * _BYTES_PER_VOCABULARY_ENTRY
        parts[PROGRAM] = (_PROGRAM_MIB + runtime_mib) * MIB + vocabulary
        return parts

    def _upload_buffers(self, layout: Layout) -> int:
        """Each is as large as the largest tensor that went through it."""
        sums = self.inputs.sums
        in_a_layer = max(sums.largest_dense_bytes, sums.largest_expert_bytes)
        return sum(
            max(in_a_layer, sums.output.dense_bytes if gpu is layout.gpus[-1] else 0)
            for gpu in filter(keeps_upload_buffer, layout.gpus)
        )

    def _role(self, layout: Layout, index: int) -> GpuRole:
        stages = index == _first_local(layout)
        several = len(layout.gpus) > 1 and not any(map(is_worker, layout.gpus))
        return GpuRole(
            outputs=index == len(layout.gpus) - 1,
            staged_expert_bytes=self.inputs.sums.staged_bytes[layout.experts_in_ram]
            if stages
            else 0,
            stages_layers=stages and layout.ram_layers > 0,
            pipelined=several and not layout.uses_ram,
        )

    def _draft_weights(self, layout: Layout, on_gpu: bool) -> int:
        if not self._holds_draft:
            return 0
        sums = self.inputs.sums
        experts_in_ram = sums.draft.expert_bytes if layout.draft_experts_in_ram else 0
        whole = sums.draft.dense_bytes + sums.draft.expert_bytes + sums.draft_output_bytes
        if on_gpu:
            return whole - experts_in_ram
        return sums.draft_lookup_bytes + (experts_in_ram if layout.gpus else whole)

    def _draft_kv(self) -> float:
        return caches.draft_kv_bytes(self.inputs, self.settings)

    def _projector(self) -> float:
        size = self.inputs.shape.projector_bytes
        return size + projector_compute_bytes(size)


def _first_local(layout: Layout) -> int | None:
    for index, gpu in enumerate(layout.gpus):
        if not is_worker(gpu):
            return index
    return None
