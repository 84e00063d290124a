"""Gemma 4's MTP head and a DFlash draft, found beside their models and run by the real engine."""

import shutil

import pytest
import requests

from fitroom.core.task import Task
from fitroom.launch.resolve import command_of
from fitroom.measuring.private_engine import temporary_server
from tests.benchmarks.real_loads import launch_of
from tests.rig import assets
from tests.rig.drafters import dflash_file, gemma_file, gemma_head_file


@pytest.fixture
def launch(workspace):
    engine = str(assets.recent_engine())
    return lambda path, **more: launch_of(workspace, path, engine=engine, context=2048, **more)


def drafted(workspace, launch):
    body = {"prompt": [5, 6, 7], "n_predict": 8, "temperature": 0, "ignore_eos": True}
    with temporary_server(workspace, launch, Task()) as server, requests.Session() as client:
        client.trust_env = False
        client.headers["Authorization"] = f"Bearer {server.endpoint.api_key}"
        reply = client.post(f"{server.endpoint.url}/completion", json=body, timeout=60)
    return reply.json()["timings"].get("draft_n", 0)


def weights_mib(launch):
    return dict(launch.plan.ram_parts_mib)["Weights"]


def test_gemmas_head_is_paired_counted_and_used(workspace, launch, tmp_path):
    model = gemma_file(tmp_path / "models" / "Gemma-Q8_0.gguf")
    head = gemma_head_file(model.with_name("mtp-Gemma-Q8_0.gguf"))
    gemma_head_file(model.with_name("mtp-Gemma-Large-Q8_0.gguf"), width=512)
    with_it, without = launch(model, mtp=2), launch(model, mtp=0)
    if with_it.engine.capabilities.build < with_it.shape.mtp_build:
        pytest.skip("this engine is from before Gemma's head")
    assert str(head) in command_of(with_it) and str(head) not in command_of(without)
    added_mib = weights_mib(with_it) - weights_mib(without)
    assert added_mib == pytest.approx(head.stat().st_size / 2**20, abs=1.2)
    assert drafted(workspace, with_it) > 0


def test_a_dflash_file_beside_the_model_is_used_only_when_asked_for(workspace, launch, tmp_path):
    model = shutil.copy(assets.standin(), tmp_path / "tiny-Q4_K_M.gguf")
    asked = {"speculation": ("draft-dflash",)}
    assert "needs a draft model" in launch(model, **asked).plan.warnings[0]
    draft = dflash_file(tmp_path / "dflash-tiny.gguf")
    assert launch(model).plan.options.draft_model is None
    made = launch(model, **asked)
    assert (made.plan.options.draft_model, made.plan.warnings) == (str(draft), ())
    assert any(reason.startswith("DFlash guesses") for reason in made.plan.reasons)
    assert drafted(workspace, made) > 0
