"""The automatic plan for the 35B on an RTX 3060 with 32 GiB, loaded in the real CUDA back end.

The card is simulated, and the RAM is described. Two of the loads take 18 GiB of real RAM.
"""

import os
import sys
from dataclasses import replace
from unittest import mock

from fitroom.core.plan import LONG_PROMPT_TOKENS
from fitroom.core.task import Task
from fitroom.launch.resolve import confirmed_launch
from fitroom.measuring.private_engine import temporary_server
from fitroom.storage.workspace import Workspace
from tests.benchmarks.cuda_loads import read_prompt
from tests.benchmarks.real_loads import card_mib, launched

GIB = 1024
# The simulated driver's settings. The first load is the automatic plan with its file mapped.
LOADS = {"mapped": {}, "automatic": {}, "little-pinned": {"SIMGPU_PINNED_MIB": "2048"}}


def described(launch, ram_gib=32, **link):
    link = {"pcie_generation": 4, "pcie_width": 16} | link
    machine = replace(
        launch.machine,
        cpu=replace(launch.machine.cpu, cores=6),
        ram_mib=ram_gib * GIB,
        ram_free_mib=(ram_gib - 4) * GIB,
        ram_gbps=51.2,
        gpus=tuple(replace(gpu, **link) for gpu in launch.machine.gpus),
    )
    return confirmed_launch(Workspace.default(), replace(launch, machine=machine), Task())


def settings(plan):
    keys = ("moe_cache_mib", "mtp", "ubatch", "load_mode")
    return {key: getattr(plan.options, key) for key in keys}


def load(name):
    with mock.patch.dict(os.environ, LOADS[name]), launched("cuda", ("3060",), "35b", {}) as here:
        launch = described(here)
        if name == "mapped":
            options = replace(launch.plan.options, load_mode="mmap")
            launch = replace(launch, plan=replace(launch.plan, options=options))
        (device,) = launch.plan.devices
        row = {"load": name, **settings(launch.plan), "planned_mib": device.used_mib}
        with temporary_server(Workspace.default(), launch, Task()) as server:
            read_prompt(server.endpoint, LONG_PROMPT_TOKENS)
            row["held_mib"] = card_mib(device.id, server.pid)
    print(row, file=sys.stderr)
    return row


def plans_without_the_cache():
    with launched("cuda", ("3060",), "35b", {}) as here:
        return {
            "16 GiB of RAM": settings(described(here, ram_gib=16).plan),
            "PCIe 3 x4": settings(described(here, pcie_generation=3, pcie_width=4).plan),
        }


def measure(names=tuple(LOADS)):
    return {"plans": plans_without_the_cache(), "loads": [load(name) for name in names]}
