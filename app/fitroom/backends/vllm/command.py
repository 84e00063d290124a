"""From a plan to `vllm serve`."""

import json
from collections.abc import Sequence
from dataclasses import replace

from fitroom.domain.checkpoint import Checkpoint
from fitroom.domain.errors import FitroomError
from fitroom.domain.options import LaunchOptions
from fitroom.planning.vllm import Parallel, Version, VllmPlan

# The start of a config's model_type, with its reasoning and tool parsers. The first match wins.
_PARSERS = (
    ("qwen3_5", "qwen3", "qwen3_coder"),
    ("qwen3", "qwen3", "hermes"),
    ("qwen2", None, "hermes"),
    ("gemma4", "gemma4", "gemma4"),
    ("glm4_moe", "glm45", "glm45"),
    ("gpt_oss", None, "openai"),
    ("mistral", None, "mistral"),
)
_TEXT_ONLY_SINCE: Version = (0, 17)
_SIZES = {
    "--tensor-parallel-size": "tensor",
    "-tp": "tensor",
    "--pipeline-parallel-size": "pipeline",
    "-pp": "pipeline",
    "--max-model-len": "context",
    "--max-num-seqs": "slots",
}


def absorb_sizes(options: LaunchOptions) -> tuple[LaunchOptions, Parallel]:
    """Turn the raw flags that change the memory into wishes, so that the plan stays true."""
    sizes, kept = {}, []
    words = iter(options.raw_flags)
    for word in words:
        flag, joined, value = word.partition("=")
        if (size := _SIZES.get(flag.replace("_", "-"))) is None:
            kept.append(word)
            continue
        value = value if joined else next(words, "")
        if not (value.isascii() and value.isdecimal() and len(value) < 9 and int(value)):
            raise FitroomError("bad_flag", f"{flag} takes a whole number above 0, not “{value}”.")
        sizes[size] = int(value)
    context, slots = sizes.pop("context", options.context), sizes.pop("slots", options.slots)
    return replace(options, context=context, slots=slots, raw_flags=tuple(kept)), Parallel(**sizes)


def serve_command(
    program: str, model: Checkpoint, planned: VllmPlan, version: Version | None
) -> tuple[str, ...]:
    """All but the address, which comes with the start."""
    plan = planned.plan
    reasoning, tools = next(
        (parsers for kind, *parsers in _PARSERS if model.model_type.startswith(kind)), (None, None)
    )
    if "coder" in model.ref.lower() and model.model_type.startswith("qwen3"):
        reasoning, tools = None, "qwen3_coder"
    drafting = {"method": "mtp", "num_speculative_tokens": plan.mtp_draft}
    text_only = model.vision_bytes and not plan.vision
    wanted: tuple[tuple[object, ...], ...] = (
        (True, "--tensor-parallel-size", planned.tensor),
        (planned.pipeline > 1, "--pipeline-parallel-size", planned.pipeline),
        (True, "--max-model-len", plan.context),
        (True, "--max-num-seqs", plan.slots),
        (planned.share, "--gpu-memory-utilization", planned.share),
        (plan.kv != "auto", "--kv-cache-dtype", plan.kv),
        (planned.offload_gib, "--cpu-offload-gb", planned.offload_gib),
        (text_only and (version or _TEXT_ONLY_SINCE) >= _TEXT_ONLY_SINCE, "--language-model-only"),
        (reasoning, "--reasoning-parser", reasoning),
        (tools, "--enable-auto-tool-choice", "--tool-call-parser", tools),
        (plan.mtp_draft, "--speculative-config", json.dumps(drafting, separators=(",", ":"))),
    )
    flags = [str(word) for condition, *words in wanted if condition for word in words]
    return (program, "serve", model.ref, *flags, *plan.raw_flags)


def node_commands(command: Sequence[str], nodes: int, head: str) -> tuple[tuple[str, ...], ...]:
    """One for each computer. Only the first serves requests, and only to its own programs."""
    return tuple(
        (
            *command,
            *("--nnodes", str(nodes), "--node-rank", str(rank), "--master-addr", head),
            *(("--headless",) if rank else ("--host", "127.0.0.1")),
        )
        for rank in range(nodes)
    )
