"""The final command names no flag twice, and uses the spellings that its engine offers."""

import pytest

from fitroom.core.task import Task
from fitroom.engines.flags import group_flags
from fitroom.engines.llama_cpp.flag_kinds import spellings
from fitroom.engines.snapshot import Snapshot
from fitroom.engines.vllm.command import node_commands
from fitroom.hardware.machine import load_machine
from fitroom.launch.request import Request
from fitroom.launch.resolve import command_of, plan_launch, resolve
from tests.fixtures.other_engines import FP8


def command(snapshot, model, engine, flags):
    given = {"engine": str(engine), "raw_flags": tuple(flags.split())}
    return command_of(plan_launch(resolve(snapshot, Request(str(model), given), Task())))


def values_by_flag(words, meaning):
    flags = group_flags(words)
    values = {meaning(flag.key): flag.value for flag in flags}
    assert len(values) == len(flags)
    return values


@pytest.mark.parametrize("build", ["llama_server", "b9222", "b8646"])
def test_llama_cpp(request, workspace, tiny, build):
    flags = "-c 1 --ctx_size 4096 --temp 1 --temperature 0.5 --spec-type ngram-mod --draft-max 24"
    argv = command(Snapshot(workspace), tiny, request.getfixturevalue(build), flags)
    values = values_by_flag(argv[1:], lambda name: spellings(name)[0])
    assert (values["--ctx-size"], values["--temp"]) == ("4096", "0.5")
    length = "--draft-max" if build == "b8646" else "--spec-ngram-mod-n-max"
    assert argv[argv.index(length) + 1] == "24"


def test_vllm(workspace):
    flags = (
        "-tp 1 --tensor_parallel_size=1 --max-model-len 4096 --tool-call-parser hermes "
        "--no-enable-auto-tool-choice --nnodes 1"
    )
    argv = command(Snapshot(workspace, described=load_machine("rtx-3060")), FP8, "vllm", flags)
    for words in (argv, *node_commands(argv, 2, "head")):
        values = values_by_flag(words[3:], lambda name: name.replace("--no-", "--"))
        assert (values["--max-model-len"], values["--tool-call-parser"]) == ("4096", "hermes")
        assert "-tp" not in words
