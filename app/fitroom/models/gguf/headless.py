"""Copies a model without its MTP head, for an engine that would refuse the whole file."""

import re
import struct
from pathlib import Path
from typing import BinaryIO

from fitroom.core.task import Progress, Task
from fitroom.models.gguf.header import Header, aligned

# Builds from before MTP skip the head of other architectures, but mistake these heads for a layer.
_REFUSED = ("qwen35", "qwen35moe")
_CHUNK_BYTES = 1 << 20
_UINT32 = 4


def needs_copy(header: Header) -> bool:
    """Return whether an engine without MTP refuses this file, but could load a headless copy."""
    architecture = header.metadata.get("general.architecture")
    head = header.metadata.get(f"{architecture}.nextn_predict_layers")
    return architecture in _REFUSED and bool(head) and header.metadata.get("split.count", 1) == 1


def write_without_head(source: Path, header: Header, target: Path, task: Task) -> None:
    """Copy the GGUF file `source` to `target`, leaving out the blocks of its MTP head."""
    prefix = header.metadata["general.architecture"]
    blocks_key = f"{prefix}.block_count"
    head_key = f"{prefix}.nextn_predict_layers"
    layers = header.metadata[blocks_key] - header.metadata[head_key]
    alignment = header.metadata.get("general.alignment", 32)
    with source.open("rb") as original, target.open("wb") as copy:
        raw = original.read(header.data_offset)
        at = raw.rindex(_string(header.tensors[0].name))
        start = _with_number(_with_number(raw[:at], blocks_key, layers), head_key, 0)
        rows = []
        moves = []
        size_bytes = 0
        for tensor, offset in zip(header.tensors, header.offsets, strict=True):
            # A row is the name, the rank, the dimensions and the type. The offset follows it.
            row = raw[at : at + len(_string(tensor.name)) + 4 + 8 * len(tensor.dims) + 4]
            at += len(row) + 8
            block = re.match(r"blk\.(\d{1,6})\.", tensor.name)
            if not block or int(block[1]) < layers:
                rows.append(row + struct.pack("<Q", size_bytes))
                moves.append((header.data_offset + offset, size_bytes, tensor.size_bytes))
                size_bytes += aligned(tensor.size_bytes, alignment)
        copy.write(start[:8] + struct.pack("<Q", len(rows)) + start[16:] + b"".join(rows))
        data_offset = aligned(copy.tell(), alignment)
        for old, new, length in moves:
            task.cancel.check()
            task.report(Progress("Copying the model without its MTP head", new, size_bytes))
            original.seek(old)
            copy.seek(data_offset + new)
            _copy(original, copy, length)
        copy.truncate(data_offset + size_bytes)


def _copy(original: BinaryIO, copy: BinaryIO, length: int) -> None:
    for done in range(0, length, _CHUNK_BYTES):
        chunk = original.read(min(_CHUNK_BYTES, length - done))
        if chunk == bytes(len(chunk)):
            copy.seek(len(chunk), 1)  # a sparse file stays sparse
        else:
            copy.write(chunk)


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _with_number(metadata: bytes, key: str, value: int) -> bytes:
    field = _string(key) + struct.pack("<I", _UINT32)
    before, found, after = metadata.partition(field)
    if not found:
        return metadata
    return before + found + struct.pack("<I", value) + after[4:]
