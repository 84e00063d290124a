"""Converts paraphrase-multilingual-MiniLM-L12-v2 (Apache-2.0) to a Q8_0 GGUF, without PyTorch.

    minilm.py TARGET.gguf

It is a trained BERT of Sentence Transformers that embeds 50 languages, with XLM-R's vocabulary.
"""

import base64
import json
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

from fitroom.models.gguf.writing import write_and_close

REPO = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
FILES = ["config.json", "model.safetensors", "tokenizer.json"]


def convert(source, target):
    """Write the GGUF `target` from the publisher's files in the folder `source`."""
    config = json.loads((source / "config.json").read_bytes())
    writer = gguf.GGUFWriter(target, "bert")
    writer.add_name(REPO.partition("/")[2])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    tokens = _add_vocabulary(writer, json.loads((source / "tokenizer.json").read_bytes()))
    writer.add_token_type_count(config["type_vocab_size"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, tensor in _tensors(source / "model.safetensors"):
        is_matrix = name.startswith("encoder.") and tensor.ndim == 2
        if "word_embeddings" in name:
            tensor = tensor[:tokens]  # The rest is padding.
            is_matrix = True
        kind = gguf.GGMLQuantizationType["Q8_0" if is_matrix else "F32"]
        gguf_name = names.get_name(name, [".weight", ".bias"])
        writer.add_tensor(gguf_name, gguf.quantize(tensor, kind), raw_dtype=kind)
    write_and_close(writer)


def _add_vocabulary(writer, tokenizer):
    """Add the unigram vocabulary, which the engine calls t5, and return its size."""
    tokens, scores = zip(*tokenizer["model"]["vocab"], strict=True)
    kinds = {token["content"]: "CONTROL" for token in tokenizer["added_tokens"]}
    kinds["<unk>"] = "UNKNOWN"
    writer.add_tokenizer_model("t5")
    writer.add_tokenizer_pre("default")
    writer.add_token_list(tokens)
    writer.add_token_scores(scores)
    writer.add_token_types([gguf.TokenType[kinds.get(token, "NORMAL")] for token in tokens])
    writer.add_precompiled_charsmap(
        base64.b64decode(tokenizer["normalizer"]["precompiled_charsmap"])
    )
    writer.add_add_space_prefix(True)
    writer.add_remove_extra_whitespaces(True)
    writer.add_bos_token_id(tokens.index("<s>"))
    writer.add_eos_token_id(tokens.index("</s>"))
    writer.add_sep_token_id(tokens.index("</s>"))
    writer.add_pad_token_id(tokens.index("<pad>"))
    writer.add_unk_token_id(tokens.index("<unk>"))
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)
    return len(tokens)


def _tensors(path):
    with path.open("rb") as file:
        table_bytes = int.from_bytes(file.read(8), "little")
        table = json.loads(file.read(table_bytes))
        for name, entry in table.items():
            if entry.get("dtype") == "F32" and not name.startswith("pooler."):
                first, last = entry["data_offsets"]
                file.seek(8 + table_bytes + first)
                yield name, np.frombuffer(file.read(last - first), "<f4").reshape(entry["shape"])


def main(target):
    with tempfile.TemporaryDirectory(dir=target.parent) as downloads:
        source = snapshot_download(REPO, allow_patterns=FILES, cache_dir=downloads)
        convert(Path(source), target)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
