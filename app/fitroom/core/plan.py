"""Where every byte of a launch goes, how fast it should run, and why."""

from dataclasses import dataclass, field
from enum import StrEnum

from fitroom.core import units
from fitroom.core.options import LaunchOptions
from fitroom.core.speculation import Speculation

LONG_PROMPT_TOKENS = 20_000  # about what a coding agent sends first


class Verdict(StrEnum):
    """From best to worst."""

    GPU = "gpu"
    SPLIT = "split"
    CPU = "cpu"
    REMOTE = "remote"  # another computer runs it
    DISK = "disk"
    NO = "no"

    @property
    def rank(self) -> int:
        return _RANKS[self]

    @property
    def in_memory(self) -> bool:
        return self.rank < Verdict.DISK.rank


_RANKS = {verdict: rank for rank, verdict in enumerate(Verdict)}


@dataclass(frozen=True)
class DeviceUse:
    id: str
    name: str
    weights_mib: int
    used_mib: int  # all that the engine holds on it
    parts_mib: tuple[tuple[str, int], ...] = ()  # what makes up used_mib, in the user's words


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What every back end says of a launch. Figures that it cannot know are left out."""

    verdict: Verdict
    options: LaunchOptions  # as they were decided; the engine's command is written from these
    speculation: tuple[Speculation, ...] = ()
    devices: tuple[DeviceUse, ...] = ()  # GPUs only
    ram_used_mib: int = 0
    ram_parts_mib: tuple[tuple[str, int], ...] = ()
    ram_growth_mib: int = 0  # what the prompt cache and checkpoints can add during use
    ram_spare_mib: int = field(default=0, compare=False)  # once loaded; it is never twice the same
    missing_mib: int = 0  # how much more memory would keep it off the disk
    short_of: str = "RAM"  # where it is missing: RAM, or a GPU's name
    decode_tps: float | None = None
    decode_tps_range: tuple[float, float] | None = None
    prefill_tps: float | None = None
    prompt_wait_s: float | None = None  # to read LONG_PROMPT_TOKENS
    measured: bool = False  # the speeds were measured on this machine with these settings
    # The planner chose the expert cache, and no measurement on this machine backs that.
    rests_on_guess: bool = False
    # The predicted speed counts on filling the expert cache from page-locked RAM.
    needs_pinning: bool = False
    approximate: bool = False  # planned without the file's header
    reasons: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    detail: object = None  # the back end's own, such as its layout

    @property
    def context(self) -> int:
        return self.options.context or 0

    @property
    def slots(self) -> int:
        return self.options.slots or 1

    @property
    def vision(self) -> bool:
        return self.options.vision

    @property
    def mtp_draft(self) -> int:
        return self.options.mtp or 0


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
