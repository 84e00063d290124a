"""What does the gateway cost? The same engine is asked through it and directly, by turns.

`--only` takes speed, first-token or memory; `quick` is every part at a tenth of its size.
"""

import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil

from fitroom.core.server import Endpoint
from fitroom.storage.workspace import Workspace
from tests.fixtures.data import service_process
from tests.fixtures.gateway import HELLO, call, send
from tests.fixtures.serving import Serve
from tests.rig import assets

SIZES = {"speed": 30, "first-token": 200, "memory": 10}
TOKENS, CLIENTS, LARGE_BYTES = 256, 50, 30_000_000


def stream(endpoint, tokens):
    """Seconds to the first token, and the speed from there to the last."""
    body = {"messages": HELLO, "max_tokens": tokens, "stream": True, "ignore_eos": True}
    began = time.perf_counter()
    with call(
        endpoint, "POST", "/v1/chat/completions", json=body | {"temperature": 0}, stream=True
    ) as reply:
        reply.raise_for_status()
        times = [time.perf_counter() for _ in reply.iter_content(None)]
    return times[0] - began, (tokens - 1) / max(times[-1] - times[0], 1e-9)


def by_turns(server, pairs, figure):
    figures = {"bare": [], "gateway": []}
    for pair in range(pairs):
        for name in sorted(figures, reverse=bool(pair % 2)):
            figures[name].append(figure(getattr(server, name)))
    return figures["bare"], figures["gateway"]


def speed(server, pairs):
    bare, through = by_turns(server, pairs, lambda endpoint: stream(endpoint, TOKENS)[1])
    return {
        "ratio": round(statistics.median(through) / statistics.median(bare), 3),
        "bare_tps": [round(tps, 1) for tps in bare],
        "gateway_tps": [round(tps, 1) for tps in through],
    }


def first_token(server, pairs):
    bare, through = by_turns(server, pairs, lambda endpoint: stream(endpoint, 1)[0] * 1000)
    added = statistics.median(b - a for a, b in zip(bare, through, strict=True))
    return {"added_ms": round(added, 2), "bare_ms": round(statistics.median(bare), 2)}


def memory(server, rounds):
    """Private memory: a large body is mapped from its file for a moment, and that is not kept."""

    def mib():
        use = server.own.memory_info()
        return round((use.rss - getattr(use, "shared", 0)) / 2**20, 1)

    def peak_during(work):
        peak, over = mib(), threading.Event()
        with ThreadPoolExecutor(1) as worker:
            done = worker.submit(work)
            done.add_done_callback(lambda _: over.set())
            while not over.wait(0.005):
                peak = max(peak, mib())
            done.result()
        return peak

    def crowd():
        with ThreadPoolExecutor(CLIENTS) as clients:
            list(clients.map(lambda _: stream(server.gateway, 4), range(CLIENTS)))

    def large():
        send(server.gateway, padding="a" * LARGE_BYTES).raise_for_status()

    return {
        "before_mib": mib(),
        "peak_mib_with_50_clients": [peak_during(crowd) for _ in range(rounds)],
        "peak_mib_with_30_mb": [peak_during(large) for _ in range(rounds)],
        "after_mib": mib(),
    }


class Server(Serve):
    """It gives the engine one thread, which leaves a core to spare."""

    def __init__(self):
        engine = ("--engine", assets.recent_engine(), "--threads", 1)
        super().__init__(assets.starter(), *engine, "--ctx", "2K", "--port", 0)

    def connect(self):
        ready = self.next("ready")
        self.gateway = Endpoint(ready["url"], ready["api_key"], "fitroom")
        argv, key = ready["plan"]["argv"], psutil.Process(ready["pid"]).environ()["LLAMA_API_KEY"]
        self.bare = Endpoint(f"http://127.0.0.1:{argv[argv.index('--port') + 1]}", key, "fitroom")
        self.own = service_process(Workspace.default().home)


def measure(folder, only):
    parts = SIZES if only in (None, "quick") else (only,)
    if not set(parts) <= set(SIZES):
        raise SystemExit(__doc__)
    work = {"speed": speed, "first-token": first_token, "memory": memory}
    with closing(Server()) as server:
        server.connect()
        stream(server.gateway, 16)
        return {
            part: work[part](server, SIZES[part] // (10 if only == "quick" else 1))
            for part in parts
        }
