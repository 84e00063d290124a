"""A small hollow model for each family of architectures, which the real engine loads.

The engine is the oracle for what a header implies: it logs the KV cache and the recurrent state
that it would allocate. Each family's tensors are learnt from the engine's own complaints, and
kept in architectures.json. After adding a family here, run `python -m tests.rig.architectures`.
A tensor that the engine needs and never asks for, such as Qwen3.5's attn_qkv, is added by editing.
"""

import json
import re
import subprocess
import tempfile
from pathlib import Path

from tests.rig import assets
from tests.rig.gguf_files import write_gguf

TENSORS = Path(__file__).with_suffix(".json")
LAYERS, CONTEXT, UBATCH = 13, 16_384, 256

COMMON = {
    "block_count": LAYERS,
    "context_length": 32_768,
    "vocab_size": 64,
    "embedding_length": 256,
    "feed_forward_length": 64,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.layer_norm_epsilon": 1e-5,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
EXPERTS = {
    "expert_count": 4,
    "expert_used_count": 2,
    "expert_shared_count": 1,
    "expert_feed_forward_length": 64,
    "expert_shared_feed_forward_length": 64,
    "expert_gating_func": 1,
}
WINDOW = {"attention.sliding_window": 512}
LISTED = WINDOW | {"attention.sliding_window_pattern": [n % 3 != 1 for n in range(LAYERS)]}
SOME_ATTEND = {"attention.head_count_kv": [2 * (n % 4 == 2) for n in range(LAYERS)]}
MAMBA = {"ssm.conv_kernel": 4, "ssm.inner_size": 512, "ssm.state_size": 128}
MAMBA |= {"ssm.time_step_rank": 8}
MAMBA_2 = MAMBA | {"ssm.group_count": 2}
DELTA_NET = MAMBA_2 | {"ssm.time_step_rank": 4, "rope.dimension_sections": [11, 11, 10, 0]}
RWKV = {"wkv.head_size": 64, "time_mix_extra_dim": 32, "time_decay_extra_dim": 32}
RWKV |= {f"attention.{x}_lora_rank": 32 for x in ("decay", "iclr", "value_residual_mix", "gate")}
LATENT = {
    "leading_dense_block_count": 1,
    "rope.dimension_count": 64,
    "attention.head_count_kv": 1,
    "attention.q_lora_rank": 64,
    "attention.kv_lora_rank": 512,
    "attention.key_length": 576,
    "attention.value_length": 512,
    "attention.key_length_mla": 192,
    "attention.value_length_mla": 128,
}

USUAL = {  # a first guess, which saves a load for each
    "attn_q": (256, 256),
    "attn_k": (256, 128),
    "attn_v": (256, 128),
    "attn_output": (256, 256),
    "attn_norm": (256,),
    "ffn_norm": (256,),
    "ffn_gate": (256, 64),
    "ffn_up": (256, 64),
    "ffn_down": (64, 256),
}

SETTINGS = {
    "llama": WINDOW,  # as in Mistral's files; the engine ignores it
    "qwen3": {"attention.key_length": 128, "attention.value_length": 128},
    "qwen3moe": EXPERTS,
    "phi3": WINDOW,
    "glm4moe": EXPERTS,
    "deci": {"attention.head_count_kv": [1 + n % 2 for n in range(LAYERS)]},
    "gemma2": {},
    "gemma3": WINDOW,
    "gemma3n": WINDOW | {"block_count": 24},
    "gemma4": LISTED
    | {
        "embedding_length_per_layer_input": 0,
        "attention.head_count_kv": [2 - (n % 3 == 1) for n in range(LAYERS)],
        "attention.shared_kv_layers": 5,
        "attention.key_length": 128,
        "attention.value_length": 128,
        "attention.key_length_swa": 64,
        "attention.value_length_swa": 64,
    },
    "gpt-oss": WINDOW | EXPERTS,
    "cohere2": WINDOW | {"logit_scale": 1.0},
    "olmo2": WINDOW,
    "exaone4": WINDOW | {"block_count": 64},
    "cohere2moe": WINDOW | EXPERTS | {"logit_scale": 1.0, "leading_dense_block_count": 1},
    "mellum": WINDOW | EXPERTS,
    "muse-glimmer": WINDOW | {"logit_scale": 1.0},
    "exaone-moe": WINDOW | EXPERTS,
    "afmoe": WINDOW | EXPERTS,
    "llama4": EXPERTS | {"interleave_moe_layer_step": 1},
    "plamo3": WINDOW,
    "smallthinker": WINDOW | EXPERTS,
    "mimo2": LISTED | EXPERTS,
    "step35": LISTED | EXPERTS,
    "deepseek2": LATENT | EXPERTS,
    "mamba": MAMBA | {"attention.head_count": 0, "attention.head_count_kv": 0},
    "mamba2": MAMBA_2 | {"attention.head_count": 0, "attention.head_count_kv": 0},
    "rwkv7": RWKV,
    "jamba": MAMBA | SOME_ATTEND,
    "granitehybrid": MAMBA_2 | SOME_ATTEND,
    "falcon-h1": MAMBA_2,
    "nemotron_h": MAMBA_2
    | SOME_ATTEND
    | {"feed_forward_length": [64 * (n % 2) for n in range(LAYERS)]},
    "lfm2": SOME_ATTEND | {"shortconv.l_cache": 3, "embedding_length": 4096},
    "kimi-linear": LATENT
    | EXPERTS
    | {"attention.head_count_kv": [int(n % 4 == 2) for n in range(LAYERS)]}
    | {"ssm.conv_kernel": 4, "kda.head_dim": 128},
    "qwen3next": DELTA_NET | EXPERTS,
    "qwen35": DELTA_NET | {"full_attention_interval": 3},
}


def write_model(path, architecture, tensors=None):
    """`tensors` maps a name, with * for the block's number, to rows of dimensions and blocks."""
    tensors = json.loads(TENSORS.read_text())[architecture] if tensors is None else tensors
    settings = COMMON | SETTINGS[architecture]
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    rows = [
        (name.replace("*", str(block)), dims, "F32")
        for name, variants in tensors.items()
        for dims, blocks in variants
        for block in blocks
    ]
    return write_gguf(path, architecture, metadata | {"tokenizer.ggml.model": "none"}, rows)


def engine_log(server, path):
    """Load the header alone, as `llama-server` would with one slot."""
    flags = ["-c", CONTEXT, "-ub", UBATCH, "-fa", "on", "--fit-print", "on", "-v"]
    flags.append("--no-repack")  # with AMX, some architectures crash the engine
    command = [server.with_name("llama-fit-params"), "-m", path, *map(str, flags)]
    for _ in range(30):  # on a busy machine it can exit before its logging thread has finished
        done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
        if done.returncode or "compute buffer size" in done.stderr:
            break
    return done.stdout + done.stderr


def _grouped(dims_by_name):
    grouped = {}
    for name, dims in dims_by_name.items():
        block = re.match(r"blk\.(\d+)", name)
        variants = grouped.setdefault(re.sub(r"^blk\.\d+", "blk.*", name), {})
        variants.setdefault(tuple(dims), []).append(int(block[1]) if block else 0)
    return {name: list(variants.items()) for name, variants in grouped.items()}


def learn_tensors(server, path, architecture):
    blocks = (COMMON | SETTINGS[architecture])["block_count"]
    known = {"token_embd.weight": (256, 64), "output_norm.weight": (256,)}
    known |= {f"blk.{n}.{name}.weight": d for n in range(blocks) for name, d in USUAL.items()}
    # The engine does not ask for this one, but can crash without it.
    known |= {f"blk.{n}.ssm_conv1d.bias": (1024,) for n in range(blocks)}

    def and_later(name):
        block = re.match(r"blk\.(\d+)(.*)", name)
        return [f"blk.{n}{block[2]}" for n in range(int(block[1]), blocks)] if block else [name]

    for _ in range(300):
        log = engine_log(server, write_model(path, architecture, _grouped(known)))
        if found := re.search(r"missing tensor '(.+)'|tensor '(.+)' not found", log):
            known |= dict.fromkeys(and_later(found[1] or found[2]), (256,))
        elif found := re.search(r"tensor '(.+)' has wrong shape; expected (.+), got", log):
            known |= dict.fromkeys(and_later(found[1]), tuple(map(int, found[2].split(","))))
        elif "wrong number of tensors" in log:
            asked = re.findall(r"loading tensor (\S+)", log)
            known = {name: dims for name, dims in known.items() if name in asked}
        elif "compute buffer size" in log:
            return _grouped(known)
        else:
            break
    print(f"The engine does not load {architecture}:", *log.splitlines()[-4:], sep="\n")
    return None


def main():
    learnt = json.loads(TENSORS.read_text()) if TENSORS.exists() else {}
    server = assets.recent_engine()
    with tempfile.TemporaryDirectory() as folder:
        for name in SETTINGS:
            if name not in learnt and (found := learn_tensors(server, Path(folder, "x"), name)):
                learnt[name] = found
                lines = (f'"{n}":{json.dumps(t, separators=(",", ":"))}' for n, t in learnt.items())
                TENSORS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
