"""A hollow model's drafts cost what real ones do, but none is right. The rate has to be assumed."""

from dataclasses import replace

from fitroom.core.measurement import Measurement
from fitroom.core.server import Launch
from fitroom.planning.decode import DRAFT_CHANCE

_FLAG = "--spec-synth-rates"


def _rates(launch: Launch) -> list[float]:
    """For each drafted token, the chance that it and all before it are accepted."""
    return [DRAFT_CHANCE**position for position in range(1, launch.plan.mtp_draft + 1)]


def draft_flags(launch: Launch) -> tuple[str, ...]:
    if not (launch.plan.mtp_draft and launch.engine.capabilities.offers(_FLAG)):
        return ()
    return _FLAG, ",".join(f"{rate:.4f}" for rate in _rates(launch))


def with_assumed_drafts(measurement: Measurement, launch: Launch) -> Measurement:
    """Scale the speed to the assumed rate: from none, or from the engine's few random draws."""
    rates = _rates(launch)
    if not rates or measurement.acceptance is None:
        return measurement
    gain = (1 + sum(rates)) / (1 + measurement.acceptance * len(rates))
    low, high = measurement.decode_tps_range or (measurement.decode_tps,) * 2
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
