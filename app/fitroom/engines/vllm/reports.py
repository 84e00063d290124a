"""Parses vLLM's metrics, and the last lines of its log when it fails."""

import re
from collections import Counter
from collections.abc import Sequence

from fitroom.core.errors import FitroomError, Fix
from fitroom.core.measurement import Timings
from fitroom.core.server import Activity

_SAMPLE = re.compile(r"^vllm:(\w+)(?:\{.*\})? (\d[\d.]*(?:e[+-]?\d{1,2})?)$", re.MULTILINE)
_LONGEST = re.compile(r"estimated maximum model length is (\d+)")
_CAUSES = (
    (
        r"estimated maximum model length|No available memory for the cache",
        "out_of_gpu_memory",
        "The cards have too little memory left for this context.",
    ),
    (
        r"is less than desired GPU memory utilization",
        "out_of_gpu_memory",
        "Another program has taken GPU memory since this was planned.",
    ),
    (r"CUDA out of memory|OutOfMemoryError", "out_of_gpu_memory", "The GPU ran out of memory."),
    (r"Failed to infer device type|No CUDA GPUs", "gpu_not_seen", "vLLM does not see a GPU."),
    (r"Address already in use", "port_taken", "The server's port is taken by another program."),
    (r"error: (unrecognized )?argument", "bad_flag", "vLLM does not accept one of its flags."),
    (r"GatedRepoError|gated repo", "gated", "The model is gated, and needs a hub token."),
    (r"No space left on device", "disk_full", "The disk with the Hugging Face cache is full."),
    (
        r"are not supported for now|does not recognize this architecture",
        "engine_too_old",
        "This vLLM is too old for the model.",
    ),
    (r"ModuleNotFoundError|ImportError", "engine_broken", "vLLM's install is incomplete."),
)
_FIXES = {"port_taken": Fix.OTHER_PORT, "gated": Fix.OPEN_SETTINGS}


def read_activity(metrics: str, before: Activity, seconds: float) -> Activity:
    """Parse vLLM's metrics, which cover every client. Speed is their change since `before`."""
    counts: Counter[str] = Counter()
    for name, value in _SAMPLE.findall(metrics):
        if value.count(".") <= 1:
            counts[name] += round(float(value[:40]))
    tokens = counts["generation_tokens_total"]
    drafted = counts["spec_decode_num_draft_tokens_total"]
    accepted = counts["spec_decode_num_accepted_tokens_total"]
    latest = before.latest
    if tokens > before.tokens:
        whole_span = before.requests and counts["num_requests_running"] and seconds > 0
        latest = Timings(
            tokens - before.tokens,
            decode_tps=(tokens - before.tokens) / seconds if whole_span else latest.decode_tps,
            draft_tokens=drafted - before.draft_tokens,
            draft_accepted=accepted - before.draft_accepted,
        )
    return Activity(
        requests=counts["num_requests_running"],
        answered=counts["request_success_total"],
        latest=latest,
        tokens=tokens,
        draft_tokens=drafted,
        draft_accepted=accepted,
        on_gpu=True,
    )


def longest_context(lines: Sequence[str]) -> int | None:
    """Return the context that vLLM says would fit, if it refused a longer one."""
    found = _LONGEST.search("\n".join(lines))
    return int(found[1]) if found else None


def diagnose(lines: Sequence[str], status: int) -> FitroomError:
    """Return why vLLM ended, from its log and exit status."""
    for pattern, code, message in _CAUSES:
        evidence = [line for line in lines[-400:] if re.search(pattern, line)]
        if evidence:
            longest = longest_context(evidence)
            advice = f" vLLM says that {longest:,} tokens fit (--ctx)." if longest else ""
            return FitroomError(code, message + advice, _FIXES.get(code), evidence[-1])
    message = f"vLLM stopped (status {status}) for a reason that Fitroom does not know."
    return FitroomError("engine_crashed", message, Fix.RETRY, "\n".join(lines[-12:]))
