"""Notices a model that runs, but not as well as it should."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fitroom.core import units
from fitroom.core.errors import Fix
from fitroom.core.gauges import Alert
from fitroom.core.plan import Verdict
from fitroom.core.server import Activity, Launch
from fitroom.hardware.readings import read_hardware, swap_used_mib
from fitroom.hardware.scan import scan_hardware

_SLOW_SHARE = 0.5  # of the low end of the plan's range
_DEEP_TOKENS = 65_536  # a plan is for an empty context; this deep, about half the speed is normal
_SWAPPING_MIB = 256
_ENOUGH_TOKENS = 100
_REJECTED_BELOW = 0.3
_JUDGED_TOKENS = 32  # A shorter answer says little about speed.
_READ_EVERY_S = 1.0
_THROTTLED_FOR_S = 30


@dataclass(frozen=True)
class Symptoms:
    launch: Launch
    activity: Activity
    decode_tps: float | None = None  # the best of the last few readings, of answers that ran alone
    swapped_mib: int = 0  # since it started
    throttled: bool = False
    unused_card: str | None = None  # one that the system has, and the engine does not list


class AlertWatch:
    """Collects the symptoms of one start of an engine. It reads the hardware only under load."""

    def __init__(self, launch: Launch) -> None:
        self._symptoms = Symptoms(launch, Activity(), unused_card=_unlisted_card(launch))
        self._alerts = alerts(self._symptoms)
        self._swap_at_start_mib = swap_used_mib()
        self._speeds: deque[float] = deque(maxlen=3)
        self._read_at = float("-inf")
        self._throttled_at = float("-inf")

    def look(self, activity: Activity) -> tuple[Alert, ...]:
        before = self._symptoms
        now = time.monotonic()
        if activity.requests and now - self._read_at >= _READ_EVERY_S:
            self._read_at = now
            if any(gpu.throttled for gpu in read_hardware(before.launch.machine.gpus).gpus):
                self._throttled_at = now
        if activity == before.activity:
            return self._alerts
        latest = activity.latest
        is_new = latest != before.activity.latest
        if is_new and latest.decode_tps and latest.tokens >= _JUDGED_TOKENS and not activity.shared:
            self._speeds.append(latest.decode_tps)
        self._symptoms = replace(
            before,
            activity=activity,
            decode_tps=max(self._speeds, default=None),
            swapped_mib=swap_used_mib() - self._swap_at_start_mib,
            throttled=now - self._throttled_at < _THROTTLED_FOR_S,
        )
        self._alerts = alerts(self._symptoms)
        return self._alerts


def _unlisted_card(launch: Launch) -> str | None:
    cards = scan_hardware().gpus if launch.engine.capabilities.gpus == () else ()
    return cards[0].name if cards else None


def alerts(symptoms: Symptoms) -> tuple[Alert, ...]:
    if not symptoms.launch.engine.traits.tunable:
        return ()
    found = (*_engine(symptoms), *_speed(symptoms))
    slow = any(alert.code in ("throttled", "swapping", "spill", "slow") for alert in found)
    return (*found, *_drafts(symptoms, slow))


def _engine(symptoms: Symptoms) -> Iterator[Alert]:
    launch = symptoms.launch
    planned = next((device.name for device in launch.plan.devices if device.weights_mib), None)
    idle = planned if symptoms.activity.on_gpu is False else symptoms.unused_card
    if idle:
        text = f"The engine is not using the {idle}, so it runs slowly. Install a build for it."
        yield Alert("gpu_unused", text, Fix.UPDATE_ENGINE)
    if not launch.engine.capabilities.vectorised and launch.plan.verdict is not Verdict.GPU:
        text = (
            "This build of the engine does not use the processor's vector instructions (AVX2 or "
            "NEON), which makes the part of the model in RAM about 2.5 times slower."
        )
        yield Alert("not_vectorised", text, Fix.UPDATE_ENGINE)
    if launch.update_advice:
        yield Alert("engine_outdated", launch.update_advice, Fix.UPDATE_ENGINE)


def _speed(symptoms: Symptoms) -> Iterator[Alert]:
    plan = symptoms.launch.plan
    seen = symptoms.decode_tps
    if seen is None or plan.decode_tps is None:
        return
    least = (plan.decode_tps_range or (plan.decode_tps,))[0] * _SLOW_SHARE
    if seen >= least / _slowing(symptoms):
        return
    fact = f"It writes {units.speed(seen)}, where about {units.speed(plan.decode_tps)} was planned."
    if symptoms.throttled:
        yield Alert("throttled", f"{fact} The GPU is throttling: check its cooling and its power.")
    elif symptoms.swapped_mib >= _SWAPPING_MIB:
        text = f"{fact} The computer is swapping RAM to disk: close other programs, and plan again."
        yield Alert("swapping", text, Fix.REPLAN)
    elif plan.rests_on_guess:
        return  # the expert cache is the likelier cause, and the speed check takes it off
    elif plan.devices and symptoms.activity.on_gpu is not False:
        text = (
            f"{fact} The GPU's memory has probably spilled into shared memory, which is much "
            "slower. Close programs that use the GPU, and plan again."
        )
        yield Alert("spill", text, Fix.REPLAN)
    else:
        text = f"{fact} Close programs that use the processor, and turn off power saving."
        yield Alert("slow", text)


def _drafts(symptoms: Symptoms, slow: bool) -> Iterator[Alert]:
    activity = symptoms.activity
    plain = symptoms.launch.plan_without_mtp
    if not symptoms.launch.plan.mtp_draft or activity.tokens < _ENOUGH_TOKENS:
        return
    if not activity.draft_tokens:
        text = "MTP is on, but the engine has drafted no tokens, so it only takes memory."
        yield Alert("no_drafts", text, Fix.MTP_OFF)
        return
    accepted = activity.draft_accepted / activity.draft_tokens
    if accepted < _REJECTED_BELOW:
        text = f"The model accepts only {accepted:.0%} of MTP's drafts. The rest are wasted work."
        yield Alert("drafts_rejected", text, Fix.MTP_OFF)
    elif symptoms.decode_tps and plain and plain.decode_tps and not slow:
        # An estimate has to be beaten by its whole margin before it can accuse a measurement.
        bar = plain.decode_tps if plain.measured else (plain.decode_tps_range or (0,))[0]
        if symptoms.decode_tps <= bar / _slowing(symptoms):
            text = (
                f"MTP's drafts are accepted ({accepted:.0%}), but it gains nothing here: "
                f"{units.speed(symptoms.decode_tps)} with it, and {units.speed(plain.decode_tps)} "
                f"{'measured' if plain.measured else 'expected'} without."
            )
            yield Alert("no_gain", text, Fix.MTP_OFF)


def _slowing(symptoms: Symptoms) -> float:
    return 1 + (symptoms.activity.context_tokens or 0) / _DEEP_TOKENS
