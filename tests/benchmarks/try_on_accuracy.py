"""Try on against the real file, on the processor: the starter, and a mixture with random weights.

The two take turns, each in a fresh engine with the same plan, and the means are compared. The
real starter reads and writes real text; the mixture has no language, so it gets random tokens.
"""

import os
import statistics
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

from fitroom.core.task import Task
from fitroom.fitting.try_on import METHOD, try_on
from fitroom.launch.request import Request
from fitroom.measuring.private_engine import temporary_server
from fitroom.measuring.timing import measure as time_server
from fitroom.models.shapes import read_shape
from fitroom.storage.workspace import Workspace
from fitroom.ui.runtime import Runtime
from tests.fixtures.serving import prepare_launch
from tests.rig import assets

ORDER = (True, False, False, True)  # real or not; a steady drift in speed cancels out
FIGURES = ("decode_tps", "prefill_tps", "ram_used_mib")


def compare(runtime, path, real_text):
    workspace, ref = runtime.workspace, str(path)
    options = {"engine": str(assets.recent_engine()), "context": 4096, "mtp": 0}
    launch = prepare_launch(workspace, ref, options, Task())
    vocabulary = read_shape(workspace, launch.model, Task()).vocab_size
    method = replace(METHOD, random_vocab=None if real_text else vocabulary)
    real, hollow = [], []
    for is_real in ORDER:
        if is_real:
            with temporary_server(workspace, launch, Task()) as server:
                real.append(time_server(server, method, Task(), launch.plan.context))
        else:
            hollow.append(try_on(runtime.client, Request(ref, options), Task()).measurement)
    results = {}
    for figure in FIGURES:
        truths, trials = ([getattr(m, figure) for m in side] for side in (real, hollow))
        truth, trial = statistics.mean(truths), statistics.mean(trials)
        results[figure] = {
            "real": round(truth, 1),
            "try_on": round(trial, 1),
            "error_percent": round(100 * (trial / truth - 1), 1),
            "real_spread_percent": round(100 * (max(truths) - min(truths)) / truth, 1),
        }
    return results


def measure(folder):
    mixture = folder / "mid-random.gguf"
    recipe = ["--shape", "mid", "--random"]
    with closing(Runtime(Workspace(folder / "try-on"))) as runtime:
        results = {"starter": compare(runtime, assets.starter(), real_text=True)}
        try:
            subprocess.run(
                [sys.executable, assets.HERE / "standin.py", mixture, *recipe], check=True
            )
            with mixture.open("r+b") as file:
                os.fsync(file.fileno())  # or the system would write it out during the timing
            results["mid_random"] = compare(runtime, mixture, real_text=False)
        finally:
            mixture.unlink(missing_ok=True)
    errors = [abs(model[f]["error_percent"]) for model in results.values() for f in FIGURES[:2]]
    return results | {"within_10_percent": max(errors) <= 10}
