"""Sets the planner's sums beside the buffer sizes in published load logs."""

import json
import statistics
from pathlib import Path

from fitroom.core.engine import Capabilities
from fitroom.core.options import LaunchOptions
from fitroom.core.units import MIB
from fitroom.planning import caches, ledger
from fitroom.planning.accountant import Accountant
from fitroom.planning.planner import inputs_for, plan
from tests.rig import planning

GEOMETRIES = {"35B": "35b-a3b", "27B": "27b", "4B": "4b", "32-layer": "9b"}
# What a log's columns leave out, by its position: from its note, or else from the other figures.
UNSTATED = {
    0: {"gpu_layers": 41, "n_cpu_moe": 37},
    1: {"outputs": 2048},  # from llama-fit-params
    3: {"old": True},  # the branch before MTP was merged, which kept no snapshots of the state
    6: {"old": True},
    8: {"ubatch": 2048},
    9: {"ubatch": 2048, "gpu_layers": 62},
    10: {"ubatch": 2048},
    12: {"old": True},
    15: {"mtp_draft_n": 3, "kv_type": "q8_0"},
    16: {"old": True},
    17: {"old": True},
} | {position: {"old": True} for position in range(18, 23)}
AMPLE_MIB = 1 << 20


def logs():
    text = (Path(__file__).parent / "data" / "memory.json").read_text(encoding="utf-8")
    return [log | UNSTATED.get(n, {}) for n, log in enumerate(json.loads(text)["logs"])]


def ours(log):
    """The same figures as the log has. Its slots share its context; ours have one each."""
    name = next(name for word, name in GEOMETRIES.items() if word in log["model"])
    slots = log.get("slots", 4 if "4 slots" in log.get("note", "") else 1)
    options = LaunchOptions(
        context=log["ctx"] // slots,
        slots=slots,
        kv=log.get("kv_type", "f16"),
        ubatch=log.get("ubatch", 512),
        mtp=log.get("mtp_draft_n", 0),
        gpu_layers=log.get("gpu_layers"),
        n_cpu_moe=log.get("n_cpu_moe"),
    )
    gpu = planning.card(AMPLE_MIB, backend=log["backend"].lower())
    question = planning.machine(gpu), planning.shape(name), options
    engine = planning.LIKE_B9222 if log.get("old") else Capabilities()
    planned, (inputs, _) = plan(*question, engine), inputs_for(*question, engine)
    settings = planned.detail.settings._replace(outputs=log.get("outputs", 0))
    parts = Accountant(inputs, settings).ledger(planned.detail.layout).gpus[0]
    draft_kv = caches.mtp_cache(inputs, settings).size_bytes(inputs.sums.draft)
    figures = {
        "kv_mib": parts[ledger.KV],
        "rs_mib": parts[ledger.STATE],
        "compute_mib": parts[ledger.COMPUTE],
        "draft_kv_mib": draft_kv,
    }
    if parts.get(ledger.MTP):
        figures["draft_compute_mib"] = parts[ledger.MTP] - draft_kv
    return {key: size / MIB for key, size in figures.items()}


def pairs(*keys):
    """(position, key, published, ours) for each of these figures that a log has."""
    for position, log in enumerate(logs()):
        figures = ours(log)
        yield from ((position, k, log[k], figures[k]) for k in keys if k in log and k in figures)


def measure():
    exact = [abs(mine - theirs) for *_, theirs, mine in pairs("kv_mib", "rs_mib", "draft_kv_mib")]
    compute = list(pairs("compute_mib", "draft_compute_mib"))
    errors = [mine - theirs for *_, theirs, mine in compute]
    return {
        "kv_and_recurrent": {"figures": len(exact), "largest_error_mib": round(max(exact), 2)},
        "compute_buffers": {
            "figures": len(compute),
            "median_error_mib": round(statistics.median(map(abs, errors))),
            "median_error_percent": round(
                100 * statistics.median(abs(mine / theirs - 1) for *_, theirs, mine in compute)
            ),
            "furthest_under_mib": round(-min(errors)),
            "furthest_over_mib": round(max(errors)),
        },
    }
