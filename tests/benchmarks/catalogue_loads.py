"""Loads the catalogue's other architectures in the real CUDA back end, on a simulated RTX 3060."""

from itertools import product

from tests.benchmarks.real_loads import load
from tests.rig.catalogue_models import NOT_QWEN, write_catalogue_model


def measure(folder):
    def row(name, ubatch):
        options = {"ubatch": ubatch, "moe_cache_mib": 0, "load_mode": "mmap"}
        found = load("cuda", ("3060",), write_catalogue_model(folder, name), options)
        (planned,), (held,) = found["planned_mib"], found["held_mib"]
        return {"planned_mib": planned, "held_mib": held, "planned_less_held_mib": planned - held}

    return {f"{name}, {n}": row(name, n) for name, n in product(NOT_QWEN, (512, 2048))}
