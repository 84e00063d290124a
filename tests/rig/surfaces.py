"""Synthetic machines for the tuner's search: a true speed, a planner that is wrong, and noise.

The ranges follow published results for Qwen3.6-35B-A3B. The planner knows the cost of experts in
RAM and the typical MTP gain. It does not know this machine's acceptance, cache hit rate, best CPU
share and thread count, memory spills or crashes.
"""

import itertools
import math
import random
from dataclasses import dataclass, replace

from fitroom.core.options import Aim
from fitroom.tuning.tuner.search import SearchOutcome, TunerSearch
from fitroom.tuning.tuner.space import Space, axes_for

NOISE = 0.02  # the deviation of one load's score
KINDS = ("mtp wins", "mtp loses", "cache and mtp together", "cache wins", "spills")
VALUES = {
    "mtp": (0, 1, 2, 3, 4, 5, 6),
    "mtp_p_min": (0.0, 0.5, 0.75),
    "n_cpu_moe": (0, 2, 5),  # layers more than the planner's
    "moe_cache_mib": (0, 0.6, 1.0),  # of its room
    "moe_cache_cpu_share": (0.0, 0.5, 0.95),
    "speculation": ((), ("ngram-mod",)),
    "kv": ("f16", "q8_0"),
    "threads": (4, 5, 6, 12),
    "load_mode": ("mmap", "none"),
}
PLANNED = {"mtp_p_min": 0.0, "threads": 6}


@dataclass(frozen=True)
class Physics:
    acceptance: float = 0.7
    draft_cost: float = 0.42  # of checking one more token, as a share of a plain step
    cache_gain: float = 1.0  # at its largest size
    cached_draft_cost: float = 0.42  # experts in the cache make a draft cheaper to check
    cpu_share_gain: float = 1.0  # of a cache whose misses the processor computes
    ngram_gain: float = 1.0
    threshold_gain: float = 0.0
    thread_gains: tuple = (0.93, 0.97, 1.0, 0.9)
    kv_gain: float = 1.0
    copy_gain: float = 1.0
    spill: float = 1.0  # what is left of the speed with the card filled as the planner fills it
    crashes: tuple = ()  # a setting and its value

    def speed(self, s):
        if self.crashes and s[self.crashes[0]] == self.crashes[1]:
            return None
        cached = math.sqrt(s["moe_cache_mib"])
        cost = self.draft_cost + (self.cached_draft_cost - self.draft_cost) * cached
        tokens = sum(self.acceptance**n for n in range(s["mtp"] + 1))
        speed = 40 * tokens / (1 + cost * s["mtp"]) * self.cache_gain**cached
        speed *= 1 + self.threshold_gain * s["mtp_p_min"] * min(s["mtp"], 3) / 3
        speed *= self.cpu_share_gain ** (s["moe_cache_cpu_share"] * cached)
        speed *= self.ngram_gain if s["speculation"] else 1
        displaced = s["n_cpu_moe"] - (s["kv"] == "q8_0") * 0.7
        speed *= 0.977**displaced * (1 if s["n_cpu_moe"] or 0 < cached < 1 else self.spill)
        speed *= self.thread_gains[VALUES["threads"].index(s["threads"])]
        speed *= self.kv_gain if s["kv"] == "q8_0" else 1
        return speed * (self.copy_gain if s["load_mode"] == "none" else 1)


def _physics(kind, chance):
    between = chance.uniform
    usual = Physics(
        acceptance=between(0.6, 0.8),
        draft_cost=(cost := between(0.35, 0.6)),
        cached_draft_cost=cost,
        cache_gain=between(0.5, 0.9),
        threshold_gain=between(-0.04, 0.04),
        thread_gains=(between(0.88, 1), between(0.95, 1.03), 1.0, between(0.8, 1.02)),
        kv_gain=between(0.96, 1.0),
        copy_gain=between(0.98, 1.03),
        crashes=chance.choice([(), (), ("load_mode", "none"), ("mtp", 6), ("moe_cache_mib", 1.0)]),
    )
    cheap, dear = between(0.15, 0.3), between(0.85, 1.2)
    changes = {
        "mtp wins": {"draft_cost": cheap, "cached_draft_cost": cheap},
        "mtp loses": {"draft_cost": dear, "cached_draft_cost": dear},
        # Each loses on its own, so a search that changes one setting at a time stops short.
        "cache and mtp together": {
            "draft_cost": between(0.82, 0.95),
            "cached_draft_cost": between(0.1, 0.2),
            "cache_gain": between(0.88, 0.98),
        },
        "cache wins": {"cache_gain": between(1.2, 2.0)},
        "spills": {"spill": between(0.55, 0.75)},
    }
    newer = {"cpu_share_gain": between(0.85, 1.2), "ngram_gain": between(0.95, 1.01)}
    return replace(usual, **changes[kind], **newer)


class Surface:
    def __init__(self, seed):
        self.kind = KINDS[seed % len(KINDS)]
        self.chance = random.Random(seed)
        self.truth = _physics(self.kind, self.chance)
        planner, scale = Physics(), self.chance.uniform(0.7, 1.3)
        start = PLANNED | {"mtp": self.chance.choice([0, 2])}
        self.axes = axes_for(VALUES, Aim.CHAT)
        self.start = tuple(a.values.index(start.get(a.name, a.values[0])) for a in self.axes)
        self.space = Space(
            self.axes,
            self.start,
            lambda p: planner.speed(self.settings(p)) * scale if self.fits(p) else None,
        )

    def settings(self, point):
        return {axis.name: axis.values[at] for axis, at in zip(self.axes, point, strict=True)}

    def fits(self, point):
        s = self.settings(point)
        return not (s["moe_cache_mib"] and s["n_cpu_moe"])

    def speed(self, point):
        return self.truth.speed(self.settings(point))

    def optimum(self, **fixed):
        points = itertools.product(
            *(
                [axis.values.index(fixed[axis.name])]
                if axis.name in fixed
                else range(len(axis.values))
                for axis in self.axes
            )
        )
        return max(self.speed(point) or 0 for point in points if self.fits(point))

    def tune(self, loads):
        """Run the real search. Return the point that it would save, and every load that it made."""
        search, made = TunerSearch(self.space), []
        while load := search.next_load(loads - len(made)):
            made.append(load)
            speed = self.speed(load.point)
            search.record(load, speed and speed * self.chance.lognormvariate(0, NOISE))
        finding = search.finding()
        return (finding.point if finding.ending is SearchOutcome.WON else self.start), made
