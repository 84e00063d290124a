"""What headers cost: traffic for a repository and for a try-on, and time to refuse a bad one.

Parts: listing, refusal, try-on (its accuracy).
"""

import os
import statistics
import struct
import time
import tracemalloc

from fitroom.core.errors import FitroomError
from fitroom.core.task import Task
from fitroom.engines.snapshot import Snapshot
from fitroom.fitting.fit import fit_table, open_fitting
from fitroom.hardware.machine import load_machine
from fitroom.measuring.hollow import write_hollow
from fitroom.models.gguf import header as limits
from fitroom.models.gguf.header import read_header
from fitroom.models.shapes import open_file
from fitroom.storage.workspace import Workspace
from tests.benchmarks import try_on_accuracy
from tests.rig.holes import extend
from tests.rig.hub import LoopbackHub
from tests.rig.quants import publish, write_quants

REPO = "someone/Stand-in-GGUF"


def milliseconds(action, *arguments):
    started = time.perf_counter()
    action(*arguments)
    return round(1000 * (time.perf_counter() - started), 1)


def listing(folder):
    paths, workspace = write_quants(folder / "quants"), Workspace(folder / "listing")
    machine, opened = load_machine("rtx-3060"), []
    results = {
        "quants": len(paths),
        "header_mb": round(read_header(paths[0]).data_offset / 1e6, 1),
        "local_read_ms": milliseconds(read_header, paths[0]),
    }

    def list_all():
        opened.append(open_fitting(Snapshot(workspace, described=machine), REPO, {}, Task()))

    def hollow_out():
        with open_file(workspace, opened[0].repository.models[0].files[0], Task()) as source:
            write_hollow(source, folder / "hollow.gguf", Task())

    with LoopbackHub() as hub:
        os.environ["HF_ENDPOINT"] = hub.url
        publish(hub, REPO, paths)
        for name, action in {"first": list_all, "again": list_all, "try_on": hollow_out}.items():
            served, asked, took_ms = hub.bytes_served, len(hub.requests), milliseconds(action)
            results[name] = {
                "mb": round((hub.bytes_served - served) / 1e6, 1),
                "requests": len(hub.requests) - asked,
                "ms": took_ms,
            }
    contexts = range(8192, 262_145, 8192)
    times = [
        milliseconds(fit_table, opened[0], {"context": context}, Task()) for context in contexts
    ]
    return results | {"replan_ms": {"median": statistics.median(times), "worst": max(times)}}


def _text(value):
    return struct.pack("<Q", len(value)) + value


def _costliest():
    """Headers that go as far as the limits let them, each followed by 50 GB of zeros."""
    start = struct.Struct("<4sIQQ").pack
    strings = _text(b"k") + struct.pack("<IIQ", 9, 8, limits.MAX_STRINGS)
    yield "absurd_count", start(b"GGUF", 3, 2**60, 2**60)
    yield "most_strings", start(b"GGUF", 3, 0, 2) + strings
    words = struct.pack("<IIQ", 9, 8, 1024) + _text(b"ab") * 1024
    keys = (_text(b"%d" % n) + words for n in range(400))
    yield "most_short_arrays", start(b"GGUF", 3, 0, 400) + b"".join(keys)
    rows = (
        _text(b"%01024d" % n) + struct.pack("<I4QIQ", 4, 8, 1, 1, 1, 0, n << 21)
        for n in range(limits.MAX_TENSORS)
    )
    yield "most_tensors", start(b"GGUF", 3, limits.MAX_TENSORS, 0) + b"".join(rows)


def refusal(folder):
    def refuse():
        try:
            read_header(path)
        except FitroomError:
            return
        raise AssertionError(f"{name} was accepted")

    path, results = folder / "bad.gguf", {}
    for name, content in _costliest():
        path.write_bytes(content)
        extend(path, 50_000_000_000)
        took_ms = milliseconds(refuse)
        tracemalloc.start()
        refuse()
        results[name] = {"ms": took_ms, "mb": round(tracemalloc.get_traced_memory()[1] / 1e6, 1)}
        tracemalloc.stop()
    return results


def measure(folder, only=None):
    parts = {"listing": listing, "refusal": refusal, "try-on": try_on_accuracy.measure}
    return {name: part(folder) for name, part in parts.items() if only in (None, name)}
