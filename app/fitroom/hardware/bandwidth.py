"""How fast the processor reads RAM, which decides the speed of whatever is kept there."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from fitroom.core.units import MIB
from fitroom.hardware.other_load import is_on_battery

READ_SHARE_OF_PEAK = 0.8  # published speeds come with rated peaks, which no read reaches
_MAX_THREADS = 16
_TOTAL_MIB = 1024  # several times the largest desktop cache
_ROUNDS = 4
_MOST_WHEN_DISTURBED_GBPS = 38.4  # two channels of DDR4-2400
_UNDISTURBED = 0.7  # of the cores' time


def measure_ram_gbps(cores: int, free_mib: int) -> tuple[float, bool]:
    """Scan a block on each core at once, and convert the best round to a rated peak.

    Also says whether the probe had the cores to itself and mains power; if not, it is rough.
    """
    import numpy as np

    threads = min(cores, _MAX_THREADS)
    block_bytes = max(min(_TOTAL_MIB, 256 * threads, free_mib // 4) // threads, 4) * MIB
    together = threading.Barrier(threads, timeout=30)

    worked_s: list[float] = []

    def scan(_: int) -> list[tuple[float, float]]:
        block = np.ones(block_bytes, np.uint8)
        spans = []
        before = time.thread_time()
        for _ in range(_ROUNDS):
            together.wait()
            began = time.perf_counter()
            block.max()
            spans.append((began, time.perf_counter()))
        worked_s.append(time.thread_time() - before)
        return spans

    began = time.perf_counter()
    worked = time.process_time()
    with ThreadPoolExecutor(threads, "fitroom-bandwidth") as pool:
        rounds = zip(*pool.map(scan, range(threads)), strict=True)
    share = (time.process_time() - worked) / (time.perf_counter() - began) / threads
    seconds = min(max(end for _, end in spans) - min(spans)[0] for spans in rounds)
    read_gbps = threads * block_bytes / seconds / 1e9
    gbps = read_gbps / READ_SHARE_OF_PEAK
    had_the_cores = share > _UNDISTURBED
    if not had_the_cores and (mean_s := sum(worked_s) / threads / _ROUNDS):
        # Time spent waiting for a core says nothing of the RAM. Threads that took turns did not
        # compete for it either, so this can be too high.
        without_waiting = threads * block_bytes / mean_s / 1e9 / READ_SHARE_OF_PEAK
        gbps = max(gbps, min(without_waiting, _MOST_WHEN_DISTURBED_GBPS))
    return round(gbps, 1), had_the_cores and not is_on_battery()
