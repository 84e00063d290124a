"""`fitroom check --against Q8_0` for Q4_K_M and Q2_K, beside llama-perplexity on the same text.

The tool is run here on its own, on the whole text and with its usual windows of 512 tokens.
"""

import json
import re
import subprocess
import sys
import time

from fitroom.storage.resources import resource
from tests.rig import assets

QUANTS = ("Q4_K_M", "Q2_K")
TEXT = resource("comparison.txt")
WINDOW = ("--ctx-size", "512", "--batch-size", "512", "--no-escape")


def starter_quant(folder, quant):
    if quant == "Q8_0":
        return assets.starter()
    target = folder / assets.starter().name.replace("Q8_0", quant)
    assets.quantise(assets.starter(), target, quant)
    return target


def perplexity(model, probabilities, *flags):
    tool = assets.recent_engine().with_name("llama-perplexity")
    command = [
        tool,
        "-m",
        model,
        "-f",
        TEXT,
        *WINDOW,
        "--kl-divergence-base",
        probabilities,
        *flags,
    ]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def check(model, reference):
    command = [sys.executable, "-m", "fitroom", "check", model, "--against", reference, "--json"]
    command += ["--engine", assets.recent_engine(), "--ctx", "2048"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def compare(model, reference, probabilities):
    printed = perplexity(model, probabilities, "--kl-divergence")
    tools_agreement = float(re.search(r"Same top p:\s+([\d.]+)", printed)[1])
    began = time.monotonic()
    result = check(model, reference)
    agreement = result["top_token_agreement"] * 100
    return {
        "agreement": round(agreement, 1),
        "places": result["positions"],
        "perplexitys_agreement": tools_agreement,
        "within_5_points": abs(agreement - tools_agreement) <= 5,
        "kl_divergence": result["kl_divergence"],
        "perplexitys_kl_divergence": float(re.search(r"Mean\s+KLD:\s+([\d.]+)", printed)[1]),
        "failed": {
            each["label"]: [test["name"] for test in each["checks"] if not test["passed"]]
            for each in result["results"]
        },
        "seconds": round(time.monotonic() - began),
    }


def measure(folder, only):
    """`only` is a model, or a model and a quant such as granite:Q2_K."""
    models = {"granite": assets.granite, "starter": lambda quant: starter_quant(folder, quant)}
    only_model, _, only_quant = (only or "").partition(":")
    results = {}
    for name, quant_of in models.items():
        if only_model not in ("", name):
            continue
        reference = quant_of("Q8_0")
        source = assets.granite_source() if name == "granite" else reference
        probabilities = folder / f"{name}.bin"
        perplexity(reference, probabilities)
        results[name] = {"quants_made_from": source.name}
        for quant in QUANTS:
            if only_quant in ("", quant):
                results[name][quant] = compare(quant_of(quant), reference, probabilities)
    return results
