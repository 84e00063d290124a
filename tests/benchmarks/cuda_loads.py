"""Loads planned launches in the real CUDA back end, fills the context, and then counts."""

import random
import re
import shlex
import sys
from dataclasses import replace

import psutil
import requests

from fitroom.core.errors import FitroomError
from fitroom.core.task import Task
from fitroom.core.units import MIB
from fitroom.launch.resolve import confirmed_launch
from fitroom.measuring.private_engine import temporary_server
from fitroom.planning.ledger import PROGRAM
from fitroom.storage.workspace import Workspace
from tests.benchmarks.real_loads import CARD_2, CARD_3, CARD_6, FAST_3, MODELS, card_mib, launched
from tests.rig import assets
from tests.rig.planning import usual_pc

_PROMPT_SHARE = 0.95  # of the context
_PROMPT_TIMEOUT_S = 900
MTP = "--spec-type draft-mtp --spec-draft-n-max"
Q8 = "-ctk q8_0 -ctv q8_0"
# The cards, the model and raw flags. A word in braces is a stand-in's path. The 35B is mapped
# where RAM would otherwise have to hold a copy of every expert.
LOADS = (
    (("3060",), "35b", f"-c 32768 {MTP} 2"),
    (("3060",), "35b", f"-c 131072 -ub 2048 {Q8} {MTP} 2 -lm mmap"),
    (("3060",), "35b", f"-cmoe --moe-cache-mib 5000 -ub 2048 {MTP} 2 -lm mmap"),
    (("3060", "4060"), "35b", f"{MTP} 2 --mmproj-auto -lm mmap"),
    (("3060",), "dense", "-ub 4096 -b 4096 --spec-type none"),
    (("3060",), "dense", f"-c 131072 -ub 4096 {Q8} {MTP} 2"),
    ((CARD_6, FAST_3), "dense", f"-c 65536 {MTP} 2"),
    ((CARD_3,), "dense", "-c 16384 --spec-type none"),
    (("3060",), "dense", "-c 65536 -np 4 -kvu -ctk q8_0 -ctv q4_0"),
    (("3060",), "dense", "-c 16384 -fa off"),
    ((CARD_6,), "dense", f"-c 16384 -nkvo -ncffn 6 {MTP} 2"),
    (("3090", "3060"), "dense", "-dev CUDA1 --mmproj-auto"),
    (("3060",), "dense", f"-ub 2048 {MTP} 3 -ctkd q8_0 --spec-draft-n-ubatch 256"),
    (("3060",), "dense", "--spec-type ngram-mod,draft-mtp -b 256"),
    ((CARD_3,), "mid", f"{MTP} 2 --mmproj-auto"),
    ((CARD_2, FAST_3), "mid", f"-ts 1,2 -cmoe --moe-cache-mib 600 {MTP} 2"),
    ((CARD_3,), "mid", r"-ot 'blk\.1[0-9]\.ffn_up_exps=CPU'"),
    ((CARD_3, FAST_3), "mid", r"-ot 'blk\.[0-4]\.ffn_.*_exps=CUDA0'"),
    (("3060",), "dense", "-md {dense} --draft-max 4"),
    (("3060", CARD_3), "mid", "-dev CUDA0 -md {mid} -devd CUDA1 -ncmoed 12 -ctkd q8_0"),
    (("3060", "3060"), "dense", f"-sm tensor {MTP} 2"),
    ((CARD_3,), "mid", "-c 4096 -ctk iq4_nl --no-op-offload --spec-type none"),
)
LONG_MID = f"-c 131072 -ub 4096 -ctkd q8_0 {MTP} 2"
# Splits, which keep some layers' experts on the card beside a cache. A fourth item is the free RAM
# of the usual PC, which is then planned for in place of this computer.
SPLITS = (
    (("3060",), "35b", "", 20_000),
    (("3060",), "35b", f"{MTP} 2", 20_000),
    ((CARD_6,), "mid", f"{LONG_MID} {Q8} -ncmoe 12"),
    ((CARD_6,), "mid", f"{LONG_MID} --moe-cache-mib 300 --spec-draft-n-ubatch 4096"),
    ((CARD_2,), "mid", f"-c 16384 -ncmoe 19 {MTP} 2 -bs --spec-draft-sampling probabilistic"),
)
# These were first run after the planner's factors were settled.
HELD_OUT = (
    (("3090",), "27b", f"-c 65536 -ub 1024 {Q8} {MTP} 3"),
    (("3060", "4060ti"), "27b", f"-c 49152 -ub 2048 {MTP} 2 --mmproj-auto"),
    (("3060",), "27b", "-c 24576 -ctk q4_0 -ncffn 40 --spec-type none -lm mmap"),
    (("4060",), "35b", "-c 98304 -ub 4096 -ctk q5_1 --spec-type ngram-simple -lm mmap"),
    (("4060ti", "3060"), "35b", f"-c 65536 -np 2 -ub 1024 {MTP} 4"),
    (("4060ti",), "35b", r"-c 20000 -fa off -ot 'ffn_down_exps=CPU' -lm mmap"),
    ((CARD_3, FAST_3), "mid", "-c 24576 -np 3 -kvu -md {mid} -ncmoed 99 -ctk bf16"),
    ((CARD_2,), "mid", f"-c 12000 -ub 1024 -nkvo {Q8} {MTP} 2"),
)


def read_prompt(endpoint, tokens):
    """No kernel runs, so only greedy sampling is safe."""
    prompt = random.Random(0).choices(range(256), k=tokens)
    body = {"prompt": prompt, "n_predict": 8, "temperature": 0, "ignore_eos": True}
    with requests.Session() as client:
        client.trust_env = False
        client.headers["Authorization"] = f"Bearer {endpoint.api_key}"
        reply = client.post(f"{endpoint.url}/completion", json=body, timeout=_PROMPT_TIMEOUT_S)
    reply.raise_for_status()


def host_buffers_mib(log):
    """What the engine says that it reserved of RAM. Each context may log its buffer twice."""
    loading = log.partition("listening on")[0].rpartition("load_model: loading model '")[2]
    total = 0
    for context in loading.split("constructing llama_context"):
        found = re.findall(r"(?:CPU\w*|CUDA_Host) +(\w+) buffer size = +([\d.]+)", context)
        total += sum(float(mib) for kind, mib in found if kind != "compute")
        total += sum([float(mib) for kind, mib in found if kind == "compute"][-1:])
    return round(total)


def on_the_usual_pc(launch, free_mib):
    """Its plan, with the file mapped so that it runs without 14 GiB of real RAM."""
    pc = usual_pc(free_mib)
    gpus = tuple(replace(gpu, pcie_generation=4, pcie_width=16) for gpu in launch.machine.gpus)
    described = replace(launch, machine=replace(pc, gpus=gpus))
    launch = confirmed_launch(Workspace.default(), described, Task())
    options = replace(launch.plan.options, load_mode="mmap")
    return replace(launch, plan=replace(launch.plan, options=options))


def load(cards, model, flags, free_mib=None):
    words = [
        str(assets.standin(*MODELS[word[1:-1]])) if word.startswith("{") else word
        for word in shlex.split(flags)
    ]
    with launched("cuda", cards, model, {"raw_flags": tuple(words)}) as launch:
        if free_mib:
            launch = on_the_usual_pc(launch, free_mib)
        plan = launch.plan
        row = {
            "cards": " + ".join(card.split(":")[0] for card in cards),
            "model": model,
            "flags": flags,
            "verdict": str(plan.verdict),
            "n_cpu_moe": plan.options.n_cpu_moe,
            "cache_mib": plan.options.moe_cache_mib,
            "prompt_tokens": round(_PROMPT_SHARE * plan.context),
            "corrected_mib": [each.mib for each in launch.calibration.corrections],
            "planned_mib": [device.used_mib for device in plan.devices],
        }
        try:
            with temporary_server(Workspace.default(), launch, Task()) as server:
                logged_mib = host_buffers_mib(server.log.text)
                read_prompt(server.endpoint, row["prompt_tokens"])
                row["held_mib"] = [card_mib(device.id, server.pid) for device in plan.devices]
                row["planned_ram_buffers_mib"] = (
                    plan.ram_used_mib - dict(plan.ram_parts_mib)[PROGRAM]
                )
                row["ram_buffers_mib"] = logged_mib
                row["resident_mib"] = psutil.Process(server.pid).memory_info().rss // MIB
        except FitroomError as error:
            row["failure"] = error.code
    print(row, file=sys.stderr)
    return row


def summary(rows):
    loaded = [row for row in rows if "failure" not in row]
    pairs = [pair for r in loaded for pair in zip(r["planned_mib"], r["held_mib"], strict=True)]
    ram_errors = [row["planned_ram_buffers_mib"] - row["ram_buffers_mib"] for row in loaded]
    return {
        "loads": len(rows),
        "failed": len(rows) - len(loaded),
        "devices": len(pairs),
        "within_1_percent_or_64_mib": sum(abs(a - b) <= max(0.01 * b, 64) for a, b in pairs),
        "furthest_under_mib": max(held - planned for planned, held in pairs),
        "furthest_over_mib": max(planned - held for planned, held in pairs),
        "ram_buffers_planned_less_logged_mib": [min(ram_errors), max(ram_errors)],
        "each": rows,
    }


def measure(cases=LOADS + SPLITS):
    return summary([load(*case) for case in cases])
