"""The Shape of a catalogue model before its header is read: known geometry, guessed types."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import msgspec

from fitroom.core.model import Model
from fitroom.core.shape import Shape, Tensor
from fitroom.models.gguf.header import Header
from fitroom.models.gguf.shape import shape_of
from fitroom.models.gguf.types import BY_NAME
from fitroom.storage.resources import resource

_Dims = tuple[int, ...]
_F32_PARTS = ("norm", "ssm_conv1d", "ssm_alpha", "ssm_beta", "ffn_gate_inp", ".bias")
_LADDER = ("IQ1_M", "IQ2_XXS", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "F16")
_HEADER_BYTES_PER_TOKEN = 44


@dataclass(frozen=True)
class Geometry:
    """A header's summary, as `python -m tests.catalogue` writes it."""

    architecture: str
    settings: dict[str, bool | int | float | tuple[bool | int | float, ...]]  # without the prefix
    outside: dict[str, _Dims]  # the tensors of no block
    kinds: tuple[dict[str, _Dims], ...]  # the tensors of each kind of block
    blocks: tuple[int, ...]  # the kind of each block; those of an MTP head come last

    def count(self, key: str) -> int:
        value = self.settings.get(key)
        return value if isinstance(value, int) else 0

    def tensors(self, block_count: int) -> Iterator[tuple[str, _Dims]]:
        yield from self.outside.items()
        for number, kind in enumerate(self.blocks[:block_count]):
            yield from ((f"blk.{number}.{part}", dims) for part, dims in self.kinds[kind].items())


def approximate_shape(model: Model) -> Shape | None:
    """Estimate a model's Shape from the catalogue, or return None if too little is known."""
    if model.geometry not in geometries() or not all(file.size_bytes for file in model.files):
        return None
    projector_bytes = (model.projector.size_bytes or 0) if model.projector else 0
    size_bytes = model.size_bytes
    if model.mtp_head:
        size_bytes += model.mtp_head.size_bytes or 0
    shape = _shape(model.geometry, model.mtp_expected, size_bytes)
    return replace(shape, name=model.name, projector_bytes=projector_bytes, approximate=True)


def approximate_bits(model: Model) -> float | None:
    """Estimate the bits per weight, which is much quicker than building the model's Shape."""
    if model.geometry is None or model.geometry not in geometries():
        return None
    return 8 * model.size_bytes / _weights(model.geometry, model.mtp_expected)


def resized(shape: Shape, size_bytes: int) -> Shape:
    """Estimate the Shape of another quant of the same model, from its file size."""
    weights_bytes = size_bytes - shape.vocab_size * _HEADER_BYTES_PER_TOKEN
    tensors = _quantised({tensor.name: tensor.dims for tensor in shape.tensors}, weights_bytes)
    return replace(shape, tensors=tensors, approximate=True)


@functools.cache
def geometries() -> dict[str, Geometry]:
    return msgspec.json.decode(resource("geometry.json").read_bytes(), type=dict[str, Geometry])


def _block_count(geometry: Geometry, mtp: bool) -> int:
    return len(geometry.blocks) - (0 if mtp else geometry.count("nextn_predict_layers"))


@functools.cache
def _weights(name: str, mtp: bool) -> int:
    geometry = geometries()[name]
    return sum(math.prod(dims) for _, dims in geometry.tensors(_block_count(geometry, mtp)))


@functools.lru_cache(maxsize=64)
def _shape(name: str, mtp: bool, size_bytes: int) -> Shape:
    geometry = geometries()[name]
    architecture = geometry.architecture
    count = _block_count(geometry, mtp)
    head = {} if mtp else {"nextn_predict_layers": 0}
    settings = {**geometry.settings, **head, "block_count": count}
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    weights_bytes = size_bytes - geometry.count("vocab_size") * _HEADER_BYTES_PER_TOKEN
    tensors = _quantised(dict(geometry.tensors(count)), weights_bytes)
    named = {"general.architecture": architecture, **metadata}
    return shape_of([Header(name, named, tensors, (), 0, size_bytes)])


def _quantised(tensors: Mapping[str, _Dims], weights_bytes: int) -> tuple[Tensor, ...]:
    """Guess each tensor's type and size.

    Publishers keep some tensors at high precision. The rest share what the file's size leaves.
    """
    counts = {name: math.prod(dims) for name, dims in tensors.items()}
    mean_bits = 8 * weights_bytes / sum(counts.values())
    has_experts = any("_exps" in name for name in tensors)
    precise = {name: _precise_bits(name, mean_bits, has_experts) for name in tensors}
    if all(precise.values()):
        precise = dict.fromkeys(tensors)
    left_bits = 8 * weights_bytes - sum(counts[name] * (precise[name] or 0) for name in tensors)
    bulk_bits = max(left_bits / sum(counts[name] for name in tensors if not precise[name]), 1)
    bits = {name: precise[name] or bulk_bits for name in tensors}
    types = {value: _nearest_type(value) for value in set(bits.values())}
    return tuple(
        Tensor(name, dims, types[bits[name]], round(counts[name] * bits[name] / 8))
        for name, dims in tensors.items()
    )


def _precise_bits(name: str, mean_bits: float, has_experts: bool) -> float | None:
    if _stays_f32(name):
        return BY_NAME["F32"].bits
    if has_experts and "_exps" not in name:
        return max(BY_NAME["Q8_0" if mean_bits > 3.5 else "Q6_K"].bits, mean_bits)
    if name == "output.weight":
        return max(BY_NAME["Q6_K"].bits, mean_bits)
    return None


@functools.lru_cache(maxsize=8192)  # every quant of a model has the same names
def _stays_f32(name: str) -> bool:
    return any(part in name for part in _F32_PARTS)


def _nearest_type(bits: float) -> str:
    return min((*_LADDER, "F32"), key=lambda name: abs(BY_NAME[name].bits - bits))
