"""The settings and tensors that llama.cpp expects for a config.json, where no header is at hand."""


def header_of_config(config):
    c = config.get("text_config", config)
    kind = next((name for name in _TYPES if c["model_type"].startswith(name)), None)
    if kind is None:
        raise SystemExit(f"{c['model_type']} is not one of {', '.join(_TYPES)}. Give a GGUF file.")
    architecture, describe = _TYPES[kind]
    width, vocabulary = c["hidden_size"], c["vocab_size"]
    settings = {
        "block_count": c["num_hidden_layers"],
        "context_length": c["max_position_embeddings"],
        "vocab_size": vocabulary,
        "embedding_length": width,
        "feed_forward_length": c["intermediate_size"],
        "attention.head_count": c["num_attention_heads"],
    }
    tensors = {"token_embd": (width, vocabulary), "output_norm": (width,)}
    if not c.get("tie_word_embeddings"):
        tensors["output"] = (width, vocabulary)
    for number, block in enumerate(describe(c, settings, tensors)):
        tensors |= {f"blk.{number}.{part}": dims for part, dims in block.items()}
    suffixed = ("bias", "scale")
    named = {n if n.endswith(suffixed) else f"{n}.weight": dims for n, dims in tensors.items()}
    return architecture, settings, named


def _attention(width, heads, kv_heads, length):
    return {
        "attn_q": (width, heads * length),
        "attn_k": (width, kv_heads * length),
        "attn_v": (width, kv_heads * length),
        "attn_output": (heads * length, width),
    }


def _feed_forward(width, inner, suffix="", *experts):
    parts = {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}
    return {f"ffn_{part}{suffix}": (*dims, *experts) for part, dims in parts.items()}


def _experts(settings, count, used, inner):
    settings |= {"expert_count": count, "expert_used_count": used}
    settings["expert_feed_forward_length"] = inner
    width = settings["embedding_length"]
    return {"ffn_gate_inp": (width, count), **_feed_forward(width, inner, "_exps", count)}


def _norms(width, names):
    return dict.fromkeys(names.split(), (width,))


def _lengths(length, suffix=""):
    return {f"attention.{kind}_length{suffix}": length for kind in ("key", "value")}


def _gemma4(c, settings, outside):
    width, per_layer = c["hidden_size"], c.get("hidden_size_per_layer_input") or 0
    slides = [kind == "sliding_attention" for kind in c["layer_types"]]
    usual = c["num_key_value_heads"]
    kv_heads = [usual if s else c.get("num_global_key_value_heads") or usual for s in slides]
    settings |= _lengths(c["global_head_dim"]) | _lengths(c["head_dim"], "_swa")
    settings |= {
        "attention.head_count_kv": kv_heads,
        "attention.sliding_window": c["sliding_window"],
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": c.get("num_kv_shared_layers", 0),
        "embedding_length_per_layer_input": per_layer,
    }
    outside["rope_freqs"] = (c["global_head_dim"] // 2,)
    common = _feed_forward(width, c["intermediate_size"])
    common |= _norms(width, "attn_norm post_attention_norm ffn_norm post_ffw_norm")
    if per_layer:
        outside["per_layer_token_embd"] = (per_layer * len(slides), c["vocab_size"])
        outside["per_layer_model_proj"] = (width, per_layer * len(slides))
        outside["per_layer_proj_norm"] = (per_layer,)
        common |= {"inp_gate": (width, per_layer), "proj": (per_layer, width)}
        common |= _norms(width, "post_norm")
    if c.get("enable_moe_block"):
        figures = c["num_experts"], c["top_k_experts"], c["moe_intermediate_size"]
        common |= _experts(settings, *figures)
        common |= _norms(width, "ffn_gate_inp.scale pre_ffw_norm_2 post_ffw_norm_1 post_ffw_norm_2")
    for sliding, heads in zip(slides, kv_heads, strict=True):
        length = c["head_dim" if sliding else "global_head_dim"]
        block = _attention(width, c["num_attention_heads"], heads, length)
        if c.get("attention_k_eq_v") and not sliding:
            del block["attn_v"]
        yield block | _norms(length, "attn_q_norm attn_k_norm") | common


def _gpt_oss(c, settings, _):
    width, heads, kv_heads = c["hidden_size"], c["num_attention_heads"], c["num_key_value_heads"]
    settings |= _lengths(c["head_dim"]) | {"attention.head_count_kv": kv_heads}
    settings["attention.sliding_window"] = c["sliding_window"]
    figures = c["num_local_experts"], c["num_experts_per_tok"], c["intermediate_size"]
    block = _attention(width, heads, kv_heads, c["head_dim"]) | _experts(settings, *figures)
    block |= {f"{part}.bias": dims[1:] for part, dims in block.items()}
    block |= _norms(width, "attn_norm post_attention_norm") | {"attn_sinks": (heads,)}
    return [block] * c["num_hidden_layers"]


def _latent_attention(c, settings, _):
    width, heads, rope = c["hidden_size"], c["num_attention_heads"], c["qk_rope_head_dim"]
    queries, latent, plain = c["q_lora_rank"], c["kv_lora_rank"], c["qk_nope_head_dim"]
    value, inner, dense = c["v_head_dim"], c["moe_intermediate_size"], c["first_k_dense_replace"]
    settings |= {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": queries,
        "attention.kv_lora_rank": latent,
        "attention.key_length": latent + rope,
        "attention.value_length": latent,
        "attention.key_length_mla": plain + rope,
        "attention.value_length_mla": value,
        "rope.dimension_count": rope,
        "leading_dense_block_count": dense,
        "expert_shared_count": c["n_shared_experts"],
    }
    attention = _norms(width, "attn_norm ffn_norm") | {
        "attn_q_a": (width, queries),
        "attn_q_a_norm": (queries,),
        "attn_q_b": (queries, heads * (plain + rope)),
        "attn_kv_a_mqa": (width, latent + rope),
        "attn_kv_a_norm": (latent,),
        "attn_k_b": (plain, latent, heads),
        "attn_v_b": (latent, value, heads),
        "attn_output": (heads * value, width),
    }
    sparse = _experts(settings, c["n_routed_experts"], c["num_experts_per_tok"], inner)
    sparse |= _feed_forward(width, inner * c["n_shared_experts"], "_shexp")
    for number in range(c["num_hidden_layers"]):
        yield attention | (
            _feed_forward(width, c["intermediate_size"]) if number < dense else sparse
        )


_TYPES = {
    "gemma4": ("gemma4", _gemma4),
    "gpt_oss": ("gpt-oss", _gpt_oss),
    "glm4_moe_lite": ("deepseek2", _latent_attention),
}
