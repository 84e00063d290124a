"""Converts the starter model from bfloat16 safetensors to a Q8_0 GGUF, without PyTorch."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
from numpy.typing import NDArray

from fitroom.core.task import Progress, Task
from fitroom.models.gguf.writing import write_and_close


def convert(sources: Mapping[str, Path], target: Path, task: Task) -> None:
    """Write the GGUF file.

    `sources` are the publisher's files by name. They are trusted, as their checksums were checked.
    """
    config = json.loads(sources["config.json"].read_bytes())
    tokenizer = json.loads(sources["tokenizer.json"].read_bytes())
    chat = json.loads(sources["tokenizer_config.json"].read_bytes())
    writer = gguf.GGUFWriter(target, "llama")
    describe(writer, "SmolLM2 135M Instruct", config)
    add_tokenizer(writer, "smollm", config, tokenizer, chat["chat_template"])
    with sources["model.safetensors"].open("rb") as file:
        _add_weights(writer, config, file, task)
    write_and_close(writer)
    with target.open("r+b") as written:
        os.fsync(written.fileno())


def describe(writer: gguf.GGUFWriter, name: str, config: Mapping[str, Any]) -> None:
    """Add the model's name, and the dimensions from its config.json."""
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(
    writer: gguf.GGUFWriter,
    pre_tokenizer: str,
    config: Mapping[str, Any],
    tokenizer: Mapping[str, Any],
    template: str,
) -> None:
    """Add a byte-pair vocabulary from tokenizer.json, and the chat template."""
    merges = tokenizer["model"]["merges"]
    special = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | special
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType["CONTROL" if t in special else "NORMAL"] for t in tokens]
    )
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)


def _add_weights(
    writer: gguf.GGUFWriter, config: Mapping[str, Any], file: BinaryIO, task: Task
) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in read_weights(config, file, task):
        kind = gguf.GGMLQuantizationType["Q8_0" if tensor.ndim == 2 else "F32"]
        gguf_name = names.get_name(name, [".weight"]) or name
        writer.add_tensor(gguf_name, gguf.quantize(tensor, kind), raw_dtype=kind)


def read_weights(
    config: Mapping[str, Any], file: BinaryIO, task: Task
) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """Yield each tensor of a safetensors file by name, with its rows in the engine's order."""
    table_bytes = int.from_bytes(file.read(8), "little")
    table = json.loads(file.read(table_bytes))
    table.pop("__metadata__", None)
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for number, (name, entry) in enumerate(table.items()):
        task.cancel.check()
        task.report(Progress("Converting the starter model", number, len(table)))
        first, last = entry["data_offsets"]
        file.seek(8 + table_bytes + first)
        widened = np.frombuffer(file.read(last - first), np.uint16).astype(np.uint32)
        widened <<= 16  # a bfloat16 is the upper half of a float32
        tensor = widened.view(np.float32).reshape(entry["shape"])
        count = heads.get(name.split(".")[-2])
        if count:
            tensor = _interleave(tensor, count)
        yield name, tensor


def _interleave(matrix: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """Reorder rows from split-half rotary pairs to the adjacent pairs that the engine rotates."""
    return matrix.reshape(heads, 2, -1, matrix.shape[1]).swapaxes(1, 2).reshape(matrix.shape)
