"""What a try-on found, in one line."""

from fitroom.domain import units
from fitroom.domain.plan_words import pace_words
from fitroom.workflows.fitting.try_on import TryOnResult

_AS_EXPECTED = 0.15


def try_on_verdict(result: TryOnResult) -> str:
    tps, expected = result.measurement.decode_tps, result.timed_plan.decode_tps
    words = f"{pace_words(tps)}. Measured on this computer: {units.speed(tps)}"
    if not expected:
        return f"{words}."
    if result.launch.plan.options.moe_cache_mib:
        cached = units.speed(tps * (result.launch.plan.decode_tps or expected) / expected)
        return f"{words}. With the expert cache, which needs the real file, expect about {cached}."
    if abs(gain := tps / expected - 1) <= _AS_EXPECTED:
        return f"{words}, about as expected."
    return f"{words}, {abs(gain):.0%} {'more' if gain > 0 else 'less'} than expected."
