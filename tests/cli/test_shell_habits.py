"""What shells do to a command: closed pipes everywhere, and on Windows its quotes and .exe."""

import json
import os
import subprocess
import sys

import pytest

from fitroom.cli.arguments_windows import with_folders_mended
from tests.fixtures.windows import on_every_system
from tests.rig.small_models import model_file

pytestmark = on_every_system

FITROOM = [sys.executable, "-m", "fitroom"]
only_on_windows = pytest.mark.skipif(sys.platform != "win32", reason="Windows' own command lines")


def into_a_closed_pipe(*arguments):
    """As when `| head` has read enough. Returns what was said on standard error."""
    reader, writer = os.pipe()
    os.close(reader)
    command = [*FITROOM, *map(str, arguments)]
    try:
        done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, encoding="utf-8")
    finally:
        os.close(writer)
    assert done.returncode == 1, done.stderr
    return done.stderr


@pytest.mark.parametrize(
    "line",
    ["--help", "models --json", "fit unsloth/Qwen3.6-35B-A3B-MTP-GGUF --machine rtx-3060"],
)
def test_a_closed_pipe_ends_a_command_quietly(line):
    said = into_a_closed_pipe(*line.split())
    assert not any(word in said for word in ("Error", "fitroom:", "Traceback")), said


def test_a_failure_is_still_named_when_its_json_cannot_be_written():
    (said,) = into_a_closed_pipe("engine", "use", "absent", "--json").splitlines()
    assert said.startswith("fitroom: No engine is called")


def test_a_closed_pipe_stops_an_answer_quietly(tiny, llama_server):
    said = into_a_closed_pipe("ask", tiny, "Hi", "--engine", llama_server, "--ctx", 2048)
    assert not any(word in said for word in ("Error", "fitroom:", "Traceback")), said


QUOTED_FOLDERS = [  # what was typed, what Windows makes of it, and what was meant
    (r'"C:\My Models\"', ['C:\\My Models"'], ["C:\\My Models\\"]),
    (r'"D:\" --json', ['D:" --json'], ["D:\\", "--json"]),
    (r'"\\nas\a b\" -y', ['\\\\nas\\a b" -y'], ["\\\\nas\\a b\\", "-y"]),
    (r'--to=".\a b\" -y', ['--to=.\\a b" -y'], ["--to=.\\a b\\", "-y"]),
    (r'"C:\a b\" --name "x y"', ['C:\\a b" --name x', "y"], ["C:\\a b\\", "--name", "x y"]),
    (
        r'"C:\a b\" "D:\c d\" --json',
        ['C:\\a b" D:\\c', 'd"', "--json"],
        ["C:\\a b\\", "D:\\c d\\", "--json"],
    ),
    (r'"a 27\" screen" -y', ['a 27" screen', "-y"], ['a 27" screen', "-y"]),
    (r'"C:\a is \"odd\""', ['C:\\a is "odd"'], ['C:\\a is "odd"']),
]


@pytest.mark.parametrize(("typed", "received", "meant"), QUOTED_FOLDERS)
def test_a_quoted_folder_may_end_in_a_backslash(typed, received, meant):
    assert with_folders_mended(received) == meant
    if sys.platform == "win32":
        echo = [sys.executable, "-S", "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]
        output = subprocess.check_output(f"{subprocess.list2cmdline(echo)} {typed}")
        assert json.loads(output) == received


@only_on_windows
def test_folders_are_added_as_tab_completion_writes_them(tmp_path):
    for name in ("My Models", "我的 模型"):
        model_file(tmp_path / name / "Pebble-Q4_0.gguf", name=name)
    typed = f'models add "{tmp_path}\\My Models\\" "我的 模型\\" --json'
    output = subprocess.check_output(f"{subprocess.list2cmdline(FITROOM)} {typed}", cwd=tmp_path)
    assert len(json.loads(output)["models"]) == 2


@only_on_windows
def test_a_program_is_found_without_its_exe(fitroom, llama_server, tiny):
    bare = llama_server.with_suffix("")
    assert fitroom("plan", tiny, "--engine", bare, "--json").json["argv"][0] == str(llama_server)
    assert fitroom("engine", "add", bare, "--json").json["path"] == str(llama_server)
