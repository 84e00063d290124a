"""Writes a plan as a `vllm serve` command."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

from fitroom.core.checkpoint import Checkpoint
from fitroom.core.errors import FitroomError
from fitroom.core.option_types import Count
from fitroom.core.options import LaunchOptions
from fitroom.core.plan import Plan
from fitroom.engines.flags import Flag, group_flags, is_flag, words_of
from fitroom.planning.vllm import Parallel, Version, VllmDetail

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
_SIZE = Count(1, 99_999_999)
_SIZES = {
    "--tensor-parallel-size": "tensor",
    "-tp": "tensor",
    "--pipeline-parallel-size": "pipeline",
    "-pp": "pipeline",
    "--max-model-len": "context",
    "--max-num-seqs": "slots",
}


def read_sizes(options: LaunchOptions) -> tuple[LaunchOptions, Parallel]:
    """Read the raw flags that change the memory. The parallel sizes also stay among the flags."""
    sizes: dict[str, int] = {}
    kept = []
    for flag in group_flags(options.raw_flags):
        size = _SIZES.get(flag.key)
        if size:
            try:
                sizes[size] = _SIZE.parse(flag.value) or 0
            except ValueError:
                given = " ".join(flag.values)
                message = f"{flag.name} takes a whole number above 0, not “{given}”."
                raise FitroomError("bad_flag", message) from None
        if size not in ("context", "slots"):
            kept.append(flag)
    context = sizes.pop("context", options.context)
    slots = sizes.pop("slots", options.slots)
    read = replace(options, context=context, slots=slots, raw_flags=words_of(kept))
    return read, Parallel(**sizes)


def serve_command(
    program: str, model: Checkpoint, plan: Plan, version: Version | None
) -> tuple[str, ...]:
    """Return the command without its address, which the start adds. Raw flags replace ours."""
    detail = plan.detail
    kv = plan.options.kv
    assert isinstance(detail, VllmDetail)
    reasoning, tools = _parsers(model)
    drafting = {"method": "mtp", "num_speculative_tokens": plan.mtp_draft}
    text_only = model.vision_bytes and not plan.vision
    # Each row is a condition, then the flag and values that are given if it is true.
    wanted: tuple[tuple[object, ...], ...] = (
        (True, "--tensor-parallel-size", detail.tensor),
        (detail.pipeline > 1, "--pipeline-parallel-size", detail.pipeline),
        (True, "--max-model-len", plan.context),
        (True, "--max-num-seqs", plan.slots),
        (detail.share, "--gpu-memory-utilization", detail.share),
        (kv != "auto", "--kv-cache-dtype", kv),
        (detail.offload_gib, "--cpu-offload-gb", detail.offload_gib),
        (text_only and (version or _TEXT_ONLY_SINCE) >= _TEXT_ONLY_SINCE, "--language-model-only"),
        (reasoning, "--reasoning-parser", reasoning),
        (tools, "--enable-auto-tool-choice"),
        (tools, "--tool-call-parser", tools),
        (plan.mtp_draft, "--speculative-config", json.dumps(drafting, separators=(",", ":"))),
    )
    ours = [Flag(str(name), tuple(map(str, values))) for given, name, *values in wanted if given]
    raw = [flag for flag in group_flags(plan.options.raw_flags) if flag.key not in _SIZES]
    return with_flags((program, "serve", model.ref), *words_of((*ours, *raw)))


def with_flags(command: Sequence[str], *words: str) -> tuple[str, ...]:
    """Append flags to a command. A later flag replaces an earlier one, or its opposite."""
    start = next((at for at, word in enumerate(command) if is_flag(word)), len(command))
    flags = group_flags((*command[start:], *words))
    last = {flag.key.replace("--no-", "--", 1): flag for flag in flags}
    return (*command[:start], *words_of(last.values()))


def _parsers(model: Checkpoint) -> tuple[str | None, str | None]:
    """Return the names of the model's reasoning parser and tool parser.

    A model that never thinks gets no reasoning parser, which would take all it writes for thinking.
    """
    reasoning, tools = next(
        (parsers for kind, *parsers in _PARSERS if model.model_type.startswith(kind)), (None, None)
    )
    if not model.model_type.startswith("qwen3"):
        return reasoning, tools
    name = PurePath(model.ref).name.lower()
    thinks = model.thinks
    if thinks is None:
        thinks = not re.search("instruct|coder", name)
    if not thinks:
        reasoning = None
    if "coder" in name:
        tools = "qwen3_coder"
    return reasoning, tools


def node_commands(command: Sequence[str], nodes: int, head: str) -> tuple[tuple[str, ...], ...]:
    """Return a command for each computer. Only the first serves requests, and only locally."""
    commands = []
    for rank in range(nodes):
        cluster = ("--nnodes", str(nodes), "--node-rank", str(rank), "--master-addr", head)
        role = ("--headless",) if rank else ("--host", "127.0.0.1")
        commands.append(with_flags(command, *cluster, *role))
    return tuple(commands)
