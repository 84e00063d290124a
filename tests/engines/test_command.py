from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest

from fitroom.core.cancel import Cancel
from fitroom.core.engine import Capabilities
from fitroom.core.machine import Gpu
from fitroom.core.model import Model, ModelFile, Sampling
from fitroom.core.options import LaunchOptions
from fitroom.core.server import Launch
from fitroom.engines.llama_cpp.command import model_arguments
from fitroom.engines.llama_cpp.identity import NOT_INSTALLED
from fitroom.engines.llama_cpp.probe import probe
from fitroom.planning.planner import plan
from tests.rig.planning import card, machine, shape

MODEL = Model(
    "a/b:Q4",
    "b",
    "Q4",
    (ModelFile("b.gguf", 1),),
    projector=ModelFile("mmproj.gguf", 1, path=Path("mmproj.gguf")),
    sampling=(("thinking", Sampling(1.0, 0.95, 20, 0.0, 1.5)),),
)
SHAPE = shape("35b-a3b", 22.66)
RTX_3060 = machine(card())
OFFICIAL = Capabilities()


def arguments(options, capabilities=OFFICIAL, computer=RTX_3060, model=MODEL, header=SHAPE):
    planned = plan(computer, header, options, capabilities)
    engine = replace(NOT_INSTALLED, capabilities=capabilities)
    return model_arguments(
        Launch(model=model, options=options, engine=engine, machine=computer, plan=planned)
    )


def values(*given, **named):
    return dict(pairwise(arguments(*given, **named)))


def test_nothing_that_costs_memory_is_left_to_the_engines_defaults():
    flags = values(LaunchOptions(slots=2, context=8192, mtp=2, n_cpu_moe=30, vision=True))
    wanted = {"--fit": "off", "--device": "CUDA0", "--n-gpu-layers": "42", "--n-cpu-moe": "30"}
    wanted |= {"--ctx-size": "16384", "--parallel": "2", "--threads": "6", "--ubatch-size": "2048"}
    wanted |= {"--spec-draft-n-max": "2", "--spec-draft-p-min": "0", "--mmproj": "mmproj.gguf"}
    wanted |= {"--model": "b.gguf", "--temp": "1", "--min-p": "0", "--presence-penalty": "1.5"}
    assert {flag: flags[flag] for flag in wanted} == wanted
    assert {"--cache-ram", "--ctx-checkpoints", "--cache-type-k"} <= set(flags)


@pytest.mark.parametrize(
    ("engine", "loading", "drafts"),
    [
        ("llama_server", "--load-mode", True),
        ("b9222", "--no-mmap", True),
        ("b8646", "--no-mmap", 0),
    ],
)
def test_each_engine_gets_the_same_plan_in_its_own_words(request, engine, loading, drafts):
    capabilities = probe(request.getfixturevalue(engine), Cancel()).capabilities
    words = arguments(LaunchOptions(mtp=2), capabilities)
    flags = {word for word in words if word.startswith("--")}
    assert flags <= capabilities.flags
    assert {loading, "--n-cpu-moe", "--cache-ram", "--ctx-checkpoints", "--flash-attn"} <= flags
    assert ("draft-mtp" in words) == drafts


def test_fit_and_explicit_placement_are_never_both_asked_for():
    for flags in (
        values(LaunchOptions(), header=replace(SHAPE, modelled=False)),
        values(LaunchOptions(engine_fit=True)),
    ):
        assert (flags["--fit"], flags["--fit-target"]) == ("on", "512")
        assert not {"--n-gpu-layers", "--n-cpu-moe", "--override-tensor"} & set(flags)


def test_the_processor_alone_keeps_the_projector_off_any_gpu():
    flags = values(LaunchOptions(gpu_layers=0, vision=True))
    assert (flags["--device"], flags["--n-gpu-layers"]) == ("none", "0")
    assert "--no-mmproj-offload" in flags


def test_workers_come_before_the_flags_that_name_them_and_raw_flags_last():
    computer = machine(card(), Gpu("127.0.0.1:50052", "rpc", 30000, 30000))
    words = arguments(
        LaunchOptions(rpc=("127.0.0.1:50052",), raw_flags=("--temp", "0")), computer=computer
    )
    assert words.index("--rpc") < words.index("RPC0,CUDA0")
    assert words[-2:] == ("--temp", "0")


def test_a_separate_head_is_loaded_only_to_draft():
    model = replace(MODEL, mtp_head=ModelFile("mtp-b.gguf", 1))
    assert values(LaunchOptions(mtp=2), model=model)["--spec-draft-model"] == "mtp-b.gguf"
    assert "--spec-draft-model" not in values(LaunchOptions(mtp=0), model=model)
