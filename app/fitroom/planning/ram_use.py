"""How much of the RAM that the weights leave may fill up during use."""

import math
from typing import NamedTuple

from fitroom.core.options import Aim
from fitroom.core.units import MIB
from fitroom.planning import caches
from fitroom.planning.inputs import PlanInputs
from fitroom.planning.loading import READ_MODES, load_mode, ram_left_mib
from fitroom.planning.turn import Candidate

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
    roomy: bool  # the weights leave RAM to spare


def ram_use(inputs: PlanInputs, chosen: Candidate) -> RamUse:
    options = inputs.options
    settings = chosen.settings
    aim = inputs.options.aim
    left_mib = ram_left_mib(inputs, chosen.ledger)
    roomy = left_mib >= 0
    left_mib = max(left_mib, 0)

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

    mode = load_mode(inputs, chosen.layout, chosen.ledger)
    # A repacked copy is private, so it cannot be paged from the file, and a mapping adds to it.
    has_room = roomy or mode in READ_MODES
    repack = has_room and inputs.sums.key not in inputs.calibration.repack_refused
    return RamUse(
        mode,
        repack if options.repack is None else options.repack,
        checkpoints,
        cache_mib,
        cache_mib + checkpoints_mib,
        conversation_mib,
        cache_mib < wanted_mib,
        roomy,
    )
