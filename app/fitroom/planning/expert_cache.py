"""The expert cache: every expert stays in RAM, and the card keeps those that are used most."""

from dataclasses import replace

from fitroom.core import units
from fitroom.core.machine import Gpu
from fitroom.core.options import without
from fitroom.core.units import MIB
from fitroom.planning.accountant import Accountant
from fitroom.planning.devices import is_worker, usable_gpus
from fitroom.planning.inputs import Layout, PlanInputs
from fitroom.planning.ledger import Ledger, total_mib
from fitroom.planning.loading import ram_left_mib

_SIZE_STEP_MIB = 64
_LEAST_TOKENS = 2  # it must hold the experts of so many tokens, or each evicts the last one's
_SPARE_RAM_MIB = 2048  # page-locked RAM cannot be swapped, and earlier prompts need some too


def cache_card(inputs: PlanInputs) -> Gpu | None:
    """The card for a cache, where the choice of one is open and left to the planner."""
    options = inputs.options
    decided = (
        options.moe_cache_mib is not None or inputs.experts_user_placed or inputs.sums.overridden
    )
    if decided or options.engine_fit or options.split_mode or len(options.devices) > 1:
        return None
    offered = inputs.capabilities.expert_cache and inputs.capabilities.offers("--moe-cache-mib")
    if not (offered and inputs.sums.is_mixture and inputs.shape.modelled):
        return None
    gpus = usable_gpus(inputs.machine, options)
    if any(gpu.unified or is_worker(gpu) for gpu in gpus):
        return None
    return max(gpus, key=lambda gpu: gpu.free_mib, default=None)


def is_ruled_out_by_placement(inputs: PlanInputs) -> bool:
    """A cache would be weighed, if the user had not placed the experts."""
    if not inputs.experts_user_placed:
        return False
    options = without(inputs.options, ("n_cpu_moe", "gpu_layers", "tensor_split"))
    gpu = cache_card(replace(inputs, options=options))
    return gpu is not None and is_proven_on(gpu)


def is_proven_on(gpu: Gpu) -> bool:
    """Every published gain is under CUDA, and under Vulkan it has crashed."""
    return gpu.backend == "cuda"


def place_with_cache(accountant: Accountant, gpu: Gpu) -> Layout | None:
    """The cache takes all that is spare on the card. None where that is too little."""
    inputs = accountant.inputs
    sums = accountant.inputs.sums
    more_in_ram = not accountant.caches_on_gpu
    bare = Layout((gpu,), (0, sums.layers), len(sums.expert_names), more_in_ram=more_in_ram)
    spare_mib = gpu.free_mib - inputs.reserve_mib - total_mib(accountant.gpu_parts(bare, 0))
    cache_mib = spare_mib - spare_mib % _SIZE_STEP_MIB
    least_bytes = sums.expert_bytes[-1] * sums.expert_share * _LEAST_TOKENS
    fits = max(least_bytes, MIB) <= cache_mib * MIB < sums.expert_bytes[-1]
    return bare._replace(cache_mib=cache_mib) if fits else None


def ram_obstacle(inputs: PlanInputs, ledger: Ledger) -> str | None:
    short_mib = _SPARE_RAM_MIB - ram_left_mib(inputs, ledger)
    if short_mib <= 0:
        return None
    return f"it keeps every expert in RAM, and that needs {units.memory(short_mib)} more to be free"
