"""The smoke test: a build must load a model and compute with it, on its GPU if it lists one.

Listing devices is not enough. A missing kernel or instruction shows only in the first decode,
which a server does to warm up before it says that it is listening.
"""

import tempfile
import time
from pathlib import Path

import gguf
import numpy as np

from fitroom.core.cancel import Cancel
from fitroom.core.engine import Engine
from fitroom.core.errors import FitroomError
from fitroom.engines.llama_cpp.command import with_openable_paths
from fitroom.engines.llama_cpp.probe import broken_engine
from fitroom.models.gguf.writing import write_and_close
from fitroom.process.log import EngineLog
from fitroom.process.supervised import SupervisedProcess

_TIMEOUT_S = 300
_FLAGS = ("--host", "127.0.0.1", "--port", "0", "--ctx-size", "256", "-ngl", "99", "--threads", "1")
# Fewer shaders to compile. It is a variable because old builds spell the flag differently.
_ENVIRONMENT = {"LLAMA_ARG_FLASH_ATTN": "off"}

_WIDTH = 64
_VOCABULARY = 259
_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
_NORMS = ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")


def smoke_test(engine: Engine, cancel: Cancel) -> None:
    """Start the engine on a tiny model, and raise an error unless it begins to listen."""
    with tempfile.TemporaryDirectory(prefix="fitroom-", ignore_cleanup_errors=True) as folder:
        model = Path(folder, "smoke.gguf")
        write_smoke_model(model)
        argv = with_openable_paths([*engine.server, "--model", str(model), *_FLAGS])
        process = SupervisedProcess(argv, EngineLog(), _ENVIRONMENT)
        deadline = time.monotonic() + _TIMEOUT_S
        try:
            while "listening on http" not in process.log.text:
                status = process.exit_status()
                if status is not None:
                    raise broken_engine(engine.server[0], status, process.log.text)
                if time.monotonic() > deadline:
                    message = f"The engine {engine.server[0]} hangs when it loads a model."
                    raise FitroomError("engine_timeout", message)
                cancel.sleep(0.02)
        finally:
            process.stop()


def write_smoke_model(path: Path) -> None:
    """Write a one-layer model with constant weights."""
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
