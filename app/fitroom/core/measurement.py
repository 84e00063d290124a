"""Figures from a running engine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Timings:
    """The token counts and speeds of one answer so far. None means unknown."""

    tokens: int = 0
    prompt_tokens: int | None = None  # the whole prompt
    cached_tokens: int | None = None  # the part of it that was not read again
    decode_tps: float | None = None
    prefill_tps: float | None = None
    ttft_ms: float | None = None
    draft_tokens: int = 0
    draft_accepted: int = 0

    @property
    def acceptance(self) -> float | None:
        """The share of drafted tokens that were accepted, or None if none were drafted."""
        return self.draft_accepted / self.draft_tokens if self.draft_tokens else None


@dataclass(frozen=True)
class DeviceHeld:
    """The memory that the engine holds on one device."""

    id: str
    used_mib: int


@dataclass(frozen=True)
class Measurement:
    decode_tps: float
    prefill_tps: float | None
    ttft_ms: float | None
    devices: tuple[DeviceHeld, ...] = ()
    ram_used_mib: int | None = None
    decode_tps_range: tuple[float, float] | None = None  # the slowest and the fastest run
    acceptance: float | None = None
    depth: int = 0
    notes: tuple[str, ...] = ()
