"""What measurements and the engine's own accounting have taught us about one machine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AnswerSpeed:
    """The speeds of one real answer, and what the uncorrected speed model gives at its depth."""

    depth: int
    decode_tps: float
    expected_decode_tps: float
    prefill_tps: float | None = None  # only of a prompt that was long enough to tell
    expected_prefill_tps: float | None = None


@dataclass(frozen=True)
class Use:
    """The latest answers of one model in launches that were alike."""

    kind: str  # the same for launches that work in the same way
    planned_tps: float  # the uncorrected estimate for an empty context, which tells them apart
    # The speed model covers such a launch, so its error says something of others.
    is_modelled: bool
    answers: tuple[AnswerSpeed, ...]  # the oldest first


@dataclass(frozen=True)
class Observation:
    """A measured speed, beside what the uncorrected speed model gives for the same launch."""

    model_key: str
    settings_key: str
    read_bytes: int  # per token; models that read similar amounts predict each other best
    processor_share: float  # the share of a token's time that is spent on the CPU
    mtp: bool
    decode_tps: float
    expected_decode_tps: float
    prefill_tps: float | None = None
    expected_prefill_tps: float | None = None
    decode_tps_range: tuple[float, float] | None = None
    set_by_user: tuple[str, ...] = ()  # the settings that the planner was not left to choose
    expert_cache: bool = False
    speed_model: int = 1  # the version that gave the expected speeds
    design: str = ""  # the same for every quant of a model
    title: str = ""  # the model's name, as shown to the user
    use: Use | None = None  # where the speeds are the medians of answers, and not from a test


@dataclass(frozen=True)
class Correction:
    """How much more than our own sums the engine counted on one GPU. It can be negative."""

    model_key: str
    context: int
    device: str
    mib: int
    flags: tuple[str, ...] = ()  # it holds only with these flags, which the planner cannot count


@dataclass(frozen=True)
class GivenUp:
    """A setting or an engine with which a model has crashed or answered wrongly."""

    model_key: str
    setting: str
    reason: str  # A sentence for the plan.
    values: str = ""  # What the options gave the setting when it failed.
    engine: str | None = None  # The engine that runs the model instead.


@dataclass(frozen=True)
class Calibration:
    """The corrections that the planner applies on this machine."""

    observations: tuple[Observation, ...] = ()  # the newest first
    corrections: tuple[Correction, ...] = ()
    margin_mib: int = 0  # added to the reserve, because a plan of ours ran out of memory
    pinning_fails: bool = False  # page-locking RAM has failed, so weights in RAM are mapped
    cache_refused: frozenset[str] = frozenset()  # models whose expert cache crashed or was slower
    repack_refused: frozenset[str] = frozenset()  # models whose repacked weights crashed
    given_up: tuple[GivenUp, ...] = ()
