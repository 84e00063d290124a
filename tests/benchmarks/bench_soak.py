"""Does a day of use leak anything? The real window and engine, with the tiny stand-in.

`--only` takes cycles, kills, app-kills, swaps, clients (with idle after it) or idle; `quick` is
every part at a twentieth of its size.
"""

import gc
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")

from PySide6.QtCore import QEventLoop, QTimer
from PySide6.QtWidgets import QApplication

from fitroom.core.server import Endpoint, Phase
from fitroom.core.task import Task
from fitroom.launch.request import Request, remember_run
from fitroom.launch.server_settings import ServerSettings, keep_port
from fitroom.net.ports import free_port
from fitroom.storage.workspace import Workspace
from fitroom.ui.application import open_main_window
from fitroom.ui.kit.job import finish_jobs
from fitroom.ui.runtime import Runtime
from tests.fixtures.gateway import ALPHA, BETA, call, fill_library
from tests.fixtures.serving import chat, is_gone, small_options, until
from tests.rig import assets

SIZES = {"cycles": 100, "kills": 20, "app-kills": 20, "swaps": 120, "clients": 600, "idle": 40}
CLIENTS = 4
PROMPTS_OF_EACH = 5
ME = psutil.Process()


def mib(process):
    return round(process.memory_info().rss / 2**20, 1)


def beside_the_window(work):
    """Do the work on another thread while the window keeps painting."""
    loop, timer = QEventLoop(), QTimer(interval=100)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(work)
        timer.timeout.connect(lambda: result.done() and loop.quit())
        timer.start()
        loop.exec()
    return result.result()


class Soak:
    def __init__(self, folder):
        self.folder = folder
        self.model, self.options = (
            str(assets.standin("tiny")),
            small_options(assets.recent_engine()),
        )
        self.runtime = Runtime(Workspace.default())
        self.server = self.runtime.server
        self.pids = set()  # of every engine and guardian that there has been
        keep_port(self.runtime.workspace, free_port())

    def start(self):
        state = self.runtime.client.run(Request(self.model, self.options), Task())
        self.pids |= {child.pid for child in ME.children()}
        return state

    def holdings(self):
        """What the app holds once its server has stopped."""
        self.runtime.client.stop(Task())
        until(lambda: all(thread.name != "fitroom-job" for thread in threading.enumerate()))
        gc.collect()  # a finished thread's database connection is closed by the collector
        return {"threads": threading.active_count(), "descriptors": ME.num_fds(), "mib": mib(ME)}

    def cycles(self, count):
        seconds, memory = [], []
        for _ in range(count):
            began = time.monotonic()
            chat(self.start().endpoint, 2)
            self.runtime.client.stop(Task())
            seconds.append(time.monotonic() - began)
            memory.append(mib(ME))
        return {
            "count": count,
            "median_s": round(statistics.median(seconds), 2),
            "app_mib_at_a_tenth": memory[count // 10],
            "app_mib_at_the_end": memory[-1],
        }

    def kills(self, count):
        state, seconds = self.start(), []
        endpoint = state.endpoint
        for _ in range(count):
            chat(endpoint, 2)
            until(lambda: self.server.activity().answered)
            os.kill(state.pid, signal.SIGKILL)
            began = time.monotonic()
            until(lambda dead=state.pid: (s := self.server.state.value).endpoint and s.pid != dead)
            chat(endpoint, 2)
            seconds.append(time.monotonic() - began)
            state = self.server.state.value
            self.pids |= {child.pid for child in ME.children()}
        return {"count": count, "slowest_answer_again_s": round(max(seconds), 2)}

    def app_kills(self, count):
        """Kill the window and `serve` by turns, while the engine loads and once it is ready."""
        other = Workspace(self.folder / "killed")
        keep_port(other, free_port())
        remember_run(other, Request(self.model, self.options))
        other.settings.update(ServerSettings, start_last_model=True)
        seconds = []
        for number in range(count):
            serve = ["serve", self.model, "--engine", self.options["engine"], "--ctx", "2048"]
            app = psutil.Popen(
                [sys.executable, "-m", "fitroom", *(serve if number % 2 else ())],
                env=os.environ | {"FITROOM_HOME": str(other.home)},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            try:
                engine = until(lambda app=app: engine_of(app))
                if number % 4 < 2:
                    until(lambda engine=engine: len(engine.net_connections()) and is_idle(engine))
                family = {child.pid for child in app.children(recursive=True)}
            finally:
                app.kill()
            began = time.monotonic()
            until(lambda family=family: all(map(is_gone, family)))
            seconds.append(time.monotonic() - began)
            app.wait()
            self.pids |= family
        return {"count": count, "slowest_engine_gone_s": round(max(seconds), 2)}

    def swaps(self, seconds):
        """Clients name two models, while one is unloaded, replaced or killed every few seconds."""
        client, chance = self.runtime.client, random.Random(0)
        paths = fill_library(client.workspace, self.model)
        for path in paths:  # so that each comes back with these options
            endpoint = client.run(Request(str(path), self.options), Task()).endpoint
        done = dict.fromkeys(("unloads", "replacements", "kills"), 0)
        with load_on(endpoint, seconds, (ALPHA, BETA)) as load:
            while load.poll() is None:
                kind = list(done)[sum(done.values()) % len(done)]
                # One that has just started is left alone: three deaths in a row are not restarted.
                tried = [each for each in client.roster.residents if has_answered(each.keeper)]
                if tried:
                    victim = chance.choice(tried)
                    if kind == "unloads":
                        client.unload(client.roster.id_of(victim))
                    elif kind == "replacements":
                        client.run(Request(str(chance.choice(paths)), self.options), Task())
                    else:
                        os.kill(victim.keeper.state.value.pid, signal.SIGKILL)
                    done[kind] += 1
                self.pids |= {child.pid for child in ME.children()}
                with suppress(subprocess.TimeoutExpired):
                    load.wait(2)
            return {"seconds": seconds, **done, **json.loads(load.stdout.read())}

    def clients(self, seconds):
        state = self.start()
        engine, endpoint = psutil.Process(state.pid), state.endpoint
        memory = []
        with load_on(endpoint, seconds, ("fitroom",)) as load:
            while load.poll() is None:
                memory.append((mib(ME), mib(engine)))
                with suppress(subprocess.TimeoutExpired):
                    load.wait(seconds / 10)
            counts = json.loads(load.stdout.read())
        return {
            "seconds": seconds,
            **counts,
            "restarts": self.server.state.value.restarts,
            "app_mib_by_tenths": " ".join(f"{app:g}" for app, _ in memory),
            "engine_mib_by_tenths": " ".join(f"{theirs:.0f}" for _, theirs in memory),
        }

    def idle(self, seconds):
        if not self.server.state.value.endpoint:
            beside_the_window(lambda: chat(self.start().endpoint))
        for measured_s in (2, seconds):  # the first lets the last answer's figures settle
            loop, used_s, began = QEventLoop(), time.process_time(), time.monotonic()
            QTimer.singleShot(round(measured_s * 1000), loop.quit)
            loop.exec()
        share = (time.process_time() - used_s) / (time.monotonic() - began)
        assert self.server.state.value.phase is Phase.READY
        return {"seconds": seconds, "percent_of_a_core": round(100 * share, 2), "app_mib": mib(ME)}


def load_on(endpoint, seconds, models):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    load = subprocess.Popen([sys.executable, "-m", __name__], **pipes)
    load.stdin.write(json.dumps([endpoint.url, endpoint.api_key, seconds, models]))
    load.stdin.close()
    return load


def has_answered(keeper):
    return keeper.private and (activity := keeper.activity()) and activity.answered


def engine_of(app):
    with suppress(psutil.NoSuchProcess):  # one of the short probes
        return next((child for child in app.children() if "--alias" in child.cmdline()), None)


def is_idle(process):
    return process.cpu_percent(0.1) == 0


def measure(folder, only):
    parts = {None: SIZES, "quick": SIZES, "clients": ("clients", "idle")}.get(only, (only,))
    if not set(parts) <= set(SIZES):
        raise SystemExit(__doc__)
    app, soak = QApplication([]), Soak(folder)
    window = open_main_window(soak.runtime)
    window.show_page("server")
    try:
        beside_the_window(lambda: chat(soak.start().endpoint))  # imports and caches, paid once
        results = {"before": beside_the_window(soak.holdings)}
        for part in parts:
            size = max(SIZES[part] // 20, 4) if only == "quick" else SIZES[part]
            work = getattr(soak, part.replace("-", "_"))
            on_this_thread = part == "idle"  # the other way polls, which would be counted
            results[part] = (
                work(size) if on_this_thread else beside_the_window(lambda w=work, n=size: w(n))
            )
        results["after"] = beside_the_window(soak.holdings)
        results["orphans"] = sum(not is_gone(pid) for pid in soak.pids) + len(ME.children())
        return results
    finally:
        finish_jobs()
        soak.runtime.close()
        app.quit()


def run_clients(url, key, seconds, models):
    """Runs in a process of its own, so that it is not counted as the app's."""
    endpoint, deadline = Endpoint(url, key, "fitroom"), time.monotonic() + seconds

    def client(number):
        outcomes = []
        while time.monotonic() < deadline:
            text = f"Question {len(outcomes) % PROMPTS_OF_EACH} of client {number}"
            body = {"model": models[number % len(models)], "max_tokens": 64, "stream": number > 1}
            body["messages"] = [{"role": "user", "content": text}]
            outcome = "lost"
            with suppress(OSError):
                reply = call(endpoint, "POST", "/v1/chat/completions", json=body, stream=True)
                if reply.ok:
                    outcome = "cut_in_mid_answer"
                    outcome = "answered" if b"finish_reason" in reply.content else "lost"
            outcomes.append(outcome)
        return outcomes

    with ThreadPoolExecutor(CLIENTS) as pool:
        outcomes = [each for some in pool.map(client, range(CLIENTS)) for each in some]
    return {kind: outcomes.count(kind) for kind in ("answered", "cut_in_mid_answer", "lost")}


if __name__ == "__main__":
    print(json.dumps(run_clients(*json.load(sys.stdin))))
