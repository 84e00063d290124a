"""A plan's verdict and speed in a few words, the same in the window and on the command line."""

from fitroom.domain import units
from fitroom.domain.plan import LONG_PROMPT_TOKENS, Plan, Verdict

EMBEDDING_MODEL = (
    "This is an embedding model: it turns text into numbers for searching, and writes no answers."
)


def verdict_words(plan: Plan) -> str:
    kind = "RAM" if plan.short_of == "RAM" else "VRAM"
    missing = f"{units.memory(plan.missing_mib)} more {kind}"
    return {
        Verdict.GPU: "Fits on the GPU" + "s" * (len(plan.devices) > 1),
        Verdict.SPLIT: "Fits in GPU and RAM",
        Verdict.CPU: "Fits in RAM",
        Verdict.DISK: f"Will be slow: needs {missing}" if plan.missing_mib else "Pages from disk",
        Verdict.NO: f"Needs {missing}" if plan.missing_mib else "Does not fit",
        Verdict.REMOTE: "Runs on another computer",
    }[plan.verdict]


def speed_words(plan: Plan) -> str:
    if plan.decode_tps is None or plan.verdict is Verdict.NO:
        return ""
    return "~" * (not plan.measured) + units.speed(plan.decode_tps)


def pace_words(tps: float) -> str:
    """How a speed feels. People read about 5 tokens a second."""
    paces = (
        (40, "Very fast"),
        (20, "Fast"),
        (10, "Fast enough"),
        (6, "A little slow"),
        (0, "Slow"),
    )
    return next(words for least, words in paces if tps >= least)


def range_words(plan: Plan) -> str:
    return basis_words(plan) if speed_words(plan) else ""


def basis_words(plan: Plan) -> str:
    """What its speed rests on, even if it does not fit."""
    if plan.measured or plan.decode_tps_range is None:
        return "measured here" * plan.measured
    low, high = (units.speed(tps).removesuffix(" tok/s") for tps in plan.decode_tps_range)
    return f"estimate, {low} to {high}"


def prompt_wait_words(plan: Plan) -> str:
    if not plan.prompt_wait_s or plan.verdict is Verdict.NO or plan.context < LONG_PROMPT_TOKENS:
        return ""
    wait = units.duration(max(plan.prompt_wait_s, 1))
    return f"A {LONG_PROMPT_TOKENS:,}-token prompt takes about {wait}."
