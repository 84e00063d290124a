"""How the weights get into RAM, and how much of the rest may fill up during use."""

import math
from typing import NamedTuple

from fitroom.domain.options import Aim
from fitroom.domain.units import MIB
from fitroom.planning import caches
from fitroom.planning.devices import keeps_upload_buffer
from fitroom.planning.inputs import PlanInputs
from fitroom.planning.search import Candidate

_HEADROOM_MIB = 1024  # for whatever else the user opens
_MOST_CHECKPOINTS = {Aim.CHAT: 8, Aim.AGENT: 32}
_LEAST_CHECKPOINTS = 2  # without any, a recurrent model reads the whole chat again at each turn
_CONVERSATIONS = {Aim.CHAT: 2, Aim.AGENT: 4}  # an agent's sub-tasks each have their own prefix
_LEAST_WANTED_CACHE_MIB = {Aim.CHAT: 1024, Aim.AGENT: 8192}


class RamUse(NamedTuple):
    load_mode: str
    repack: bool
    checkpoints: int
    cache_mib: int
    growth_mib: int
    conversation_mib: int  # what remembering one full context takes
    capped: bool  # the cache is smaller than we would like


def ram_use(inputs: PlanInputs, chosen: Candidate) -> RamUse:
    options, settings, aim = inputs.options, chosen.settings, inputs.options.aim
    left_mib = chosen.ledger.spare_ram_mib - _HEADROOM_MIB - inputs.calibration.margin_mib
    roomy, left_mib = left_mib >= 0, max(left_mib, 0)

    checkpoint_mib = caches.checkpoint_bytes(inputs, settings) / MIB
    checkpoints = _MOST_CHECKPOINTS[aim]
    if options.checkpoints is not None:
        checkpoints = options.checkpoints
    elif checkpoint_mib:
        affordable = int(left_mib / 3 / (checkpoint_mib * settings.slots))
        checkpoints = max(min(checkpoints, affordable), _LEAST_CHECKPOINTS)
    checkpoints_mib = math.ceil(checkpoints * checkpoint_mib * settings.slots)

    cache = caches.main_cache(inputs, settings)
    one = cache._replace(streams=1, cells=caches.cells(settings.context))
    kv_mib = one.size_bytes(inputs.sums.running[-1]) / MIB
    conversation_mib = math.ceil(kv_mib + (1 + checkpoints) * checkpoint_mib)
    wanted_mib = max(_CONVERSATIONS[aim] * conversation_mib, _LEAST_WANTED_CACHE_MIB[aim])
    cache_mib = max(min(wanted_mib, left_mib - checkpoints_mib), 0)
    if options.cache_ram_mib is not None:
        cache_mib = wanted_mib = options.cache_ram_mib

    load_mode = inputs.options.load_mode or _load_mode(inputs, chosen, roomy)
    # A repacked copy is private, so it cannot be paged from the file, and a mapping adds to it.
    repack = roomy or load_mode in ("none", "mlock", "dio")
    return RamUse(
        load_mode,
        repack if options.repack is None else options.repack,
        checkpoints,
        cache_mib,
        cache_mib + checkpoints_mib,
        conversation_mib,
        cache_mib < wanted_mib,
    )


def _load_mode(inputs: PlanInputs, chosen: Candidate, roomy: bool) -> str:
    """Mapping drags the whole file through RAM, but its pages can be dropped and not swapped."""
    if chosen.layout.pins_mapping and chosen.ledger.verdict.in_memory:
        return "none"
    if not roomy or not inputs.shape.modelled:
        return "mmap"
    if any(map(keeps_upload_buffer, chosen.layout.gpus)):
        return "none"
    shares_ram = any(gpu.unified and not gpu.set_aside_mib for gpu in chosen.layout.gpus)
    crowds_ram = inputs.sums.total_bytes / MIB > chosen.ledger.spare_ram_mib and not shares_ram
    return "none" if chosen.layout.uses_ram or crowds_ram else "mmap"
