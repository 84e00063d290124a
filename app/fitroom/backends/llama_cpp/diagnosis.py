"""Turns llama.cpp's last words and exit status into a cause and a remedy."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from fitroom.domain.errors import FitroomError, Fix

_EVIDENCE_LINES = 6
_TAIL_LINES = 12
_SEARCHED_LINES = 400
_SIGILL, _SIGKILL = -4, -9


@dataclass(frozen=True)
class Cause:
    code: str
    message: str
    fix: Fix
    fragments: tuple[str, ...] = ()
    statuses: tuple[int, ...] = ()
    survives: bool = False  # the engine can stay up after this, and fail every request


# The first match wins, so a cause comes before the ones that merely follow from it.
CAUSES = (
    Cause(
        "bad_flag",
        "The engine does not accept one of the flags that it was given.",
        Fix.DROP_FLAGS,
        ("error: invalid argument:", "error while handling argument"),
    ),
    Cause(
        "bad_flag",
        "This build of the engine cannot split a model by rows. Use the layer split mode.",
        Fix.DROP_FLAGS,
        ("does not support split buffers",),
    ),
    Cause(
        "port_taken",
        "The server's port is taken by another program, or reserved by the system.",
        Fix.OTHER_PORT,
        ("couldn't bind HTTP server socket",),
    ),
    Cause(
        "worker_mismatch",
        "A worker runs a different build of llama.cpp. Both ends must run the same one.",
        Fix.UPDATE_ENGINE,
        ("RPC server version mismatch", "RPC handshake failed"),
    ),
    Cause(
        "worker_lost",
        "A worker has stopped, or the network to it was lost.",
        Fix.RETRY,
        ("Remote RPC server crashed or returned malformed response",),
    ),
    Cause(
        "worker_unreachable",
        "A worker cannot be reached. Check that it runs, and its address.",
        Fix.RETRY,
        ("ggml-rpc.*Failed to connect to",),
    ),
    Cause(
        "missing_library",
        "The engine needs a system library that this computer lacks, or a newer version of one. "
        "Another build may run; on Windows, install the Microsoft Visual C++ Redistributable.",
        Fix.UPDATE_ENGINE,
        (
            "error while loading shared libraries",
            r"' not found \(required by",
            "Library not loaded",
        ),
        (0xC0000135, 0xC0000139),
    ),
    Cause(
        "out_of_gpu_memory",
        "The GPU ran out of memory.",
        Fix.REPLAN,
        (
            "cudaMalloc failed: out of memory",
            "(CUDA|ROCm) error: out of memory",
            "ErrorOutOfDeviceMemory",
            r"(unable|failed) to allocate (Vulkan|CUDA|ROCm|MTL|RPC)\d\S* buffer",
            "kIOGPUCommandBufferCallbackErrorOutOfMemory",
        ),
        survives=True,
    ),
    Cause(
        "out_of_ram",
        "The computer ran out of RAM.",
        Fix.REPLAN,
        (
            "insufficient memory",
            r"(unable|failed) to allocate CPU\S* buffer",
            "std::bad_alloc",
            "ErrorOutOfHostMemory",
        ),
    ),
    Cause(
        "out_of_gpu_memory",
        "The GPU ran out of memory for the engine's working space.",
        Fix.REPLAN,
        ("failed to allocate compute",),
        survives=True,
    ),
    Cause(
        "gpu_lost",
        "The GPU stopped responding: its driver was reset, or the computer slept.",
        Fix.RETRY,
        ("ErrorDeviceLost", "backend is in error state"),
        survives=True,
    ),
    Cause(
        "no_mtp_head",
        "This file has no MTP head, the part of a model that drafts tokens ahead.",
        Fix.MTP_OFF,
        ("doesn't contain MTP layers",),
    ),
    Cause(
        "mtp_failed",
        "The engine could not set up MTP drafting, probably for lack of memory.",
        Fix.MTP_OFF,
        ("failed to create MTP context",),
    ),
    Cause(
        "wrong_projector",
        "The vision projector belongs to a different model.",
        Fix.IMAGES_OFF,
        ("mismatch between text model",),
    ),
    Cause(
        "ollama_variant",
        "This file is Ollama's own variant of the model, which llama.cpp cannot load. "
        "Run it with Ollama, or download the model from its publisher.",
        Fix.DOWNLOAD_AGAIN,
        (r"rope\.dimension_sections has wrong array length",),
    ),
    Cause(
        "engine_too_old",
        "The engine is too old for this model.",
        Fix.UPDATE_ENGINE,
        (
            "unknown model architecture",
            "has invalid ggml type",
            "missing tensor",
            "wrong number of tensors",
        ),
    ),
    Cause(
        "damaged_file",
        "The model's file is damaged or incomplete.",
        Fix.DOWNLOAD_AGAIN,
        ("not within the file bounds", "invalid magic", "failed to read tensor info"),
    ),
    Cause(
        "missing_file",
        "The model's file cannot be opened. Was it moved, or is its drive unplugged?",
        Fix.RETRY,
        ("failed to open GGUF file",),
    ),
    Cause(
        "driver_too_old",
        "The graphics driver is too old for this build of the engine. "
        "Update the driver, or install a build that suits it.",
        Fix.UPDATE_ENGINE,
        ("CUDA driver version is insufficient", "unsupported toolchain", r"Vulkan 1\.2 required"),
    ),
    Cause(
        "unsupported_processor",
        "This build of the engine uses instructions that this processor does not have.",
        Fix.UPDATE_ENGINE,
        statuses=(_SIGILL, 0xC000001D),
    ),
    Cause(
        "engine_killed",
        "The engine was killed. The system does that when RAM runs out.",
        Fix.REPLAN,
        statuses=(_SIGKILL,),
    ),
)

_LEVEL = re.compile(r"(?:\d+\.\d\d\.\d{3}\.\d{3} )?([DTIWE]) ")
# A model's metadata and a client's request can say anything, and these two warnings are survived.
_NO_EVIDENCE = re.compile(
    r"- kv +\d+:|print_info:|\| (old|new): |got exception|to fit params|allocate pinned memory"
)


def _level(line: str) -> str | None:
    found = _LEVEL.match(line)
    return found[1] if found else None


def _shown_by(cause: Cause, lines: Sequence[str]) -> list[str]:
    pattern = "|".join(cause.fragments)
    return [line for line in lines if pattern and re.search(pattern, line)]


def _failure(cause: Cause, evidence: Sequence[str]) -> FitroomError:
    return FitroomError(cause.code, cause.message, cause.fix, "\n".join(evidence))


def diagnose(lines: Sequence[str], status: int) -> FitroomError:
    """Why an engine ended with this status (minus the signal, where one ended it)."""
    tail = lines[-_TAIL_LINES:]
    for cause in CAUSES:
        if status in cause.statuses:
            return _failure(cause, tail[-_EVIDENCE_LINES:])
    suspects = [
        line
        for line in lines[-_SEARCHED_LINES:]
        if _level(line) in (None, "W", "E") and not _NO_EVIDENCE.search(line)
    ]
    for cause in CAUSES:
        if evidence := _shown_by(cause, suspects):
            return _failure(cause, list(dict.fromkeys(evidence))[-_EVIDENCE_LINES:])
    how = f"signal {-status}" if status < 0 else f"status {status:{'#X' if status > 255 else ''}}"
    message = f"The engine stopped ({how}) for a reason that Fitroom does not know."
    return FitroomError("engine_crashed", message, Fix.RETRY, "\n".join(tail))


def diagnose_survivor(line: str) -> FitroomError | None:
    """The failure, if this line says that a running engine can no longer answer."""
    if _level(line) == "E" and not _NO_EVIDENCE.search(line):
        for cause in CAUSES:
            if cause.survives and _shown_by(cause, [line]):
                return _failure(cause, [line])
    return None
