"""Loads planned launches in the real engine on simulated cards, and reads what it then holds."""

import ctypes
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import psutil

from fitroom.core.errors import FitroomError
from fitroom.core.options import Aim
from fitroom.core.task import Task
from fitroom.core.units import MIB
from fitroom.engines.llama_cpp.command import model_arguments
from fitroom.launch.prepare import fetch_missing, plan_fetched
from fitroom.launch.request import Request
from fitroom.measuring.private_engine import temporary_server
from fitroom.net.ports import free_port
from fitroom.storage.workspace import Workspace
from tests.rig import assets

CARD_2, CARD_3, CARD_6 = (f"Card of {n} GiB:{n * 1024}:128:7000" for n in (2, 3, 6))
FAST_3 = "Fast card of 3 GiB:3072:256:7000"
MODELS = {
    "mid": ("mid",),
    "dense": ("9b", "--gb", "4.2"),
    "27b": ("27b", "--gb", "17.1"),
    "35b": ("35b-a3b", "--gb", "21.3"),
}
ENGINES = {
    "cuda": assets.cuda_engine,
    "recent": assets.recent_engine,
    "b9222": lambda: assets.conda_engine(9222),
}
K = 1024
LOADS = (
    ("recent", (CARD_2,), "mid", {"context": 4 * K, "mtp": 0}),
    ("recent", (CARD_2,), "mid", {"mtp": 2}),
    ("recent", (CARD_3,), "mid", {"mtp": 2, "vision": True}),
    ("recent", (CARD_3,), "mid", {"aim": Aim.AGENT}),
    ("recent", (CARD_6,), "mid", {"context": 256 * K, "mtp": 2}),
    ("recent", (CARD_6,), "mid", {"context": 8 * K, "slots": 4, "mtp": 3}),
    ("recent", (CARD_3,), "mid", {"mtp": 0, "moe_cache_mib": 400}),
    ("recent", (CARD_2, FAST_3), "mid", {"mtp": 2}),
    ("recent", (CARD_3, FAST_3), "mid", {"context": 64 * K, "mtp": 0}),
    ("recent", ("igpu", CARD_3), "mid", {"mtp": 2}),
    ("recent", (CARD_3,), "dense", {"mtp": 0}),
    ("recent", (CARD_6,), "dense", {"context": 8 * K, "mtp": 2}),
    ("recent", (CARD_6, FAST_3), "dense", {"context": 64 * K, "mtp": 2}),
    ("recent", (CARD_6, FAST_3), "dense", {"context": 64 * K, "mtp": 2, "load_mode": "mmap"}),
    ("b9222", (CARD_6,), "dense", {"context": 8 * K, "mtp": 0}),
    ("b9222", (CARD_2,), "mid", {"context": 4 * K, "mtp": 0}),
    ("b9222", (CARD_3,), "mid", {"mtp": 2}),
    ("b9222", (CARD_3,), "mid", {"vision": True}),
    ("b9222", (CARD_6,), "mid", {"context": 256 * K, "mtp": 2}),
    ("b9222", (CARD_6,), "mid", {"aim": Aim.AGENT, "mtp": 0}),
    ("b9222", (CARD_2, FAST_3), "mid", {"mtp": 2}),
    ("b9222", ("igpu", CARD_3), "mid", {"context": 64 * K, "mtp": 0}),
    ("b9222", (CARD_3,), "mid", {"context": 16 * K, "slots": 2, "ubatch": 1024}),
    ("recent", (), "mid", {"mtp": 0}),
    ("b9222", (), "mid", {"mtp": 2}),
)
HEADLINE = ("recent", ("3060",), "35b", {"context": 32 * K, "mtp": 2, "ubatch": 512, "kv": "q8_0"})


@contextmanager
def launched(engine, cards, model, options):
    """The launch that Fitroom would make of these options, while these cards are in the machine."""
    variables = assets.simulated_cards(*cards) if cards else {}
    with mock.patch.dict(os.environ, variables):
        if cards:
            ctypes.CDLL(str(Path(variables["VK_LAYER_PATH"]) / "libnvidia-ml.so.1"))
        path = model if isinstance(model, Path) else assets.standin(*MODELS[model])
        yield launch_of(Workspace.default(), path, engine=str(ENGINES[engine]()), **options)


def launch_of(workspace, path, **options):
    fetched = fetch_missing(workspace, Request(str(path), options), Task())
    return plan_fetched(workspace, fetched, Task())


def card_mib(device_id, pid):
    """The card's own count. Ids follow the rig's order; under CUDA, list `igpu` last."""
    path = Path(os.environ["SIMGPU_STATE"]) / f"{device_id[-1]}.{pid}"
    return round(int(path.read_text()) / MIB)


def ram_mib(pid, cards_mib, log):
    """Resident memory. The simulated driver maps the cards' and pinned host memory alike.

    So its mappings count in full, as pinned memory would, less what the cards say that they hold.
    Beside two cards the buffers for a graph's inputs are plain memory, which no prompt has touched
    yet. The log gives their sizes, and they count in full too.
    """
    maps = psutil.Process(pid).memory_maps(grouped=False)
    drivers_mib = [part.size / MIB for part in maps if "allocation fd" in part.path]
    others_mib = sum(part.rss for part in maps if "allocation fd" not in part.path) / MIB
    untouched = [mib for mib in inputs_mib(log) if all(abs(mib - n) > 0.1 for n in drivers_mib)]
    return round(sum(drivers_mib) + others_mib + sum(untouched)) - cards_mib


def inputs_mib(log):
    """One for the model, and one for MTP. Each may be logged more than once."""
    contexts = log.split("output buffer size")
    logged = (re.findall(r"Host compute buffer size = +([\d.]+)", text) for text in contexts)
    return [float(sizes[-1]) for sizes in logged if sizes]


def load(engine, cards, model, options):
    with launched(engine, cards, model, options) as launch:
        plan = launch.plan
        row = {
            "engine": engine,
            "cards": " + ".join(card.split(":")[0] for card in cards) or "none",
            "model": model,
            "context": plan.context * plan.slots,
            "mtp": plan.mtp_draft,
            "vision": plan.vision,
            "verdict": str(plan.verdict),
            "planned_mib": [device.used_mib for device in plan.devices],
        }
        # Warming up takes long on a software GPU, and allocates only the projector's buffer.
        quick = [] if plan.vision else ["--no-warmup"]
        try:
            with temporary_server(Workspace.default(), launch, Task(), quick) as server:
                row["held_mib"] = [card_mib(device.id, server.pid) for device in plan.devices]
                row["planned_ram_mib"] = plan.ram_used_mib
                row["ram_mib"] = ram_mib(server.pid, sum(row["held_mib"]), server.log.text)
                row["weights_mib"] = weights_on_card(server.log.text)
        except FitroomError as error:
            row["failure"] = error.code
    print(row, file=sys.stderr)
    return row


def weights_on_card(log):
    sizes = re.findall(r"Vulkan\d model buffer size = +([\d.]+)", log)
    return round(sum(map(float, sizes)))


def summary(rows):
    loaded = [row for row in rows if "failure" not in row]
    pairs = [
        pair for row in loaded for pair in zip(row["planned_mib"], row["held_mib"], strict=True)
    ]
    return {
        "loads_on_cards": sum(bool(row["planned_mib"]) for row in rows),
        "failed": len(rows) - len(loaded),
        "devices": len(pairs),
        "within_3_percent_or_100_mib": sum(abs(a - b) <= max(0.03 * b, 100) for a, b in pairs),
        "furthest_under_mib": max(held - planned for planned, held in pairs),
        "furthest_over_mib": max(planned - held for planned, held in pairs),
        "ram_planned_less_real_mib": {
            verdict: [
                r["planned_ram_mib"] - r["ram_mib"] for r in loaded if r["verdict"] == verdict
            ]
            for verdict in ("cpu", "split", "gpu")
        },
        "each": rows,
    }


def measure_loads():
    return summary([load(*case) for case in LOADS])


def engine_places_mib(server, arguments):
    """The weights that the engine's --fit puts on the card. It is stopped before reading any."""
    quick = ["--load-mode", "none", "--log-verbosity", "4", "--port", str(free_port())]
    with subprocess.Popen(
        [*server, *arguments, *quick], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            return next(mib for line in process.stderr if (mib := weights_on_card(line)))
        finally:
            process.kill()


def measure_headline():
    with launched(*HEADLINE) as launch:
        server, plan = launch.engine.server, launch.plan
        usual = [
            "--model",
            str(launch.model.path),
            "--ctx-size",
            "32768",
            "--spec-type",
            "draft-mtp",
        ]
        defaults_mib = engine_places_mib(server, usual)
        left_to_engine = replace(plan.options, engine_fit=True)
        fitted = replace(launch, plan=replace(plan, options=left_to_engine))
        fit_mib = engine_places_mib(server, model_arguments(fitted))
    row = load(*HEADLINE)
    return {
        "weights_on_the_card_mib": {
            "fitroom": row.get("weights_mib"),
            "engine_defaults": defaults_mib,
            "engine_fit_with_our_settings_and_reserve": fit_mib,
        },
        "times_the_defaults": round(row.get("weights_mib", 0) / defaults_mib, 2),
        "load": row,
    }
