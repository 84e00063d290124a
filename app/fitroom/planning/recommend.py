"""Which quant to take, how good each is, and what holds a machine back."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fitroom.core import units
from fitroom.core.machine import Gpu, Machine, gpu_label
from fitroom.core.model import Model
from fitroom.core.plan import Plan, Verdict
from fitroom.core.shape import Shape
from fitroom.planning.devices import with_ids
from fitroom.planning.sums import sums_of

FLOOR_BITS = 4.0
_LEVELS = (  # the least bits for each weight, and what that means
    (0.0, "much reduced"),
    (3.0, "reduced"),
    (FLOOR_BITS, "good"),
    (5.5, "near the original"),
)
_DRIFT = "Below four bits for each weight, answers can lose the topic or repeat themselves."
_SPEED_PER_DIVERGENCE = 25  # 0.004 of KL divergence is worth a tenth of the speed
_AMPLE_TPS = 60  # beyond this, speed counts for half
_SPARE_BESIDE_CACHE_MIB = 7168  # what the planner asks for, and 4 GiB for other programs
_CACHE_AT_RISK = 0.15  # of the speed: with less, some launches will have to do without the cache
_SPARE_MIB = 4096  # for other programs
_RAM_AT_RISK = 0.15  # of the speed: with less, a plan that keeps weights in RAM may start to swap
_CLEAR_STEP = 1.1  # quants that are closer in size are not worth telling apart
_SWAPPING_MIB = 1024
_DESKTOP_MIB = 1536  # of VRAM: more than this is another program's


@dataclass(frozen=True)
class Quality:
    bits_per_weight: float
    level: int  # 1 to 4
    warning: str | None = None
    label: str = ""
    kl_mean: float | None = None  # published; lower is closer to the original


@dataclass(frozen=True)
class Picks:
    best: str | None = None
    fastest: str | None = None
    finest: str | None = None
    reason: str = ""
    shortlist: tuple[str, ...] = ()  # the few that are worth choosing between


class _RatedPlan(NamedTuple):
    ref: str
    plan: Plan
    quality: Quality
    tps: float
    quant: str
    size_bytes: int


def quality(model: Model, shape: Shape) -> Quality:
    sums = sums_of(shape)
    bits = round(8 * sums.total_bytes / max(sums.total_weights, 1), 2)
    level = sum(bits >= least for least, _ in _LEVELS)
    warning = _DRIFT if bits < FLOOR_BITS else None
    return Quality(bits, level, warning, _LEVELS[level - 1][1], model.kl_mean)


def recommend(rows: Sequence[tuple[Model, Shape, Plan]]) -> Picks:
    rated = [
        _RatedPlan(m.ref, plan, quality(m, shape), plan.decode_tps or 0, m.quant, m.size_bytes)
        for m, shape, plan in rows
    ]
    running = [row for row in rated if row.plan.verdict is not Verdict.NO and row.tps]
    fitting = [row for row in running if row.plan.verdict.in_memory]
    if not fitting:
        return _least_bad(rated, running)
    sound = [row for row in fitting if not row.quality.warning]
    # One that fills RAM to the brim would start to swap as soon as a browser was opened.
    roomy = [row for row in sound if row.plan.options.cache_ram_mib]
    best = max(roomy or sound or fitting, key=lambda row: _merit(row) - _ram_risk(row.plan))
    fastest = max(fitting, key=lambda row: (row.tps, row.quality.bits_per_weight))
    finest = max(fitting, key=lambda row: (row.quality.bits_per_weight, row.tps))
    if not sound:
        reason = f"Nothing of four bits or more fits, and this is the best that does. {_DRIFT}"
    elif len(fitting) == 1:
        reason = "The only quant here that fits."
    elif best is not max(sound, key=_merit):
        reason = "The best of those that leave some RAM for other programs."
    elif best is finest:
        reason = "The highest quality that fits, and smaller quants gain little speed."
    else:
        reason = "The best balance of speed and quality."
    smaller, larger = _neighbours(best, fitting)
    against = [_compared(row, best) for row in (smaller, larger) if row]
    quickest = max(sound or fitting, key=lambda row: row.tps)  # the fastest of all may be unsound
    shortlist = dict.fromkeys(row.ref for row in (quickest, smaller, best, larger) if row)
    return Picks(best.ref, fastest.ref, finest.ref, " ".join((reason, *against)), tuple(shortlist))


def _neighbours(
    best: _RatedPlan, fitting: list[_RatedPlan]
) -> tuple[_RatedPlan | None, _RatedPlan | None]:
    """The nearest clearly smaller quant, and the nearest clearly larger, that nothing beats."""
    unbeaten = [row for row in fitting if not any(_beats(other, row) for other in fitting)]
    unbeaten.sort(key=lambda row: row.size_bytes)
    smaller = (row for row in reversed(unbeaten) if row.size_bytes * _CLEAR_STEP < best.size_bytes)
    larger = (row for row in unbeaten if row.size_bytes > best.size_bytes * _CLEAR_STEP)
    return next(smaller, None), next(larger, None)


def _beats(one: _RatedPlan, other: _RatedPlan) -> bool:
    """On size, speed and quality alike."""
    ours = one.quality
    theirs = other.quality
    if ours.kl_mean and theirs.kl_mean:
        as_good = ours.kl_mean <= theirs.kl_mean
    else:
        as_good = ours.bits_per_weight >= theirs.bits_per_weight
    return as_good and one.size_bytes < other.size_bytes and one.tps >= other.tps


def _compared(row: _RatedPlan, best: _RatedPlan) -> str:
    gain = row.tps / best.tps - 1
    speed = (
        f"{abs(gain):.0%} {'faster' if gain > 0 else 'slower'}" if abs(gain) >= 0.01 else "as fast"
    )
    size = units.file_size(abs(row.size_bytes - best.size_bytes))
    size += " larger" if row.size_bytes > best.size_bytes else " smaller"
    bits = f"{row.quality.bits_per_weight:.1f} bits instead of {best.quality.bits_per_weight:.1f}"
    return f"{row.quant} is {size} and {speed}, with {bits}."


def _least_bad(rated: list[_RatedPlan], running: list[_RatedPlan]) -> Picks:
    if not rated:
        return Picks()
    nearest = min(running or rated, key=lambda row: row.plan.missing_mib)
    where = "RAM" if nearest.plan.short_of == "RAM" else f"on the {nearest.plan.short_of}"
    need = f"needs {units.memory(nearest.plan.missing_mib)} more {where}"
    if not running:
        return Picks(reason=f"No quant fits: the smallest {need}.")
    return Picks(nearest.ref, reason=f"No quant fits in memory. This one {need}, and will be slow.")


def _merit(row: _RatedPlan) -> float:
    speed = math.log(row.tps) - math.log(max(row.tps / _AMPLE_TPS, 1)) / 2
    if row.plan.options.moe_cache_mib and row.plan.ram_spare_mib < _SPARE_BESIDE_CACHE_MIB:
        speed -= _CACHE_AT_RISK
    # Every row goes by this curve, drawn through Qwen3.6-35B-A3B's published divergences, so that
    # a row with a figure of its own is not set against one with a guess.
    divergence = 0.04 * 2 ** (-1.75 * (row.quality.bits_per_weight - 3.85))
    return speed - _SPEED_PER_DIVERGENCE * divergence


def _ram_risk(plan: Plan) -> float:
    """The merit of a plan with the expert cache has counted this already."""
    is_exempt = plan.verdict is Verdict.GPU or plan.options.moe_cache_mib
    return 0 if is_exempt or plan.ram_spare_mib >= _SPARE_MIB else _RAM_AT_RISK


def bottlenecks(machine: Machine, plan: Plan) -> tuple[str, ...]:
    """What the user could change to make this plan faster, the weightiest first."""
    used = {device.id for device in plan.devices}
    machine = with_ids(machine)
    gpus = [gpu for gpu in machine.gpus if gpu.id in used or not used]
    of_gpus = (note for gpu in gpus for note in _of_gpu(gpu, gpu_label(gpu, machine), plan))
    return (*_of_ram(machine, plan), *of_gpus)


def _of_ram(machine: Machine, plan: Plan) -> Iterator[str]:
    if machine.swap_used_mib > _SWAPPING_MIB and machine.ram_free_mib < machine.ram_mib / 4:
        swapped = units.memory(machine.swap_used_mib)
        yield f"This computer is swapping ({swapped} on disk). Closing programs would help."
    if plan.missing_mib and plan.short_of == "RAM":
        missing = units.memory(plan.missing_mib)
        taken_mib = machine.ram_mib - machine.ram_free_mib
        if plan.missing_mib < taken_mib / 2:
            taken = units.memory(taken_mib)
            yield f"Other programs hold {taken} of RAM. Freeing {missing} would let this fit."
        else:
            yield f"RAM is the limit: {missing} more would let this fit."
    elif (
        plan.verdict is not Verdict.GPU and not plan.options.cache_ram_mib and not plan.missing_mib
    ):
        yield "RAM is nearly full, so earlier prompts cannot be kept and must be read again."


def _of_gpu(gpu: Gpu, name: str, plan: Plan) -> Iterator[str]:
    if gpu.unified or gpu.backend == "rpc":
        return
    held_mib = gpu.vram_mib - gpu.free_mib
    if held_mib > _DESKTOP_MIB and plan.verdict is not Verdict.GPU:
        held = units.memory(held_mib)
        yield f"Other programs hold {held} of the {name}. Closing them would make room."
    if gpu.gbps and gpu.rated_gbps and gpu.gbps < 0.9 * gpu.rated_gbps:
        yield (
            f"The memory of the {name} runs at {gpu.gbps:.0f} GB/s, below its rated "
            f"{gpu.rated_gbps:.0f}. Check its clock and power settings."
        )
    width = gpu.pcie_width
    most = gpu.pcie_max_width or 16
    if width and (width < most or width <= 4) and plan.verdict in (Verdict.SPLIT, Verdict.DISK):
        yield (
            f"The {name} has a PCIe link of only {units.count(width, 'lane')}, "
            "which slows long prompts and the expert cache while part of the model is in RAM."
        )
