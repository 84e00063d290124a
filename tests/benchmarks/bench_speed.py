"""Fitroom's plan and its tuned settings against the engine's defaults, a blog's and Ollama.

Parts: starter, mid (decode speed), rewrite (the starter copies a file, with and without n-gram
drafting), prompts (mid with random weights) and search (synthetic).

A shared machine's speed wanders by a tenth within seconds, which is twice the margin to be judged.
So all contestants stay loaded and take many short turns. With the starter the defaults run twice,
as a control. The mid stand-in has none: its four servers hold 18 GiB, and a fifth takes 6 more.
"""

import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial

import requests

from fitroom.core.errors import FitroomError
from fitroom.core.options import Aim, chosen, describe
from fitroom.core.server import Endpoint
from fitroom.core.speculation import NGRAM
from fitroom.core.task import Task
from fitroom.launch.profiles.profile import AUTOMATIC
from fitroom.launch.request import Request
from fitroom.measuring.private_engine import temporary_server
from fitroom.measuring.results import settings_of
from fitroom.measuring.timing import Method, Stopwatch, summarise
from fitroom.net.ports import free_port
from fitroom.storage.workspace import Workspace
from fitroom.tuning.tune import DEFAULT_MINUTES, tune
from fitroom.ui.runtime import Runtime
from tests.fixtures.serving import prepare_launch
from tests.rig import assets
from tests.rig.standin import SHAPES
from tests.rig.surfaces import Surface

ROUNDS, TURNS = 5, 8
DECODING = Method(tokens=32, warmup_tokens=32, prompt_tokens=32)
READING = Method(tokens=2, warmup_tokens=2, prompt_tokens=256, random_vocab=SHAPES["mid"].vocab)
REWRITING = Method(tokens=160, warmup_tokens=16, prompt_tokens=320, code_edit=True)
REWRITE_TURNS, REWRITE_MINUTES = 2, 1
NGRAMS = ("--spec-type", NGRAM)
MODELS = ("starter", "mid")
BLOG = ("-ngl", "99", "-c", "32768", "--spec-type", "draft-mtp", "--spec-draft-n-max", "6")
SLOW, FAST = "sse3", "vectorised"
CONTROL = "defaults again"


@contextmanager
def _child(argv, url, env=None):
    """A program of our own on loopback, once `url` answers."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(argv, env=env, **quiet) as process, requests.Session() as client:
        client.trust_env = False
        try:
            while True:
                if process.poll() is not None:
                    raise FitroomError("failed", "does not start")
                try:
                    if client.get(url, timeout=5).ok:
                        break
                except requests.ConnectionError:
                    pass
                time.sleep(0.05)
            yield
        finally:
            process.terminate()


@contextmanager
def _bare(model, *flags):
    port = free_port()
    url, address = f"http://127.0.0.1:{port}", ("--host", "127.0.0.1", "--port", str(port))
    with _child([assets.recent_engine(), "-m", model, *address, *flags], f"{url}/health"):
        yield Endpoint(url, "", "model")


@contextmanager
def _ours(workspace, launch):
    with temporary_server(workspace, launch, Task()) as server:
        yield server.endpoint


@contextmanager
def _ollama(folder, model):
    """A daemon of our own with its default settings, and the file imported."""
    url, home = f"http://127.0.0.1:{free_port()}", folder / "ollama"
    home.mkdir()
    (home / "Modelfile").write_text(f"FROM {model}\n")
    env = os.environ | {"OLLAMA_HOST": url, "OLLAMA_MODELS": str(home), "HOME": str(home)}
    env["OLLAMA_NO_CLOUD"] = "1"
    try:
        with _child([assets.ollama(), "serve"], url, env):
            create = [assets.ollama(), "create", "model"]
            subprocess.run(create, env=env, cwd=home, capture_output=True)
            yield Endpoint(url, "", "model", "ollama")
    finally:
        shutil.rmtree(home)


def _line_up(stack, contestants, method):
    """A warm stopwatch for each contestant that runs, and the reason for each that does not."""
    stopwatches, failures = {}, {}
    for name, start in contestants.items():
        try:
            with ExitStack() as own:
                stopwatch = Stopwatch(own.enter_context(start()), Task())
                stopwatch.warm_up(method)
                stack.enter_context(own.pop_all())
            stopwatches[name] = stopwatch
        except FitroomError as error:
            failures[name] = error.message[:120]
    return stopwatches, failures


def _round(stopwatches, method, number):
    """Every contestant's runs. A turn gives them all the same prompt, in a new order."""
    runs = {name: [] for name in stopwatches}
    turns = range(number * TURNS, (number + 1) * TURNS)
    for turn in turns[1::2][:REWRITE_TURNS] if method.code_edit else turns:  # odd ones are edits
        for name in random.Random(turn).sample(list(runs), len(runs)):
            runs[name].append(stopwatches[name].run(method, turn))
    return runs


def _row(name, rounds, figure):
    # The runs are equally long, so this mean is all of a round's tokens over all of its time.
    speeds = [
        statistics.harmonic_mean([getattr(summarise([run]), figure) for run in runs])
        for runs in rounds
    ]
    row = {"name": name, figure: round(statistics.median(speeds), 1)}
    row["rounds"] = [round(speed, 1) for speed in speeds]
    if (acceptance := summarise([run for runs in rounds for run in runs]).acceptance) is not None:
        row["acceptance"] = round(acceptance, 2)
    return row


def _race(contestants, method, figure):
    with ExitStack() as stack:
        stopwatches, failures = _line_up(stack, contestants, method)
        rounds = [_round(stopwatches, method, number) for number in range(ROUNDS)]
    rows = [_row(name, [runs[name] for runs in rounds], figure) for name in stopwatches]
    speeds = {row["name"]: row[figure] for row in rows}
    best_other = max(speed for name, speed in speeds.items() if name != "tuned")
    result = {
        "contestants": rows + [{"name": name, "failed": why} for name, why in failures.items()],
        "tuned_over_best_other": round(speeds["tuned"] / best_other, 3),
    }
    if CONTROL in speeds:
        result["control_over_defaults"] = round(speeds[CONTROL] / speeds["defaults"], 3)
    print(result, file=sys.stderr, flush=True)
    return result


def _install_engines():
    """The slow build becomes the default, so that the tuner has to find the other."""
    for name, program in ((SLOW, assets.conda_engine(9222)), (FAST, assets.recent_engine())):
        command = [sys.executable, "-m", "fitroom", "engine", "add", program, "--name", name]
        subprocess.run(command, check=True, capture_output=True)


def _tuned(runtime, model, given, minutes=DEFAULT_MINUTES):
    began = time.monotonic()
    tuned = tune(runtime.client, Request(str(model), given), Task(), minutes)
    report = {
        "budget_s": minutes * 60,
        "took_s": round(time.monotonic() - began, 1),
        "engine": tuned.launch.engine.name,
        "saved": tuned.profile and describe(chosen(tuned.profile.options)),
        "said": " ".join(tuned.words),
        "trials": [
            {"trial": trial.summary, "s": round(trial.seconds, 1)} for trial in tuned.trials
        ],
    }
    print(report, file=sys.stderr, flush=True)
    return report, prepare_launch(runtime.workspace, str(model), given, Task())


def _contestants(folder, workspace, model, automatic, tuned):
    return {
        "ollama": partial(_ollama, folder, model),  # first: where it fails, it frees its memory
        "automatic": partial(_ours, workspace, automatic),
        "tuned": partial(_ours, workspace, tuned),
        "defaults": partial(_bare, model),
        "blog": partial(_bare, model, *BLOG),
    }


def _model(folder, runtime, name, wanted):
    model = assets.starter() if name == "starter" else assets.standin("mid")
    workspace = runtime.workspace
    plan = partial(prepare_launch, workspace, task=Task())
    automatic = plan(model, {"engine": FAST}, profile=AUTOMATIC)  # before any measurement
    report, tuned = _tuned(runtime, model, {})
    results = {"automatic_plan": str(settings_of(automatic)), "tuning": report}
    if name in wanted:
        contestants = _contestants(folder, workspace, model, automatic, tuned)
        if name == "starter":
            contestants[CONTROL] = contestants["defaults"]
        results["decode"] = _race(contestants, DECODING, "decode_tps")
    if name == "mid" and "prompts" in wanted:
        # In the scripted stand-in a prompt's tokens all visit the same experts, which flatters it.
        noise = assets.standin("mid", "--random")
        same = plan(str(noise), {"engine": FAST}, profile=AUTOMATIC).model
        automatic, tuned = (replace(launch, model=same) for launch in (automatic, tuned))
        contestants = _contestants(folder, workspace, noise, automatic, tuned)
        del contestants["ollama"]  # it takes no token ids, and noise's own text breaks a chat
        results["prompts"] = _race(contestants, READING, "prefill_tps")
    return results


def _rewrite(runtime):
    """Tuned for agents, against the engine's defaults with n-gram drafting and without."""
    model, workspace = assets.starter(), runtime.workspace
    given = {"engine": FAST, "aim": Aim.AGENT}
    report, tuned = _tuned(runtime, model, given, REWRITE_MINUTES)
    contestants = {
        "tuned": partial(_ours, workspace, tuned),
        "defaults": partial(_bare, model),
        "defaults with n-grams": partial(_bare, model, *NGRAMS),
    }
    return {"tuning": report, "decode": _race(contestants, REWRITING, "decode_tps")}


def _search(seeds):
    shares = []
    for surface in map(Surface, seeds):
        shares.append(surface.speed(surface.tune(12)[0]) / surface.optimum())
    return {
        "surfaces": len(shares),
        "within_5_percent": sum(share >= 0.95 for share in shares),
        "mean_share_of_optimum": round(statistics.fmean(shares), 3),
        "worst_share": round(min(shares), 3),
    }


def measure(folder, only):
    wanted = set(only.split(",")) if only else {"starter", "rewrite", "mid", "prompts", "search"}
    results = {}
    if "search" in wanted:
        results["search"] = {"tested": _search(range(20)), "unseen": _search(range(6000, 6100))}
    models = [name for name in MODELS if name in wanted or (name == "mid" and "prompts" in wanted)]
    if models or "rewrite" in wanted:
        _install_engines()
    with closing(Runtime(Workspace.default())) as runtime:
        for name in models:
            results[name] = _model(folder, runtime, name, wanted)
        if "rewrite" in wanted:
            results["rewrite"] = _rewrite(runtime)
    return results
