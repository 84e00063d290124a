"""The agreement that `fitroom check --against` finds with Q8_0, beside llama-perplexity's.

Both get Fitroom's text. The tool reads it whole, in its usual windows of 512 tokens, and the
check samples its own passages, with no limit on its time.
"""

import math
import re
import subprocess

from fitroom.core.task import Task
from fitroom.measuring.likeness import compare_samples, open_text, take_sample
from fitroom.measuring.private_engine import temporary_server
from fitroom.storage.resources import resource
from fitroom.storage.workspace import Workspace
from tests.fixtures.serving import prepare_launch
from tests.rig import assets

QUANTS = ("Q4_K_M", "Q2_K")


def starter_quant(folder, quant):
    if quant == "Q8_0":
        return assets.starter()
    target = folder / assets.starter().name.replace("Q8_0", quant)
    assets.quantise(assets.starter(), target, quant)
    return target


def perplexity(model, probabilities, *flags):
    command = [assets.recent_engine().with_name("llama-perplexity"), "--model", model, *flags]
    command += ["--file", resource("comparison.txt"), "--no-escape", "--ctx-size", "512"]
    command += ["--batch-size", "512", "--kl-divergence-base", probabilities]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def sample(model):
    workspace = Workspace.default()
    workspace.prepare()
    options = {"engine": str(assets.recent_engine()), "context": 2048}
    launch = prepare_launch(workspace, model, options, Task())
    with temporary_server(workspace, launch, Task()) as server:
        return take_sample(
            server.endpoint, open_text(None), math.inf, Task(), like=None, write=False
        )


def compare(model, reference_sample, probabilities):
    printed = perplexity(model, probabilities, "--kl-divergence")
    tools_percent = float(re.search(r"Same top p:\s+([\d.]+)", printed)[1])
    comparison = compare_samples(sample(model), reference_sample, open_text(None), "Q8_0")
    percent = comparison.top_token_agreement * 100
    return {
        "agreement_percent": round(percent, 1),
        "places": comparison.positions,
        "perplexity_percent": round(tools_percent, 1),
        "within_5_points": abs(percent - tools_percent) <= 5,
        "kl_divergence": float(re.search(r"Mean\s+KLD:\s+([\d.]+)", printed)[1]),
    }


def measure(folder, only):
    models = {"granite": assets.granite, "starter": lambda quant: starter_quant(folder, quant)}
    results = {}
    for name, quant_of in models.items():
        if only not in (None, name):
            continue
        reference = quant_of("Q8_0")
        probabilities = folder / f"{name}.bin"
        perplexity(reference, probabilities)
        reference_sample = sample(reference)
        results[name] = {}
        for quant in QUANTS:
            results[name][quant] = compare(quant_of(quant), reference_sample, probabilities)
    return results
