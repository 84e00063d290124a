"""What the gauges show. None is a figure that is unknown, or that has no meaning just then."""

from dataclasses import dataclass

from fitroom.core.errors import Fix


@dataclass(frozen=True)
class GpuReading:
    id: str
    name: str
    total_mib: int
    used_mib: int | None = None  # by every program
    load_percent: int | None = None
    celsius: int | None = None
    watts: float | None = None
    throttled: bool = False


@dataclass(frozen=True)
class Readings:
    ram_mib: int
    ram_used_mib: int
    swap_used_mib: int
    gpus: tuple[GpuReading, ...] = ()


@dataclass(frozen=True)
class Alert:
    """Something that makes a running model slower than it should be, and the remedy."""

    code: str
    text: str
    fix: Fix | None = None
    model_key: str = ""  # The service's key for the model that it is about, if there is one.


@dataclass(frozen=True)
class Sample:
    at_s: float  # on the monotonic clock
    readings: Readings
    decode_tps: float | None = None
    prefill_tps: float | None = None
    acceptance: float | None = None
    context_tokens: int | None = None


@dataclass(frozen=True)
class GaugeState:
    readings: Readings | None = None
    # For a GPU whose memory the system does not report, `readings` has our server's share alone,
    # and this says where that figure is from: "engine" (its own account) or "planned".
    memory_sources: tuple[tuple[str, str], ...] = ()
    decode_tps: float | None = None  # these four are of the current answer, or the last one
    prefill_tps: float | None = None
    acceptance: float | None = None
    context_tokens: int | None = None
    busy: bool = False
    model_key: str = ""  # Of the model that these figures are from.
    history: tuple[Sample, ...] = ()  # the oldest first
    warnings: tuple[Alert, ...] = ()
