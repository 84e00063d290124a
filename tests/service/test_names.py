"""The model that was named answers, or nobody does."""

import json
import shutil
from dataclasses import replace

import pytest

from fitroom.core.errors import FitroomError
from fitroom.core.model import Model, ModelFile
from fitroom.core.server import Endpoint
from fitroom.core.task import Task
from fitroom.launch.request import Request, remember_run
from fitroom.launch.server_settings import Overrides, add_alias
from fitroom.models.find import find_model
from fitroom.models.library.pull import pull
from fitroom.service import spellings
from fitroom.service.model_names import Asked, ModelNames
from tests.fixtures.gateway import ALPHA, BETA, EMBEDDER, RANKER, call
from tests.rig.encoder import write_encoder

HUB_FILE = ModelFile("Q4/Qwen3-8B-UD-Q4_K_M-00001-of-00002.gguf", 1, repo="unsloth/Qwen3-8B-GGUF")
HUB_MODEL = Model("unsloth/Qwen3-8B-GGUF:UD-Q4_K_M", "Qwen3-8B", "UD-Q4_K_M", (HUB_FILE,))


def asked(name, *loaded):
    return Asked(name, Overrides(), loaded, running=(), chosen=None)


def refusal(find, name):
    with pytest.raises(FitroomError) as raised:
        find(asked(name))
    return raised.value.message


def vectors_from(workspace, name):
    """Each call stands for a new start of the service."""
    return ModelNames(workspace).for_vectors(asked(name)).id


@pytest.mark.parametrize(
    ("name", "fits"),
    [
        ("qwen3:8b", True),
        ("Qwen/Qwen3-8B", True),
        ("hf.co/unsloth/Qwen3-8B-GGUF:UD-Q4_K_M", True),
        ("lm_studio/qwen3-8b@ud-q4_k_m", True),
        ("Qwen3-8B-UD-Q4_K_M.gguf", True),
        ("qwen3-8b[1m]", True),
        ("qwen3", False),
        ("qwen3-8b:q8_0", False),
        ("bartowski/Qwen3-8B-GGUF:UD-Q4_K_M", False),
        ("/elsewhere/Qwen3-8B-UD-Q4_K_M.gguf", False),
    ],
)
def test_spellings_of_a_model_from_a_hub(name, fits):
    assert spellings.is_spelling_of(name, HUB_MODEL) == fits
    assert not spellings.is_spelling_of(
        name, replace(HUB_MODEL, name="B", files=(ModelFile("b", 1),))
    )


def test_open_models_are_not_taken_for_hosted_ones():
    hosted = ("gpt-4o", "openai/gpt-5.1-codex", "o3-mini", "claude-opus-4-5[1m]", "local-model")
    assert all(map(spellings.is_hosted, hosted))
    others = ("gpt-oss-20b", "gpt2", "gemma-3", "olmo", "claude-distill:q4_k_m", "models-7b")
    assert not any(map(spellings.is_hosted, others))


def test_a_name_with_two_quants_means_the_loaded_one(workspace, shelf):
    for quant in ("Q4_K_M", "Q8_0"):
        shutil.copy(shelf[0], workspace.models_folder() / f"Gamma-{quant}.gguf")
    names = ModelNames(workspace)
    assert "gamma:q4_k_m or gamma:q8_0" in refusal(names.for_request, "gamma")
    assert names.for_request(asked("gamma:latest", "gamma:q8_0")).id == "gamma:q8_0"


def test_an_id_stays_with_a_file_that_is_away(workspace, shelf, tmp_path):
    ModelNames(workspace).listed()
    away = shutil.move(shelf[0], tmp_path)
    other = workspace.models_folder() / "other"
    other.mkdir()
    shutil.copy(away, other)
    names = ModelNames(workspace)
    for name in (ALPHA, f"openai/{ALPHA}", "Alpha Q4_K_M"):
        assert "no longer" in refusal(names.for_request, name)
    shutil.move(away, shelf[0])
    names = ModelNames(workspace)
    assert names.for_request(asked(ALPHA)).model.path == shelf[0]
    for named in names.listed():
        assert names.for_request(asked(named.title)) == named


def test_a_moved_file_keeps_its_id_and_older_ids_are_read(workspace, shelf):
    (workspace.home / "model-ids.json").write_text(json.dumps({f"{BETA}-2": str(shelf[1])}))
    ModelNames(workspace).listed()
    other = workspace.models_folder() / "other"
    other.mkdir()
    for path in shelf:
        shutil.move(path, other)
    ids = [named.id for named in ModelNames(workspace).listed()]
    assert ids == [ALPHA, f"{BETA}-2", EMBEDDER, RANKER]


def test_a_new_file_in_the_place_of_a_moved_one_gets_its_own_id(workspace, shelf):
    names = ModelNames(workspace)
    names.remember(names.for_request(asked(ALPHA)))
    other = workspace.models_folder() / "other"
    other.mkdir()
    moved = shutil.move(shelf[0], other)
    assert str(names.for_request(asked(ALPHA)).model.path) == moved
    shutil.copy(moved, shelf[0])
    assert names.for_request(asked(f"{ALPHA}-2")).model.path == shelf[0]


def test_a_file_has_one_id_by_its_path_and_by_a_hubs_ref(workspace, publish):
    ref = "Maker/Pebble-GGUF:Q4_0"
    path = workspace.models_folder() / "Mine-Q4_0.gguf"
    path.parent.mkdir(parents=True)
    shutil.copy(publish("Maker/Pebble-GGUF", "Pebble-Q4_0.gguf", name="Pebble"), path)
    [before] = ModelNames(workspace).listed()
    pull(workspace, find_model(workspace, ref, Task()), Task(), False)
    names = ModelNames(workspace)
    for name in (before.id, path.name, ref):
        assert names.for_request(asked(name)).id == before.id
    assert names.get(before.id).model.ref == ref
    assert ModelNames(workspace).assign(find_model(workspace, str(path), Task())) == before.id
    assert names.listed() == ModelNames(workspace).listed()


def test_a_file_outside_the_library_after_a_restart(workspace, shelf, tmp_path):
    path = shutil.move(shelf[0], tmp_path)
    assert ModelNames(workspace).assign(find_model(workspace, path, Task())) == ALPHA
    assert "not a ready model of the library" in refusal(ModelNames(workspace).for_request, ALPHA)
    remember_run(workspace, Request(path))
    assert ModelNames(workspace).for_request(asked(ALPHA)).id == ALPHA


def test_aliases_that_cannot_be_read_send_no_request_to_another_model(workspace, shelf):
    names = ModelNames(workspace)
    assert names.for_request(asked("gpt-4o")) is None
    settings = {"server": {"aliases": {"gpt-4o": "beta", "o3": None}}}
    (workspace.home / "settings.json").write_text(json.dumps(settings))
    assert "server.aliases" in refusal(names.for_request, "gpt-4o")


def test_an_alias_takes_the_spellings_of_its_name(workspace, shelf):
    add_alias(workspace, "openai/GPT-4o", "beta")
    add_alias(workspace, "llama3:latest", "beta")
    add_alias(workspace, "ollama/llama3", "alpha")
    names = ModelNames(workspace)
    found = [names.for_request(asked(x)).id for x in ("gpt-4o", "llama3:latest", "ollama/llama3")]
    assert found == [BETA, BETA, ALPHA]


def test_a_name_for_vectors_never_passes_to_another_model(workspace, shelf):
    first = workspace.models_folder() / "Embedder-F32.gguf"
    used = ("", "text-embedding-3-small", "embedder")
    assert {vectors_from(workspace, name) for name in used} == {EMBEDDER}
    write_encoder(first.with_name("Embedder-F16.gguf"))
    assert {vectors_from(workspace, name) for name in used} == {EMBEDDER}
    names = ModelNames(workspace)
    assert "embedder:f16 or embedder:f32" in refusal(names.for_vectors, "text-embedding-3-large")
    assert "makes no embeddings" in refusal(names.for_vectors, "alpha")
    assert "is not on this computer" in refusal(names.for_vectors, "nomic-embed-text")
    first.unlink()
    for name in used:
        assert "no longer" in refusal(ModelNames(workspace).for_vectors, name)
    add_alias(workspace, "embedder", "embedder:f16")
    assert vectors_from(workspace, "embedder") == "embedder:f16"


def test_other_weights_in_the_same_place_make_no_vectors_until_the_user_says_so(workspace, shelf):
    path = workspace.models_folder() / "Embedder-F32.gguf"
    assert vectors_from(workspace, EMBEDDER) == EMBEDDER
    path.write_bytes(path.read_bytes()[:-64] + b"\x01" * 64)
    assert "replaced" in refusal(ModelNames(workspace).for_vectors, EMBEDDER)
    add_alias(workspace, EMBEDDER, EMBEDDER)
    assert vectors_from(workspace, EMBEDDER) == EMBEDDER


def test_serve_names_a_refused_origin_and_the_setting(serve):
    server = serve("--port", 0)
    ready = server.next("ready")
    endpoint = Endpoint(ready["url"], ready["api_key"], "")
    call(endpoint, "OPTIONS", "/v1/chat/completions", False, {"Origin": "app://obsidian.md"})
    message = server.next("warning")["message"]
    assert "app://obsidian.md" in message and "browser_origins" in message
