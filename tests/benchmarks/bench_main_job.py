"""Tokens painted in the window each second, beside a bare HTTP client's on the same server."""

import ctypes
import http.client
import json
import os
import statistics
import time
from pathlib import Path
from urllib.parse import urlsplit

from tests.benchmarks.bench_startup import idle_mib
from tests.benchmarks.real_loads import card_mib
from tests.rig import assets
from tests.rig.display import virtual_display
from tests.rig.driver import driven_window

PROMPT = "Write a long story about a lighthouse keeper."
# The model, the tokens in each answer, and the number of pairs of answers.
PARTS = {
    "35b": (lambda: assets.standin("35b-a3b", "--gb", "21.3"), 192, 5),
    "starter": (assets.starter, 512, 7),
}
# The real app, which runs a model after its scan, and prints a line once Chat is open.
RUNNING = """
from PySide6.QtCore import QTimer
from fitroom.__main__ import main
from fitroom.ui.window import MainWindow
wake, show = MainWindow._wake, MainWindow.show_page
def woken(window):
    wake(window)
    QTimer.singleShot(4000, lambda: window.run({model!r}, dict(engine={engine!r})))
def shown(window, name):
    show(window, name)
    if name == "chat":
        print(flush=True)
MainWindow._wake, MainWindow.show_page = woken, shown
main()
"""


def bare_tps(endpoint):
    """From sending the request to its last token, reading the stream and nothing more."""
    body = {"messages": [{"role": "user", "content": PROMPT}], "stream": True}
    connection = http.client.HTTPConnection(urlsplit(endpoint.url).netloc)
    began = time.perf_counter()
    key = {"Authorization": f"Bearer {endpoint.api_key}"}
    connection.request("POST", "/v1/chat/completions", json.dumps(body), key)
    lines = [line for line in connection.getresponse() if line.startswith(b"data: {")]
    seconds = time.perf_counter() - began
    connection.close()
    return json.loads(lines[-1][6:])["timings"]["predicted_n"] / seconds


def painted_tps(driver, tokens):
    """From pressing Send to the paint that shows the last token."""
    page, finished = driver.window.page("chat"), []

    def note(count):
        if count >= tokens:
            finished.append(time.perf_counter())

    driver.new_chat()
    page.painted.connect(note)
    began = driver.send(PROMPT)
    driver.wait_for(lambda: finished)
    page.painted.disconnect(note)
    driver.wait(0.5)
    return tokens / (finished[0] - began)


def compare(driver, model, tokens, pairs):
    flags = ("--ignore-eos", "--n-predict", str(tokens))
    server = driver.run(model, {"engine": str(assets.recent_engine()), "raw_flags": flags})
    bare_tps(server.endpoint)  # reads the weights in, and leaves the prompt cached for both
    bare, painted = [], []
    for _ in range(pairs):
        painted.append(painted_tps(driver, tokens))
        bare.append(bare_tps(server.endpoint))
    return {
        "ratio": round(statistics.median(painted) / statistics.median(bare), 3),
        "painted_tps": [round(tps, 2) for tps in painted],
        "bare_tps": [round(tps, 2) for tps in bare],
        "mtp_draft": server.launch.plan.mtp_draft,
    }


def on_a_simulated_card():
    """Press Run for the 35B on an RTX 3060, with MTP and the expert cache, and chat with it."""
    variables = assets.simulated_cards("3060")
    os.environ.update(variables)
    ctypes.CDLL(str(Path(variables["VK_LAYER_PATH"]) / "libnvidia-ml.so.1"))
    options = {"engine": str(assets.cuda_engine()), "mtp": 2, "moe_cache_mib": 4096}
    options["raw_flags"] = ("--ignore-eos", "--n-predict", "16")
    with virtual_display(), driven_window() as driver:
        server = driver.run(assets.standin("35b-a3b", "--gb", "21.3"), options)
        painted_tps(driver, 16)
        plan = server.launch.plan
        return {
            "mtp_draft": plan.mtp_draft,
            "moe_cache_mib": plan.options.moe_cache_mib,
            "restarts": server.restarts,
            "planned_mib": plan.devices[0].used_mib,
            "held_mib": card_mib(plan.devices[0].id, server.pid),
        }


def measure(folder, only):
    if only == "card":
        return on_a_simulated_card()
    with virtual_display():
        results = {}
        if only in (None, "idle"):
            running = RUNNING.format(
                model=str(assets.starter()), engine=str(assets.recent_engine())
            )
            results = {"idle_mib": idle_mib(), "idle_with_a_model_mib": idle_mib(running)}
        with driven_window() as driver:
            for name, (model, tokens, pairs) in PARTS.items():
                if only in (None, name):
                    results[name] = compare(driver, model(), tokens, pairs)
    return results
