"""A model of one small layer, which any llama.cpp can load and compute in a moment."""

from pathlib import Path

import gguf
import numpy as np

from fitroom.models.gguf.writing import write_and_close

_WIDTH, _VOCABULARY = 64, 259
_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
_NORMS = ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")


def write_smoke_model(path: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(256)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))])
    kinds = [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256]
    writer.add_token_types(kinds)
    writer.add_tensor("token_embd.weight", np.full((_VOCABULARY, _WIDTH), 0.01, np.float32))
    for name in _MATRICES:
        writer.add_tensor(f"blk.0.{name}.weight", np.full((_WIDTH, _WIDTH), 0.01, np.float32))
    for name in _NORMS:
        writer.add_tensor(f"{name}.weight", np.ones(_WIDTH, np.float32))
    write_and_close(writer)
