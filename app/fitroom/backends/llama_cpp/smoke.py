"""The smoke test: a build must load a model and compute with it, on its GPU if it lists one.

Listing devices is not enough. A missing kernel or instruction shows only in the first decode,
which a server does to warm up before it says that it is listening.
"""

import tempfile
import time
from pathlib import Path

from fitroom.backends.llama_cpp.paths import with_openable_paths
from fitroom.backends.llama_cpp.probe import broken_engine
from fitroom.backends.llama_cpp.smoke_model import write_smoke_model
from fitroom.domain.cancel import Cancel
from fitroom.domain.engine import Engine
from fitroom.domain.errors import FitroomError
from fitroom.engines.log import EngineLog
from fitroom.engines.supervised import SupervisedProcess

_TIMEOUT_S = 300
_FLAGS = ("--host", "127.0.0.1", "--port", "0", "--ctx-size", "256", "-ngl", "99", "--threads", "1")
# Fewer shaders to compile. It is a variable because old builds spell the flag differently.
_ENVIRONMENT = {"LLAMA_ARG_FLASH_ATTN": "off"}


def smoke_test(engine: Engine, cancel: Cancel) -> None:
    with tempfile.TemporaryDirectory(prefix="fitroom-", ignore_cleanup_errors=True) as folder:
        model = Path(folder, "smoke.gguf")
        write_smoke_model(model)
        argv = with_openable_paths([*engine.server, "--model", str(model), *_FLAGS])
        process = SupervisedProcess(argv, EngineLog(), _ENVIRONMENT)
        deadline = time.monotonic() + _TIMEOUT_S
        try:
            while "listening on http" not in process.log.text:
                if (status := process.exit_status()) is not None:
                    raise broken_engine(engine.server[0], status, process.log.text)
                if time.monotonic() > deadline:
                    message = f"The engine {engine.server[0]} hangs when it loads a model."
                    raise FitroomError("engine_timeout", message)
                cancel.sleep(0.02)
        finally:
            process.stop()
