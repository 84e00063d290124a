"""GGUF files with any settings and tensors, written by the gguf package. The weights are holes."""

import math

import gguf
import numpy as np

from tests.rig.holes import extend


def write_gguf(path, architecture, metadata=None, tensors=(), alignment=None):
    """Each tensor is a name, its dimensions in GGUF order, and a type's name."""
    writer = gguf.GGUFWriter(None, architecture)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in (metadata or {}).items():
        if isinstance(value, gguf.GGUFValue):
            writer.add_key_value(key, value.value, value.type, value.sub_type)
        elif type(value) is int:
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    data_bytes = 0
    for name, dims, type_name in tensors:
        kind = gguf.GGMLQuantizationType[type_name]
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size_bytes = math.prod(dims) // block_values * block_bytes
        writer.add_tensor_info(name, dims[::-1], np.dtype(np.float32), size_bytes, kind)
        data_bytes += writer.ggml_pad(size_bytes, writer.data_alignment)
    path.parent.mkdir(parents=True, exist_ok=True)
    writer.write_header_to_file(path)
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    extend(path, writer.ggml_pad(path.stat().st_size, writer.data_alignment) + data_bytes)
    return path
