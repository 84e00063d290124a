"""What a try-on found, in one line."""

from fitroom.domain import units
from fitroom.domain.measurement import Measurement
from fitroom.domain.plan import Plan
from fitroom.domain.plan_words import pace_words

_AS_EXPECTED = 0.15


def try_on_verdict(plan: Plan, measurement: Measurement) -> str:
    """`plan` is what was expected before the measurement."""
    tps, against = measurement.decode_tps, ""
    if plan.decode_tps:
        gain = tps / plan.decode_tps - 1
        against = f", {abs(gain):.0%} {'more' if gain > 0 else 'less'} than expected"
        against = against if abs(gain) > _AS_EXPECTED else ", about as expected"
    return f"Measured on this computer: {units.speed(tps)}{against}. {pace_words(tps)}."
