"""Is any request lost or misdirected under rough use, and does anything leak?

The real window and service run three stand-ins on a simulated card that has room for two. `--only`
takes crowd, cycles, service-kills or idle; `quick` is every part at a tenth of its size.
"""

import itertools
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")

from PySide6.QtCore import QEventLoop, QTimer
from PySide6.QtWidgets import QApplication

from fitroom.core.server import Phase
from fitroom.core.task import Task
from fitroom.launch.request import Request
from fitroom.launch.server_settings import ServerSettings, keep_port
from fitroom.net.ports import free_port
from fitroom.storage.workspace import Workspace
from fitroom.ui.application import open_main_window
from fitroom.ui.kit.job import finish_jobs
from fitroom.ui.runtime import Runtime
from tests.fixtures.data import service_process
from tests.fixtures.gateway import send
from tests.fixtures.serving import engine_processes, is_gone, small_options, until
from tests.rig import assets

SIZES = {"crowd": 600, "cycles": 20, "idle": 40, "service-kills": 2}
ROOM_FOR_TWO = "Small Card:1520:128:7000"
NAMES = ("Alpha", "Beta", "Gamma")
IDS = [f"{name.lower()}:q4_k_m" for name in NAMES]
PROGRAMS = 5
HOLDERS = 3
MISCHIEF = ("engine_kills", "client_kills", "client_suspensions", "engine_kills", "restarts")
MISCHIEF_EVERY_S = 4
ME = psutil.Process()


def mib(process):
    return round(process.memory_info().rss / 2**20, 1)


def beside_the_window(work):
    """Do the work on another thread while the window keeps painting."""
    loop = QEventLoop()
    timer = QTimer(interval=100)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(work)
        timer.timeout.connect(lambda: result.done() and loop.quit())
        timer.start()
        loop.exec()
    return result.result()


class Crowd:
    """The clients' processes, and the count of what became of their requests."""

    def __init__(self, endpoint):
        self.outcomes = Counter(answered=0, cut_in_mid_answer=0, another_model=0)
        self._given = {"url": endpoint.url, "key": endpoint.api_key}
        self._given |= {"models": IDS, "chosen": IDS[0]}
        self._seeds = itertools.count()
        self._readers = []
        self._counting = threading.Lock()
        self.clients = [self._start(number) for number in range(PROGRAMS + HOLDERS)]

    def replace(self, number):
        self.clients[number].kill()
        self.clients[number] = self._start(number)

    def close(self):
        for client in self.clients:
            client.kill()
        for reader in self._readers:
            reader.join()

    def _start(self, number):
        command = [sys.executable, "-m", "tests.benchmarks.soak_client"]
        client = psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        with client.stdin:
            own = {"holds": number >= PROGRAMS, "seed": next(self._seeds)}
            json.dump(self._given | own, client.stdin)
        self._readers.append(threading.Thread(target=self._count, args=(client,)))
        self._readers[-1].start()
        return client

    def _count(self, client):
        with client.stdout:
            for line in client.stdout:
                with self._counting:
                    self.outcomes[line.strip()] += 1
        if client.wait() > 0:
            self.outcomes["lost: the client crashed"] += 1


class Soak:
    def __init__(self):
        self.runtime = Runtime(Workspace.default())
        self.client = self.runtime.client
        self.workspace = self.runtime.workspace
        self.options = small_options(assets.cuda_engine(), mtp=0, reserve_mib=512)
        self.pids = set()  # Of every engine that there has been.
        folder = self.workspace.models_folder()
        folder.mkdir(parents=True)
        tiny = assets.standin("tiny")
        self.paths = [shutil.copy(tiny, folder / f"{name}-Q4_K_M.gguf") for name in NAMES]
        keep_port(self.workspace, free_port())

    @property
    def service(self):
        return until(lambda: service_process(self.workspace.home))

    def run(self, number=0, **more):
        state = self.client.run(Request(str(self.paths[number]), self.options), Task(), **more)
        self.pids.add(state.pid)
        return state

    def answer(self, endpoint):
        send(endpoint, "/completion", prompt="Hello", n_predict=2).raise_for_status()

    def holdings(self):
        """Return what the service holds once the server has been stopped."""
        self.client.stop(Task())
        time.sleep(1)
        service = self.service
        return {
            "threads": service.num_threads(),
            "descriptors": service.num_fds(),
            "mib": mib(service),
        }

    def crowd(self, seconds):
        self.workspace.settings.update(ServerSettings, sleep_seconds=2)
        for number in (2, 1, 0):  # Each then comes back with these options, and Alpha is chosen.
            endpoint = self.run(number).endpoint
        seen = Counter()
        unsubscribe = self.client.status.subscribe(self._counter_of_changes(seen))
        chance = random.Random(0)
        crowd = Crowd(endpoint)
        memory = []
        deadline = time.monotonic() + seconds
        try:
            for kind in itertools.cycle(MISCHIEF):
                if time.monotonic() > deadline:
                    break
                time.sleep(MISCHIEF_EVERY_S)
                seen[kind] += self._do(kind, crowd, chance)
                memory.append(mib(self.service))
        finally:
            crowd.close()
            unsubscribe()
        self.workspace.settings.update(ServerSettings, sleep_seconds=0)
        lost = sum(n for outcome, n in crowd.outcomes.items() if outcome.startswith("lost"))
        thirds = [memory[len(memory) * third // 3 - 1] for third in (1, 2, 3)]
        return {"seconds": seconds, **seen, **crowd.outcomes, "lost": lost, "service_mib": thirds}

    def _counter_of_changes(self, seen):
        phases = {}

        def count(status):
            for model in status.models:
                before = phases.get(model.key)
                phases[model.key] = model.phase
                if model.state.pid and model.state.pid not in self.pids:
                    self.pids.add(model.state.pid)
                    seen["loads"] += 1
                if model.phase is not before and model.phase is Phase.SLEEPING:
                    seen["sleeps"] += 1
                if model.phase is not before and model.phase is Phase.STOPPING:
                    seen["swaps"] += 1

        return count

    def _do(self, kind, crowd, chance):
        """Return whether there was anything to do it to."""
        number = chance.randrange(len(crowd.clients))
        if kind == "client_kills":
            crowd.replace(number)
        elif kind == "client_suspensions":
            crowd.clients[number].suspend()
            time.sleep(chance.choice((1, 3, 18)))
            crowd.clients[number].resume()
        elif kind == "restarts":
            self.run(restarts=True)
        else:
            # An engine that is killed three times in a row stays off, so none is killed twice.
            models = self.client.status.value.loaded
            pids = [x.state.pid for x in models if x.state.pid and not x.state.restarts]
            with suppress(psutil.NoSuchProcess, IndexError):
                psutil.Process(chance.choice(pids)).kill()
                return True
            return False
        return True

    def cycles(self, count):
        seconds = []
        for _ in range(count):
            began = time.monotonic()
            self.answer(self.run().endpoint)
            self.client.stop(Task())
            seconds.append(time.monotonic() - began)
        return {"count": count, "median_s": round(statistics.median(seconds), 2)}

    def service_kills(self, count):
        """A third kill within a minute would not be mended unasked."""
        endpoint = self.run().endpoint
        gone_s = []
        back_s = []
        for _ in range(min(count, 2)):
            engines = [engine.pid for engine in engine_processes(self.service)]
            self.pids.update(engines)
            self.service.kill()
            began = time.monotonic()
            until(lambda engines=engines: all(map(is_gone, engines)))
            gone_s.append(time.monotonic() - began)
            until(lambda engines=engines: self._is_ready_on_another_engine(engines))
            self.answer(endpoint)
            back_s.append(time.monotonic() - began)
        return {"engine_gone_s": round(max(gone_s), 2), "answers_again_s": round(max(back_s), 2)}

    def _is_ready_on_another_engine(self, engines):
        state = self.client.state.value
        return state.phase is Phase.READY and state.pid not in engines

    def idle(self, seconds):
        beside_the_window(lambda: self.answer(self.run().endpoint))
        processes = {"service": self.service, "window": ME}
        for measured_s in (2, seconds):  # The first lets the last answer's figures settle.
            before = {name: sum(each.cpu_times()[:2]) for name, each in processes.items()}
            loop = QEventLoop()
            QTimer.singleShot(round(measured_s * 1000), loop.quit)
            loop.exec()
        assert self.client.state.value.phase is Phase.READY
        figures = {"seconds": seconds, "service_mib": mib(self.service)}
        for name, process in processes.items():
            used_s = sum(process.cpu_times()[:2]) - before[name]
            figures[f"{name}_percent_of_a_core"] = round(100 * used_s / seconds, 2)
        return figures


def measure(folder, only):
    parts = SIZES if only in (None, "quick") else (only,)
    if not set(parts) <= set(SIZES):
        raise SystemExit(__doc__)
    os.environ.update(assets.simulated_cards(ROOM_FOR_TWO, used_mib=600))
    app = QApplication([])
    soak = Soak()
    window = open_main_window(soak.runtime)
    window.show_page("server")
    try:
        beside_the_window(lambda: soak.answer(soak.run().endpoint))  # Imports are paid for once.
        results = {"before": beside_the_window(soak.holdings)}
        for part in parts:
            size = max(SIZES[part] // 10, 2) if only == "quick" else SIZES[part]
            work = getattr(soak, part.replace("-", "_"))
            if part == "idle":  # The other way polls, which would be counted.
                results[part] = work(size)
                results["after"] = beside_the_window(soak.holdings)
            else:
                results[part] = beside_the_window(lambda w=work, n=size: w(n))
    finally:
        finish_jobs()
        soak.runtime.close()
        app.quit()
    results["orphans"] = sum(not is_gone(pid) for pid in soak.pids) + len(ME.children())
    return results
