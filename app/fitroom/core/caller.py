"""The working folder and the variables of the program for which work is done.

The service starts engines for many clients, and each must get what it would have got from its own
terminal. So code that reads a variable or a relative path asks here, and does not ask `os`.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

_ENGINE_PREFIXES = ("CUDA_VISIBLE", "GGML_", "HIP_", "HSA_", "OLLAMA_", "ONEAPI_", "ROCR_", "VLLM_")


@dataclass(frozen=True)
class Caller:
    folder: str | None  # None if it has been deleted.
    variables: Mapping[str, str] = field(repr=False)

    @classmethod
    def this_process(cls) -> "Caller":
        try:
            folder = os.getcwd()  # noqa: PTH109
        except OSError:
            folder = None
        return cls(folder, dict(os.environ))

    @property
    def engine_variables(self) -> dict[str, str]:
        """Return the variables that choose an engine's devices or change how it works."""
        return {
            name: value
            for name, value in self.variables.items()
            if name.upper().startswith(_ENGINE_PREFIXES) and not name.upper().endswith("_KEY")
        }


_current: ContextVar[Caller | None] = ContextVar("caller", default=None)


@contextmanager
def acting_for(caller: Caller) -> Iterator[None]:
    """Use the caller's folder and variables on this thread, until the block ends."""
    token = _current.set(caller)
    try:
        yield
    finally:
        _current.reset(token)


def variables() -> Mapping[str, str]:
    caller = _current.get()
    return caller.variables if caller else os.environ


def working_folder() -> str | None:
    """Return the caller's folder, or None for this process's own."""
    caller = _current.get()
    if caller and caller.folder and Path(caller.folder).is_dir():
        return caller.folder
    return None


def absolute(path: str | Path) -> Path:
    """Return the path as the caller means it."""
    return Path(working_folder() or "", path).absolute()
