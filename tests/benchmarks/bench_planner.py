"""How right the planner is, and how quick. Every card is simulated, and every model a stand-in."""

import statistics
import time
from dataclasses import replace

from fitroom.core.options import Aim, LaunchOptions
from fitroom.models.catalogue import catalogue
from fitroom.models.geometry import approximate_shape
from fitroom.planning.planner import plan
from fitroom.planning.recommend import choose_quant, recommend
from tests.benchmarks import (
    cache_loads,
    catalogue_loads,
    cuda_loads,
    plan_grid,
    published_memory,
    real_loads,
    speed_fit,
    try_on_accuracy,
)
from tests.rig.planning import card, machine, usual_pc

ROWS = 25


def replan():
    """A slider's sweep over the catalogue's first 25 quants."""
    models = [model for repository in catalogue() for model in repository.models][:ROWS]
    shapes = [approximate_shape(model) for model in models]
    machines = {
        "one card": machine(card()),
        "the usual PC": usual_pc(),
        "two cards": machine(card(), card(8188, 272, 0)),
    }

    def milliseconds(computer, options):
        started = time.perf_counter()
        plans = [plan(computer, shape, options) for shape in shapes]
        rows = list(zip(models, shapes, plans, strict=True))
        recommend(rows, choose_quant(rows))
        return 1000 * (time.perf_counter() - started)

    results = {
        "rows": len(shapes),
        "first_ms": round(milliseconds(machine(card()), LaunchOptions()), 1),
    }
    for name, computer in machines.items():
        for options in (LaunchOptions(aim=aim) for aim in Aim):
            times = [
                milliseconds(computer, replace(options, context=n * 8192)) for n in range(1, 33)
            ]
            results[f"{name}, {options.aim}"] = {
                "median_ms": round(statistics.median(times), 1),
                "slowest_ms": round(max(times), 1),
            }
    return results


def measure(folder, only=None):
    parts = {
        "loads": real_loads.measure_loads,
        "cuda": cuda_loads.measure,
        "cuda-splits": lambda: cuda_loads.measure(cuda_loads.SPLITS),
        "cuda-held-out": lambda: cuda_loads.measure(cuda_loads.HELD_OUT),
        "catalogue": lambda: catalogue_loads.measure(folder),
        "cache": cache_loads.measure,
        "headline": real_loads.measure_headline,
        "memory": published_memory.measure,
        "speed": speed_fit.measure,
        "search": plan_grid.measure,
        "replan": replan,
        "try-on": lambda: try_on_accuracy.measure(folder),
    }
    if only and only not in parts:
        raise SystemExit(f"The parts are {', '.join(parts)}.")
    return {name: part() for name, part in parts.items() if only in (None, name)}
