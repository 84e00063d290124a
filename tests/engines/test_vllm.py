"""Plans are real. Launches meet a double, because vLLM needs a GPU."""

import json
import sys

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fitroom.core.errors import FitroomError
from fitroom.core.machine import Cpu, Gpu, Machine
from fitroom.core.options import LaunchOptions
from fitroom.core.plan import Verdict
from fitroom.core.task import Task
from fitroom.engine_setup.vllm_cluster import plan_cluster
from fitroom.engines.snapshot import Snapshot
from fitroom.engines.vllm.command import serve_command
from fitroom.engines.vllm.reports import diagnose
from fitroom.launch.request import Request
from fitroom.launch.resolve import command_of
from fitroom.launch.server_settings import Overrides
from fitroom.measuring.private_engine import temporary_server
from fitroom.models.checkpoint import catalogued_checkpoints, read_checkpoint
from fitroom.planning.vllm import plan_vllm
from tests.engines.test_contract import answer
from tests.fixtures.other_engines import FP8
from tests.fixtures.serving import planned, post, prepare_launch, until
from tests.rig.holes import extend
from tests.rig.vllm_double import parser

VLLM = {"engine": "vllm"}
AUTOMATIC = LaunchOptions()
MODEL = catalogued_checkpoints()[FP8]
DENSE = {
    "model_type": "qwen2",
    "hidden_size": 3584,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "intermediate_size": 18944,
    "max_position_embeddings": 32768,
    "vocab_size": 152064.0,
    "time_step_limit": [0.0, float("inf")],
}


def machine(*sizes_mib, ram_mib=65536):
    gpus = (Gpu("RTX", "cuda", mib, mib, 936, id=f"CUDA{n}") for n, mib in enumerate(sizes_mib))
    return Machine(Cpu("", 8), ram_mib, ram_mib, gpus=tuple(gpus))


def rtx_3090s(count):
    return machine(*[24576] * count)


def flags(argv):
    return parser().parse_args(argv[1:])


def test_two_3090s_offline_and_without_vllm(fitroom):
    plan = fitroom(
        "plan", FP8.lower(), "--engine", "vllm", "--machine", "two-rtx-3090", "--json"
    ).json
    given = flags(plan["argv"])
    assert (plan["verdict"], given.tensor_parallel_size, given.model) == ("gpu", 2, FP8)
    assert plan["context"] == given.max_model_len == pytest.approx(192 * 1024, rel=0.1)
    assert given.speculative_config == {"method": "mtp", "num_speculative_tokens": 2}
    assert (given.reasoning_parser, given.tool_call_parser) == ("qwen3", "qwen3_coder")
    said = " ".join(plan["warnings"])
    assert "pip install vllm" in said
    # A described machine has this computer's system, unless it names another.
    assert ("WSL" in said) == (sys.platform != "linux")


def test_eight_3090s_reach_the_whole_context_and_little_more_speed():
    two, eight = (plan_vllm(rtx_3090s(count), MODEL, AUTOMATIC) for count in (2, 8))
    assert (eight.detail.tensor, eight.detail.pipeline, eight.context) == (4, 2, 262144)
    assert eight.decode_tps < 1.2 * two.decode_tps
    assert "context and concurrency rather than speed" in " ".join(eight.reasons)


def test_an_old_vllm_drafts_only_without_a_pipeline():
    eight = plan_vllm(rtx_3090s(8), MODEL, LaunchOptions(slots=16), (0, 26, 1))
    assert (eight.detail.pipeline > 1, eight.mtp_draft) == (True, 0)
    assert "0.30" in eight.warnings[0]
    assert plan_vllm(rtx_3090s(2), MODEL, AUTOMATIC, (0, 26, 1)).mtp_draft == 2


def test_offload_is_the_last_resort_and_then_no():
    one = plan_vllm(rtx_3090s(1), MODEL, AUTOMATIC)
    assert (one.verdict, one.detail.offload_gib > 10) == (Verdict.SPLIT, True)
    assert plan_vllm(machine(12288, ram_mib=16384), MODEL, AUTOMATIC).verdict is Verdict.NO
    assert "needs an NVIDIA or AMD card" in plan_vllm(machine(), MODEL, AUTOMATIC).warnings[0]


def test_a_small_card_that_would_hold_the_others_back_is_left_out():
    plan = plan_vllm(machine(8192, 24576, 24576), MODEL, AUTOMATIC)
    assert [device.id for device in plan.devices] == ["CUDA1", "CUDA2"]


@given(
    sizes=st.lists(st.sampled_from([8192, 12288, 24576, 49152, 81920]), min_size=1, max_size=8),
    context=st.none() | st.integers(1, 300_000),
    slots=st.integers(1, 8),
    kv=st.sampled_from([None, "q8_0", "q4_0"]),
)
def test_every_plan_divides_the_model_fits_its_cards_and_parses(sizes, context, slots, kv):
    plan = plan_vllm(machine(*sizes), MODEL, LaunchOptions(context=context, slots=slots, kv=kv))
    given = flags(serve_command("vllm", MODEL, plan, None))
    assert given.tensor_parallel_size in (1, 2, 4)  # eight would cut an FP8 block of an expert
    assert given.tensor_parallel_size * (given.pipeline_parallel_size or 1) == len(plan.devices)
    assert given.max_model_len == min(context or plan.context, 262144)
    if plan.verdict is not Verdict.NO:
        assert all(device.used_mib <= sizes[int(device.id[4:])] for device in plan.devices)


def test_another_repository_is_planned_from_its_config_and_remembered(
    workspace, hub, tmp_path, monkeypatch, nowhere
):
    extend(tmp_path / "weights", 15_231_000_000)
    hub.add("some/dense", "config.json", json.dumps(DENSE).encode("utf-8-sig"))
    hub.add("some/dense", "model.safetensors", tmp_path / "weights", sha256="0" * 64)
    online = planned(workspace, "some/dense", VLLM, rtx_3090s(3))
    given = flags(command_of(online))
    assert (given.tensor_parallel_size, given.max_model_len) == (2, 32768)
    assert (given.speculative_config, given.tool_call_parser) == (None, "hermes")
    assert online.plan.devices[0].weights_mib == pytest.approx(7263, abs=2)
    monkeypatch.setenv("HF_ENDPOINT", nowhere)
    assert planned(workspace, "some/dense", VLLM, rtx_3090s(3)).plan == online.plan


@pytest.mark.parametrize(
    ("name", "template", "parser"),
    [
        ("Qwen3-8B", None, "qwen3"),
        ("Qwen3-30B-A3B-Thinking-2507", None, "qwen3"),
        ("Qwen3-30B-A3B-Instruct-2507", None, None),
        ("Qwen3-Coder-30B-A3B", None, None),
        ("Renamed", "{{ text.split('<think>') }}{% if add_generation_prompt %}{% endif %}", None),
        ("Switch-Instruct", "{% if add_generation_prompt and enable_thinking %}", "qwen3"),
        ("Always-Instruct", "{% if add_generation_prompt %}<think>{% endif %}", "qwen3"),
    ],
)
@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_a_qwen3_model_that_never_thinks_gets_no_reasoning_parser(
    workspace, hub, name, template, parser, file
):
    repo = f"some/{name}"
    hub.add(repo, "config.json", json.dumps(DENSE | {"model_type": "qwen3"}).encode())
    hub.add(repo, "model.safetensors", bytes(1000))
    if template:
        text = json.dumps({"chat_template": template}) if file.endswith("json") else template
        hub.add(repo, file, text.encode())
    argv = command_of(planned(workspace, repo, VLLM, rtx_3090s(2)))
    assert flags(argv).reasoning_parser == parser


@pytest.mark.parametrize(
    "config",
    ["", "[]", "{}", "[" * 100_000, json.dumps(DENSE | {"num_attention_heads": 0})],
    ids=len,
)
def test_a_config_that_makes_no_sense_is_named(config):
    with pytest.raises(FitroomError, match=r"config\.json of some/model"):
        read_checkpoint("some/model", config, 1)


def test_what_is_not_for_vllm_is_refused(workspace, tiny):
    for ref in (str(tiny), str(tiny.parent), "unsloth/Qwen3.6-35B-A3B-GGUF:Q4_K_M"):
        with pytest.raises(FitroomError, match="safetensors"):
            planned(workspace, ref, VLLM, rtx_3090s(2))
    with pytest.raises(FitroomError, match=r"not installed.*pip install vllm"):
        prepare_launch(workspace, FP8, VLLM, Task())


def test_raw_sizes_are_obeyed_by_the_plan_or_refused(workspace):
    raw = ("-tp", "1", "--pipeline-parallel-size=2", "--api-key", "secret", "--enforce-eager")
    found = planned(workspace, FP8, VLLM | {"raw_flags": raw}, rtx_3090s(2))
    assert "pipeline size 2" in found.plan.reasons[0]
    assert command_of(found)[-1] == "--enforce-eager" and "secret" not in command_of(found)
    with pytest.raises(FitroomError, match="tensor size can be 1 or 2 or 4"):
        planned(workspace, FP8, VLLM | {"raw_flags": ("-tp", "8")}, rtx_3090s(8))


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("ValueError: No available memory for the cache blocks.", "out_of_gpu_memory"),
        ("RuntimeError: Failed to infer device type, please set", "gpu_not_seen"),
        ("vllm: error: unrecognized arguments: --mtp", "bad_flag"),
        ("Segmentation fault", "engine_crashed"),
    ],
)
def test_its_last_words_are_diagnosed(line, code):
    failure = diagnose(["INFO Starting", line], 1)
    assert failure.code == code and line in failure.detail


def test_commands_for_two_nodes(workspace):
    snapshot = Snapshot(workspace, described=rtx_3090s(2))
    cluster = plan_cluster(snapshot, FP8, VLLM, 2, "10.0.0.1", Task())
    first, second = map(flags, cluster.commands)
    assert (first.tensor_parallel_size, first.pipeline_parallel_size, first.nnodes) == (2, 2, 2)
    assert (first.node_rank, first.headless, first.host) == (0, False, "127.0.0.1")
    assert (second.node_rank, second.headless, second.master_addr) == (1, True, "10.0.0.1")


def test_it_stays_on_loopback_hides_its_key_and_reports_its_drafts(runtime, vllm):
    shared = Overrides(port=0, settings={"host": "0.0.0.0"})
    state = runtime.client.run(Request(FP8, VLLM), Task(), shared)
    environment = psutil.Process(state.pid).environ()
    assert flags(state.argv).host == "127.0.0.1"
    assert (
        post(state.endpoint.url, None, "/invocations", {}).status_code == 401
    )  # vLLM's needs none
    assert state.endpoint.api_key not in " ".join(state.argv)
    assert (environment["CUDA_VISIBLE_DEVICES"], environment["VLLM_NO_USAGE_STATS"]) == ("0,1", "1")
    assert environment["HF_HUB_DISABLE_IMPLICIT_TOKEN"] == "1"
    answer(state.endpoint, max_tokens=20)
    until(lambda: runtime.client.shown.figures.activity.answered)
    activity = runtime.client.shown.figures.activity
    assert (activity.tokens, activity.draft_tokens, activity.draft_accepted) == (20, 20, 10)


def test_a_context_that_vllm_finds_too_long_is_cut_unless_it_was_asked_for(
    workspace, vllm, monkeypatch
):
    monkeypatch.setenv("DOUBLE_LONGEST", "100000")
    told = []
    launch = prepare_launch(workspace, FP8, VLLM, Task())
    with temporary_server(workspace, launch, Task(tell=told.append)) as server:
        assert flags(server.argv).max_model_len == 99328 and "99,328" in told[-1]
    pinned = prepare_launch(workspace, FP8, VLLM | {"context": 131072}, Task())
    with (
        pytest.raises(FitroomError, match="100,000 tokens fit"),
        temporary_server(workspace, pinned, Task()),
    ):
        pass
