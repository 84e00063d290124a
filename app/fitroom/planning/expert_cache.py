"""The expert cache, and the splits between it and a static placement.

In a split, the first layers' experts are in RAM, the other layers' are on the card, and a cache in
the rest of the card holds the most used of those in RAM. Each layer that moves to RAM adds its size
to the cache. That is usually faster, until RAM runs out or can no longer be page-locked.
"""

from bisect import bisect_left, bisect_right
from dataclasses import replace

from fitroom.core.machine import Gpu, Machine
from fitroom.core.options import without
from fitroom.core.units import MIB
from fitroom.planning.accountant import Accountant
from fitroom.planning.decode import DecodeModel, experts_touched, written_per_step
from fitroom.planning.devices import gpu_gbps, is_worker, usable_gpus
from fitroom.planning.inputs import Layout, PlanInputs, places_layers
from fitroom.planning.ledger import total_mib
from fitroom.planning.link import link_bytes_per_s
from fitroom.planning.loading import (
    READ_MODES,
    page_lock_limit_mib,
    page_locked_mib,
    ram_left_mib,
)
from fitroom.planning.prefill import expert_upload_seconds
from fitroom.planning.sums import Sums
from fitroom.planning.turn import (
    CACHE_DISCOUNT,
    TURNS,
    WANTED_FOR_PROMPTS_MIB,
    prompt_room_discount,
)

_SIZE_STEP_MIB = 32
# A cache must hold the experts of so many steps: 8% of the 35B's, or 19% with MTP. With MTP, caches
# of up to 13% have lost speed, and the smallest with a clear gain had 19%.
_LEAST_STEPS = 2.5
_LARGE_SHARE = 0.5  # This much is enough even where a step uses most of a few large experts.
_RUNGS = 10  # The speed changes slowly around its peak, so a tenth of the layers is a fine step.


def cache_cards(inputs: PlanInputs) -> list[Gpu]:
    """Return the cards worth trying for a cache, if that is left to the planner, the freest first.

    The freest is often the one in the narrow slot, since the other draws the desktop.
    """
    options = inputs.options
    if options.moe_cache_mib is not None or options.n_cpu_moe == 0:
        return []
    if places_layers(options, inputs.sums) or inputs.sums.overridden:
        return []
    if options.engine_fit or options.split_mode or len(options.devices) > 1:
        return []
    offered = inputs.capabilities.expert_cache and inputs.capabilities.offers("--moe-cache-mib")
    if not (offered and inputs.sums.is_mixture and inputs.shape.modelled):
        return []
    gpus = usable_gpus(inputs.machine, options)
    if any(gpu.unified or is_worker(gpu) for gpu in gpus):
        return []
    proven = [gpu for gpu in gpus if is_proven_on(gpu)]
    cards: list[Gpu] = []
    for gpu in sorted(proven or gpus, key=lambda gpu: -gpu.free_mib):
        if not any(_is_as_fast(freer, gpu, inputs.machine) for freer in cards):
            cards.append(gpu)
    return cards


def _is_as_fast(one: Gpu, other: Gpu, machine: Machine) -> bool:
    has_the_link = link_bytes_per_s(one) >= link_bytes_per_s(other)
    return has_the_link and gpu_gbps(one, machine) >= gpu_gbps(other, machine)


def is_ruled_out_by_placement(inputs: PlanInputs) -> bool:
    """Return whether a cache would be weighed, if the user had not placed whole layers."""
    if not places_layers(inputs.options, inputs.sums):
        return False
    options = without(inputs.options, ("gpu_layers", "tensor_split"))
    return any(map(is_proven_on, cache_cards(replace(inputs, options=options))))


def is_proven_on(gpu: Gpu) -> bool:
    """Every published gain is under CUDA, and under Vulkan it has crashed."""
    return gpu.backend == "cuda"


def least_cache_share(sums: Sums, drafts: int) -> float:
    """Return the share of the experts in RAM that a cache of the planner's must hold."""
    return min(_LEAST_STEPS * experts_touched(sums, 1 + drafts), _LARGE_SHARE)


class Splits:
    """The splits of one model on one card, by the number of layers whose experts are in RAM."""

    def __init__(self, accountant: Accountant, gpu: Gpu) -> None:
        inputs = accountant.inputs
        sums = inputs.sums
        self._accountant = accountant
        self._inputs = inputs
        self._gpu = gpu
        self._in_ram_mib = sums.expert_mib_by_layer
        asked = inputs.options.n_cpu_moe
        self._top = sums.layers if asked is None else min(asked, sums.layers)
        # One count, of the split with the most in RAM, gives all the others by subtraction.
        layout = self._layout(self._top)
        ledger = accountant.ledger(layout)
        self._room_mib = gpu.free_mib - inputs.reserve_mib - total_mib(ledger.gpus[0])
        self._ram_room_mib = ram_left_mib(inputs, ledger)
        self._lock_room_mib = page_lock_limit_mib(inputs.machine) - page_locked_mib(layout, ledger)
        self._least = self._least_layers()

    def missing_ram_mib(self) -> int:
        """Return how much more RAM the smallest useful split needs, if RAM is all that it lacks."""
        if self._inputs.options.n_cpu_moe is not None or self._least > self._top:
            return 0
        return max(round(-self._ram_room_mib - self._moved_to_card_mib(self._least)), 0)

    def fastest(self, decode: DecodeModel) -> Layout | None:
        """Return the split with the shortest turn, or None if the card or RAM has room for none."""
        if self._least > self._top or self._room_mib >= self._in_ram_mib[self._top]:
            return None
        if self._inputs.options.n_cpu_moe is not None:
            return self._with_cache(self._top)
        most = self._most_layers(self._ram_room_mib)
        most_locked = min(self._most_layers(self._lock_room_mib), most)
        mode = self._inputs.options.load_mode
        if mode in READ_MODES:
            most = most_locked  # The user rules out mapping, which a larger split would need.
        elif mode or self._inputs.calibration.pinning_fails:
            most_locked = -1
        found = []
        if most_locked >= self._least:
            found.append(self._fastest_between(decode, self._least, most_locked, page_locked=True))
        least_mapped = max(self._least, most_locked + 1)
        if most >= least_mapped:
            found.append(self._fastest_between(decode, least_mapped, most, page_locked=False))
        if not found:
            return None
        _, layers = min(found)
        return self._with_cache(layers)

    def _fastest_between(
        self, decode: DecodeModel, least: int, most: int, page_locked: bool
    ) -> tuple[float, int]:
        """Return the seconds that a turn spends on experts in the fastest split, and its layers.

        Every layer in RAM costs a handover, so on a large card the peak lies below the most.
        """
        inputs = self._inputs
        settings = self._accountant.settings
        aim = inputs.options.aim
        turn = TURNS[aim]
        steps = turn.written / written_per_step(settings.draft_tokens)
        experts = decode.experts(self._gpu, settings.draft_tokens, page_locked)
        upload_s = expert_upload_seconds(inputs, self._gpu, settings.ubatch, page_locked)

        def seconds(layers: int) -> float:
            in_ram = self._in_ram_mib[layers] * MIB
            cached_s, _ = experts.cached(in_ram, layers, self._cache_mib(layers))
            moved_mib = self._moved_to_card_mib(layers)
            discount = CACHE_DISCOUNT + prompt_room_discount(aim, self._ram_room_mib + moved_mib)
            step_s = discount * cached_s + experts.on_card(moved_mib * MIB)
            return steps * step_s + turn.read * in_ram * upload_s

        # The peak is usually the largest split that leaves the room for prompts.
        roomy = self._most_layers(self._ram_room_mib - WANTED_FOR_PROMPTS_MIB[aim])
        start = min(max(roomy, least), most)
        best = (seconds(start), start)
        larger = range(start + 1, most + 1)
        # The rungs do not depend on the start, so a little more RAM does not move a peak below it.
        rungs = range(self._top, least - 1, -max(self._top // _RUNGS, 1))
        smaller = [layers for layers in rungs if layers < start]
        for direction in (larger, smaller):
            for layers in direction:
                tried = (seconds(layers), layers)
                if tried > best:
                    break
                best = tried
        return best

    def _most_layers(self, room_mib: float) -> int:
        """Return the most layers that stay within a limit, given what the top split leaves."""
        most_mib = self._in_ram_mib[self._top] + room_mib
        return min(bisect_right(self._in_ram_mib, most_mib) - 1, self._top)

    def _moved_to_card_mib(self, layers: int) -> float:
        return self._in_ram_mib[self._top] - self._in_ram_mib[layers]

    def _cache_mib(self, layers: int) -> float:
        return self._room_mib - self._moved_to_card_mib(layers)

    def _least_layers(self) -> int:
        """Return the fewest layers that give a useful cache, or more than all if none do."""
        least_share = least_cache_share(self._inputs.sums, self._accountant.settings.draft_tokens)
        # The experts that fit on the card in neither way are the same amount in every split.
        uncached_mib = self._in_ram_mib[self._top] - self._room_mib
        return bisect_left(self._in_ram_mib, uncached_mib / (1 - least_share))

    def _with_cache(self, layers: int) -> Layout | None:
        """The card is counted again, since its buffers depend on which tensors are in RAM."""
        layout = self._layout(layers)
        spare_mib = self._room_mib
        if layers < self._top:
            used_mib = total_mib(self._accountant.gpu_parts(layout, 0))
            spare_mib = self._gpu.free_mib - self._inputs.reserve_mib - used_mib
        cache_mib = spare_mib - spare_mib % _SIZE_STEP_MIB
        return layout._replace(cache_mib=cache_mib) if cache_mib > 0 else None

    def _layout(self, layers: int) -> Layout:
        sums = self._inputs.sums
        return Layout(
            gpus=(self._gpu,),
            bounds=(0, sums.layers),
            experts_in_ram=sums.first_expert[layers],
            draft_experts_in_ram=(self._inputs.options.n_cpu_moe or 0) > sums.layers,
            more_in_ram=not self._accountant.caches_on_gpu,
        )
