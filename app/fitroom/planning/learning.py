"""Corrects the speed model by what has been measured on this machine."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from fitroom.core.calibration import Observation
from fitroom.core.options import OPTIONS
from fitroom.core.shape import Shape
from fitroom.planning.identity import digest
from fitroom.planning.inputs import BufferSettings, Layout, PlanInputs
from fitroom.planning.speed_constants import SPEED_MODEL

_MOST_CONSULTED = 8
_DEPTH_STEP = 2048  # measurements this close in depth are of the same thing
_OTHER_MTP_WEIGHT = 0.1
_MOST_FROM_ANOTHER = 1.3  # what each other model that was measured may change this one's speed by
_SHARE_SCALE = 0.15
_CACHE_STEP_MIB = 512  # expert caches this close in size are the same
_CPU_SHARE = "moe_cache_cpu_share"
_ADVANCED = tuple(key for key, option in OPTIONS.items() if option.advanced and key != _CPU_SHARE)


class Factors(NamedTuple):
    decode: float = 1.0
    prefill: float = 1.0
    trust: float = 0.0  # 1 where a model like this one was measured in a placement like this one


def design_of(shape: Shape) -> str:
    return f"{shape.architecture} {len(shape.layers)} {shape.embedding_length}"


def settings_key(
    inputs: PlanInputs,
    settings: BufferSettings,
    layout: Layout,
    cpu_share: float,
    more_layers: int = 0,
    more_cache: int = 0,
) -> str:
    """Name a launch, or its neighbour with more layers of experts in RAM or more steps of cache."""
    options = inputs.options
    sums = inputs.sums
    cache_steps = math.ceil(layout.cache_mib / _CACHE_STEP_MIB) + more_cache
    moved_layers = layout.experts_in_ram * sums.layers // max(len(sums.expert_names), 1)
    moved_layers += more_layers
    advanced = [(key, v) for key in _ADVANCED if (v := getattr(options, key)) not in (None, ())]
    advanced += [(_CPU_SHARE, cpu_share)] if cpu_share else []
    return digest(
        # Whoever chose the cache, and whatever MTP's micro-batch is, it is the same launch.
        settings[:6],
        [gpu.id for gpu in layout.gpus],
        (layout.ram_layers, moved_layers, inputs.threads, options.depth // _DEPTH_STEP),
        (cache_steps * _CACHE_STEP_MIB, options.split_mode or "layer", options.mtp_p_min or 0.0),
        *sorted(advanced),  # so a new option leaves the keys of stored measurements as they are
    )


class Experience:
    """The measurements that bear on one model."""

    def __init__(self, inputs: PlanInputs) -> None:
        self._inputs = inputs
        read_bytes = max(inputs.sums.read_bytes, 1)
        # A model a tenth of the size meets other limits, and says next to nothing.
        rated = [
            (math.exp(-(math.log(max(seen.read_bytes, 1) / read_bytes) ** 2) / 2), seen)
            for seen in inputs.calibration.observations
            if seen.use is None or seen.use.is_modelled
        ]
        rated.sort(key=lambda pair: -pair[0])
        # With the expert cache and without it, the model errs for different reasons. But the user's
        # texts slow both alike, so answers speak for both until each has a measurement of its own.
        measured = {(seen.model_key, seen.expert_cache) for _, seen in rated}
        measured |= {(key, False) for key in inputs.calibration.cache_refused}

        def speaks_for(seen: Observation, cached: bool) -> bool:
            stands_in = seen.use is not None and (seen.model_key, cached) not in measured
            return seen.expert_cache == cached or stands_in

        self._rated = {
            cached: [pair for pair in rated if speaks_for(pair[1], cached)][:_MOST_CONSULTED]
            for cached in (False, True)
        }
        self.own = [seen for _, seen in rated if seen.model_key == inputs.sums.key]
        self.of_the_cache = [s for s in self.own if s.expert_cache and not speaks_for(s, False)]

    def exact(
        self, settings: BufferSettings, layout: Layout, cpu_share: float
    ) -> Observation | None:
        """The measurement of this very launch, if there is one."""
        if not self.own:
            return None
        # Free memory drifts between a measurement and the next look at it, and experts with it.
        may_drift = layout.gpus and layout.experts_in_ram and not self._inputs.experts_user_placed
        layers = (0, -1, 1) if may_drift else (0,)
        steps = (0, -1, 1) if settings.expert_cache else (0,)
        keys = (
            settings_key(self._inputs, settings, layout, cpu_share, more_layers, more_cache)
            for more_layers, more_cache in product(layers, steps)
        )
        return next((seen for key in keys for seen in self.own if seen.settings_key == key), None)

    def factors(self, processor_share: float, mtp: bool, expert_cache: bool) -> Factors:
        rated = self._rated[expert_cache]
        if not rated:
            return Factors()
        decode = []
        prefill = []
        trust = 0.0
        for similarity, seen in rated:
            apart = abs(seen.processor_share - processor_share)
            weight = similarity * math.exp(-apart / _SHARE_SCALE)
            weight *= 1 if seen.mtp == mtp else _OTHER_MTP_WEIGHT
            trust = max(trust, similarity * (1 - apart**2))
            decode.append((weight, seen.decode_tps / seen.expected_decode_tps))
            if seen.prefill_tps and seen.expected_prefill_tps and seen.speed_model == SPEED_MODEL:
                prefill.append((weight, seen.prefill_tps / seen.expected_prefill_tps))
        designs = {seen.design for _, seen in rated}
        is_known = self.own or design_of(self._inputs.shape) in designs
        most = math.inf if is_known else _MOST_FROM_ANOTHER ** len(designs)
        writing, reading = (min(max(_mean(r) ** trust, 1 / most), most) for r in (decode, prefill))
        return Factors(writing, reading, trust)


def _mean(ratios: Sequence[tuple[float, float]]) -> float:
    total = sum(weight for weight, _ in ratios)
    return math.exp(sum(w * math.log(ratio) for w, ratio in ratios) / total) if total else 1.0
