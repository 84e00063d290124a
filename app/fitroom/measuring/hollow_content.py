"""The few tensors of a hollow model that cannot be left as zeros, and what goes into them.

Arithmetic on zeros takes as long as on weights. What zeros change is the path through a mixture
of experts: every token would reach the same few, which would then sit in the processor's cache.
"""

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fitroom.domain.shape import Tensor
from fitroom.models.gguf.types import BY_NAME

_CHUNK_BYTES = 8 << 20
_DRAFTED_ROWS = 4096
_FLOATS = ("F32", "F16", "BF16")
# Any two of these bytes make a small, finite float16, so every block's scale is sound.
_SMALL_SCALES = bytes(byte & 0x8F | 4 for byte in range(256))
_MXFP4_SCALE = 120  # 2⁻⁷

_ONES = re.compile(r"(norm.*|scale|rope_\w+)\.weight$|\.scale$")
_ROUTING = re.compile(r"^token_embd\.weight$|\.ffn_gate_inp\.weight$")
_DRAFTING = re.compile(r"\.nextn\.(eh_proj|embed_tokens)\.weight$")
_OUTPUT = re.compile(r"^output\.weight$|\.nextn\.shared_head_head\.weight$")


@dataclass(frozen=True)
class Filling:
    """The start of a tensor: noise, or one value repeated."""

    tensor: Tensor
    size_bytes: int
    value: float | None = None

    def chunks(self) -> Iterator[bytes]:
        kind = BY_NAME.get(self.tensor.type)
        block_bytes = kind.block_bytes if kind else 1
        chunk = self._chunk(min(self.size_bytes, _CHUNK_BYTES) // block_bytes, block_bytes)
        for start in range(0, self.size_bytes, len(chunk)):
            yield chunk[: self.size_bytes - start]

    def _chunk(self, blocks: int, block_bytes: int) -> bytes:
        chance = np.random.default_rng(zlib.crc32(self.tensor.name.encode()))
        if self.value is not None:
            return _encode(np.full(blocks, self.value, np.float32), self.tensor.type)
        if self.tensor.type in _FLOATS:
            return _encode(chance.standard_normal(blocks, np.float32) / 50, self.tensor.type)
        noise = bytearray(chance.bytes(blocks * block_bytes).translate(_SMALL_SCALES))
        if self.tensor.type == "MXFP4":
            noise[::block_bytes] = bytes([_MXFP4_SCALE]) * blocks
        return bytes(noise)


def filling(tensor: Tensor, has_experts: bool, drafts: bool) -> Filling | None:
    name, size_bytes = tensor.name, tensor.size_bytes
    if not size_bytes:
        return None
    if tensor.type in _FLOATS and _ONES.search(name):
        return Filling(tensor, size_bytes, 1.0)
    if tensor.type in _FLOATS and name.endswith(".ssm_a"):
        return Filling(tensor, size_bytes, -1.0)  # a state that decays
    if has_experts and (_ROUTING.search(name) or (drafts and _DRAFTING.search(name))):
        return Filling(tensor, size_bytes)
    if has_experts and drafts and _OUTPUT.search(name) and tensor.dims:
        # A draft is the likeliest token, so some logits must differ, or it is always the same.
        rows = tensor.dims[-1]
        return Filling(tensor, size_bytes // rows * min(rows, _DRAFTED_ROWS)) if rows else None
    return None


def _encode(values: NDArray[np.floating], kind: str) -> bytes:
    if kind == "BF16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype("<u2").tobytes()
    return values.astype("<f4" if kind == "F32" else "<f2").tobytes()
