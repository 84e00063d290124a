"""Hollow stand-ins that the real engine loads: Gemma 4 with its MTP head, and a DFlash draft.

Their tensors are those that the engine's source asks for, and their sizes are like the real ones'.
"""

import os

import numpy as np

from tests.rig import standin
from tests.rig.gguf_files import write_gguf

HEADS, WINDOWED_LENGTH, FULL_LENGTH = 16, 256, 512


def _write(path, architecture, name, vocab, settings, tensors):
    tokens = standin.vocabulary(vocab)
    common = {"context_length": 262_144, "attention.layer_norm_rms_epsilon": 1e-6}
    metadata = {f"{architecture}.{key}": value for key, value in (common | settings).items()} | {
        "general.name": name,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen35",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": [standin.spell("\n") + " " + standin.spell("\n")],
        "tokenizer.ggml.bos_token_id": tokens.index("<|endoftext|>"),
        "tokenizer.ggml.eos_token_id": tokens.index("<|im_end|>"),
        "tokenizer.ggml.mask_token_id": vocab - 1,
        "tokenizer.ggml.add_bos_token": False,
    }
    rows = [(f"{n}.weight", dims, "Q8_0" if dims[1:] else "F32") for n, dims in tensors.items()]
    if "rope_freqs" not in tensors:
        return write_gguf(path, architecture, metadata, rows)
    # The engine divides by these, so they cannot be a hole. They go last, where they can be found.
    rows.sort(key=lambda row: row[0] == "rope_freqs.weight")
    ones = np.ones(tensors["rope_freqs"], np.float32).tobytes()
    with write_gguf(path, architecture, metadata, rows).open("r+b") as file:
        file.seek(-len(ones), os.SEEK_END)
        file.write(ones)
    return path


def _block(number, width, inner, heads, length, kv_heads, norms):
    parts = dict.fromkeys(("attn_norm", "ffn_norm", *norms), (width,))
    parts |= {"attn_q": (width, heads * length), "attn_output": (heads * length, width)}
    parts |= {"ffn_gate": (width, inner), "ffn_up": (width, inner), "ffn_down": (inner, width)}
    parts |= {"attn_q_norm": (length,)}
    if kv_heads:
        parts |= dict.fromkeys(("attn_k", "attn_v"), (width, kv_heads * length))
        parts |= {"attn_k_norm": (length,)}
    return {f"blk.{number}.{name}": dims for name, dims in parts.items()}


def _gemma(windowed, width, inner, vocab, own_kv):
    kv_heads = [8 if has_window else 2 for has_window in windowed]
    settings = {
        "block_count": len(windowed),
        "embedding_length": width,
        "embedding_length_per_layer_input": 0,
        "feed_forward_length": inner,
        "attention.head_count": HEADS,
        "attention.head_count_kv": kv_heads,
        "attention.sliding_window": 1024,
        "rope.dimension_count": FULL_LENGTH,
        "rope.dimension_count_swa": WINDOWED_LENGTH,
        "attention.sliding_window_pattern": windowed,
        "attention.shared_kv_layers": 0 if own_kv else len(windowed),
    }
    tensors = {"token_embd": (width, vocab), "output_norm": (width,)}
    tensors["rope_freqs"] = (FULL_LENGTH // 2,)
    for kind in ("key", "value"):
        settings[f"attention.{kind}_length"] = FULL_LENGTH
        settings[f"attention.{kind}_length_swa"] = WINDOWED_LENGTH
    for n, has_window in enumerate(windowed):
        length = WINDOWED_LENGTH if has_window else FULL_LENGTH
        norms = "post_attention_norm", "post_ffw_norm"
        tensors |= _block(n, width, inner, HEADS, length, kv_heads[n] * own_kv, norms)
        tensors[f"blk.{n}.layer_output_scale"] = (1,)
    return settings, tensors


def gemma_file(path, width=256, vocab=1024):
    windowed = [n % 6 != 5 for n in range(12)]
    settings, tensors = _gemma(windowed, width, 4 * width, vocab, own_kv=True)
    return _write(path, "gemma4", "Gemma 4 Pebble", vocab, settings, tensors)


def gemma_head_file(path, width=256, vocab=1024, own_width=128):
    """It attends to the model's KV cache, and has none of its own."""
    windowed = [True, True, True, False]
    settings, tensors = _gemma(windowed, own_width, 8 * own_width, vocab, own_kv=False)
    settings |= {"embedding_length_out": width, "nextn_predict_layers": len(windowed)}
    tensors["nextn.pre_projection"] = (2 * width, own_width)
    tensors["nextn.post_projection"] = (own_width, width)
    return _write(path, "gemma4-assistant", "Gemma 4 Pebble Assistant", vocab, settings, tensors)


def dflash_file(path, shape="tiny"):
    """For that shape of standin.py. It borrows the model's embeddings and output matrix."""
    model, layers, kv_heads, length = standin.SHAPES[shape], 5, 4, 128
    width, heads, targets = model.embd, max(model.embd // 64, kv_heads), [1, 2, 3, 5, 6]
    settings = {
        "block_count": layers,
        "embedding_length": width,
        "feed_forward_length": 3 * width,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": length,
        "attention.value_length": length,
        "block_size": 16,
        "target_layers": targets,
    }
    tensors = {"fc": (len(targets) * width, width)}
    tensors |= dict.fromkeys(("enc.output_norm", "output_norm"), (width,))
    for n in range(layers):
        tensors |= _block(n, width, 3 * width, heads, length, kv_heads, ())
    return _write(path, "dflash", "DFlash", model.vocab, settings, tensors)
