"""Finds the user's vLLM, and its version."""

import re
from pathlib import Path

from fitroom.domain.cancel import Cancel
from fitroom.domain.errors import FitroomError
from fitroom.engines.processes import on_path, run_tool

HOW_TO_INSTALL = (
    "On Linux, install it in an environment of its own with `uv pip install vllm "
    "--torch-backend=auto`, then put that environment's bin folder on PATH or give "
    "--engine its vllm program."
)
_VERSION = re.compile(r"^(?:vllm-)?(\d+)\.(\d+)\.(\d+)", re.MULTILINE)
_IMPORT_S = 180


def find_vllm() -> Path | None:
    return on_path("vllm")


def vllm_version(program: Path, cancel: Cancel) -> tuple[int, ...] | None:
    """From its environment where possible: `vllm --version` spends many seconds on imports."""
    records = program.resolve().parent.parent.glob("lib*/python*/site-packages/vllm-*.dist-info")
    text = next((record.name for record in records), None)
    if text is None:
        done = run_tool([program, "--version"], cancel, _IMPORT_S)
        if done.returncode:
            detail = "\n".join(done.stderr.splitlines()[-3:])
            raise FitroomError("engine_broken", f"{program} does not start.", detail=detail)
        text = done.stdout
    found = _VERSION.search(text)
    return tuple(map(int, found.groups())) if found else None
