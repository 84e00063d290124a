"""Against the real Ollama."""

import hashlib
import json
import os
import re
from dataclasses import replace

import psutil
import pytest

from fitroom.core.cancel import Cancel
from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.plan import Verdict
from fitroom.core.server import Phase
from fitroom.core.task import Answer, Task
from fitroom.engines.ollama import store
from fitroom.engines.ollama.api import OllamaApi
from fitroom.engines.ollama.backend import Ollama
from fitroom.engines.ollama.daemon import ollama_url
from fitroom.engines.ollama.server import parameters
from fitroom.hardware.machine import load_machine
from fitroom.launch.request import Request
from fitroom.launch.server_settings import Overrides
from fitroom.measuring.private_engine import temporary_server
from fitroom.models.catalogue import catalogue
from fitroom.net.json_api import JsonApi
from tests.fixtures.serving import planned, prepare_launch, until
from tests.rig.canned import CannedServer

OLLAMA = {"engine": "Ollama", "threads": 1}


def registry(model):
    """Answers as Ollama's registry does, for one model."""
    blobs = {
        f"sha256:{hashlib.sha256(b).hexdigest()}": b for b in (b'{"model_format":"gguf"}', model)
    }
    config, weights = ({"digest": digest, "size": len(blob)} for digest, blob in blobs.items())
    layer = weights | {"mediaType": "application/vnd.ollama.image.model"}
    manifest = json.dumps({"schemaVersion": 2, "config": config, "layers": [layer]}).encode()

    def answer(request):
        name = request.path.rpartition("/")[2]
        if "/manifests/" in request.path:
            return (200, {}, manifest) if name == "q4" else (404, {}, b"")
        place = {"Location": f"http://{request.headers['Host']}{request.path}"}
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
        part = blobs[name][int(span[1]) : int(span[2]) + 1] if span else blobs[name]
        return 206 if span else 200, place, part

    return CannedServer(answer)


def test_ask_starts_an_installed_ollama_and_gets_paris_from_the_starter(
    fitroom, ollama_installed, starter
):
    question = "What is the capital of France?"
    extra = ("--engine", "ollama", "--temperature", 0, "--max-tokens", 12, "--n-cpu-moe", 3)
    asked = fitroom("ask", starter, question, *extra, "--json")
    assert "Paris" in asked.json["content"] and asked.json["decode_tps"] > 0
    assert "will be copied" in asked.stderr
    assert "no setting for expert layers in RAM" in asked.stderr
    running = [p.info for p in psutil.process_iter(["exe", "environ"])]
    left = [p["environ"] or {} for p in running if p["exe"] == str(ollama_installed)]
    assert os.environ["FITROOM_HOME"] not in [environ.get("FITROOM_HOME") for environ in left]


def test_a_file_is_copied_once_with_consent_and_runs_with_our_plan(runtime, ollama, tiny):
    api, questions, options = OllamaApi(ollama.url), [], OLLAMA | {"context": 3072}

    def decline(question):
        raise Cancelled

    with pytest.raises(Cancelled):
        prepare_launch(runtime.workspace, str(tiny), options, Task(ask=decline))
    assert api.models(Cancel()) == ()
    task = Task(ask=lambda question: questions.append(question) or Answer("copy"))
    launch = prepare_launch(runtime.workspace, str(tiny), options, task)
    state = runtime.client.run(Request(str(tiny), options), task, Overrides(port=0))
    assert len(questions) == 1 and "24 MB" in questions[0].text and "MTP head" in questions[0].text
    (loaded,) = JsonApi(ollama.url, "Ollama").get("/api/ps", dict, Cancel())["models"]
    assert (loaded["name"], loaded["context_length"]) == (state.endpoint.model, 3072)
    assert runtime.client.shown.figures.activity.on_gpu is False

    with temporary_server(runtime.workspace, launch, task) as second:
        assert (state.endpoint.model, second.endpoint.model) == ("fitroom:1", "fitroom:2")
    api.load(state.endpoint.model, Cancel())
    assert store.unload(None, "ollama", task) == (state.endpoint.model,)
    until(lambda: runtime.client.state.value.phase is Phase.SLEEPING)
    runtime.client.stop(Task())
    assert [model.name[:12] for model in api.models(Cancel())] == ["fitroom/tiny"]


def test_its_own_models_are_pulled_with_progress_listed_and_planned(workspace, ollama, rig):
    steps = []
    with registry(rig.standin("tiny", "--no-mtp").read_bytes()) as source:
        store.pull_named(f"{source.root}/library/tiny:q4", "ollama", Task(report=steps.append))
        with pytest.raises(FitroomError, match="no model of that name"):
            store.pull_named(f"{source.root}/library/tiny:other", "ollama", Task())
    assert any(step.total and step.total > 20e6 for step in steps)
    (name,) = Ollama().model_names(workspace, "ollama", Task())
    plan = planned(workspace, name, OLLAMA, load_machine("rtx-3060")).plan
    assert (plan.verdict, plan.context) == (Verdict.GPU, 32768)
    assert "8 of 8 layers on the GPU" in plan.reasons[0]


def with_card(vram_mib):
    machine = load_machine("rtx-3060")
    return replace(machine, gpus=(replace(machine.gpus[0], vram_mib=vram_mib, free_mib=vram_mib),))


def test_a_mixture_too_large_for_the_card_is_left_to_ollama_s_own_placement(workspace, mid):
    options = OLLAMA | {"context": 4096}
    launch = planned(workspace, mid, options, with_card(2048))
    assert launch.plan.verdict is Verdict.SPLIT
    assert "num_gpu" not in parameters(launch)
    assert "by itself" in launch.plan.reasons[0]
    by_hand = planned(workspace, mid, options | {"gpu_layers": 3}, with_card(2048))
    assert parameters(by_hand)["num_gpu"] == 3
    assert parameters(planned(workspace, mid, options, with_card(24576)))["num_gpu"] > 3


def test_a_dense_model_too_large_for_the_card_is_split_by_whole_layers(workspace):
    (dense, *_) = (m for r in catalogue() for m in r.models if m.geometry == "9B")
    launch = planned(workspace, dense.ref, OLLAMA | {"context": 4096}, with_card(3072))
    assert launch.plan.verdict is Verdict.SPLIT
    assert 0 < parameters(launch)["num_gpu"] < len(launch.shape.layers)


def test_without_ollama_it_says_where_to_get_one(workspace, tiny):
    with pytest.raises(FitroomError, match=r"neither running .* nor installed"):
        prepare_launch(workspace, str(tiny), OLLAMA, Task())


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("", "http://127.0.0.1:11434"),
        ("0.0.0.0", "http://127.0.0.1:11434"),
        (":8080", "http://127.0.0.1:8080"),
        ("[::1]:99", "http://[::1]:99"),
        ("https://box.example/ollama/", "https://box.example:443/ollama"),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(monkeypatch, host, url):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert ollama_url() == url
