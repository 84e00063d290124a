"""Hollow models of the catalogue's shapes, at their real size, which the real engine loads."""

from fitroom.models.geometry import geometries
from tests.rig.gguf_files import write_gguf

NOT_QWEN = ("gemma-4-26B-A4B", "gemma-4-12B", "gemma-4-E4B", "gpt-oss-20b", "GLM-4.7-Flash")


def write_catalogue_model(folder, name):
    geometry = geometries()[name]
    settings = {key: list(v) if isinstance(v, tuple) else v for key, v in geometry.settings.items()}
    settings["attention.layer_norm_rms_epsilon"] = 1e-5
    metadata = {f"{geometry.architecture}.{key}": value for key, value in settings.items()}
    metadata["tokenizer.ggml.model"] = "none"
    rows = [
        (tensor, dims, "F32" if len(dims) == 1 or tensor.endswith("bias") else "Q4_0")
        for tensor, dims in geometry.tensors(len(geometry.blocks))
    ]
    return write_gguf(folder / f"{name}.gguf", geometry.architecture, metadata, rows)
