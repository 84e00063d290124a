"""Assumes an MTP acceptance rate for a hollow model.

Its drafts cost what real ones do, but none of them is right, so the rate cannot be measured.
"""

from dataclasses import replace

from fitroom.core.measurement import Measurement
from fitroom.core.server import Launch
from fitroom.planning.decode import DRAFT_CHANCE

_FLAG = "--spec-synth-rates"


def _rates(launch: Launch) -> list[float]:
    """Return, for each drafted token, the chance that it and all before it are accepted."""
    return [DRAFT_CHANCE**position for position in range(1, launch.plan.mtp_draft + 1)]


def draft_flags(launch: Launch) -> tuple[str, ...]:
    """Return the flags that make the engine accept drafts at the assumed rate, if it can."""
    if not (launch.plan.mtp_draft and launch.engine.capabilities.offers(_FLAG)):
        return ()
    return _FLAG, ",".join(f"{rate:.4f}" for rate in _rates(launch))


def with_assumed_drafts(measurement: Measurement, launch: Launch) -> Measurement:
    """Scale the speed to the assumed acceptance rate.

    The measured rate is either zero or the result of the engine's few random draws.
    """
    rates = _rates(launch)
    if not rates or measurement.acceptance is None:
        return measurement
    gain = (1 + sum(rates)) / (1 + measurement.acceptance * len(rates))
    low, high = measurement.decode_tps_range or (measurement.decode_tps, measurement.decode_tps)
    note = (
        f"MTP acceptance cannot be measured without the weights. The speed assumes the published "
        f"rate, {sum(rates) / len(rates):.0%} of drafted tokens; code gets more, and prose less."
    )
    return replace(
        measurement,
        decode_tps=measurement.decode_tps * gain,
        decode_tps_range=(low * gain, high * gain),
        acceptance=None,
        notes=(*measurement.notes, note),
    )
