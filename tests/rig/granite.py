"""Converts IBM's Granite 3.1 1B A400M Instruct (Apache-2.0) to a Q8_0 GGUF, without PyTorch.

    granite.py TARGET.gguf

It is a trained mixture of experts (24 layers, 32 experts, 8 used) that is small enough for two
cores. The download takes 2.7 GB beside the target until the conversion ends, and the result 1.4 GB.
"""

import json
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

from fitroom.core.task import Task
from fitroom.models.convert import add_tokenizer, describe, read_weights
from fitroom.models.gguf.writing import write_and_close

REPO = "ibm-granite/granite-3.1-1b-a400m-instruct"
FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


def convert(source, target):
    """Write the GGUF `target` from the publisher's files in the folder `source`."""
    config = json.loads((source / "config.json").read_bytes())
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    template = json.loads((source / "tokenizer_config.json").read_bytes())["chat_template"]
    writer = gguf.GGUFWriter(target, "granitemoe")
    describe(writer, "Granite 3.1 1B A400M Instruct", config)
    writer.add_expert_count(config["num_local_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])
    add_tokenizer(writer, "refact", config, tokenizer, template)
    with (source / "model.safetensors").open("rb") as file:
        for name, tensor in _tensors(config, file):
            is_router = "gate_inp" in name
            kind = gguf.GGMLQuantizationType["F32" if tensor.ndim == 1 or is_router else "Q8_0"]
            writer.add_tensor(name, gguf.quantize(tensor, kind), raw_dtype=kind)
    write_and_close(writer)


def _tensors(config, file):
    """Yield each tensor under the engine's name for it."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE_MOE, config["num_hidden_layers"])
    for name, tensor in read_weights(config, file, Task()):
        if name.endswith(".input_linear.weight"):
            # This holds each expert's gate matrix, and then its up matrix.
            gate, up = np.split(tensor, 2, axis=1)
            layer = name.split(".")[2]
            yield f"blk.{layer}.ffn_gate_exps.weight", gate
            yield f"blk.{layer}.ffn_up_exps.weight", up
        else:
            yield names.get_name(name, [".weight"]), tensor


def main(target):
    with tempfile.TemporaryDirectory(dir=target.parent) as downloads:
        source = snapshot_download(REPO, allow_patterns=FILES, cache_dir=downloads)
        convert(Path(source), target)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
