import json
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fitroom.backends.llama_cpp.probe import probe
from fitroom.domain.cancel import Cancel
from fitroom.domain.engine import Capabilities
from fitroom.domain.errors import FitroomError
from fitroom.domain.options import LaunchOptions
from fitroom.profiles.pasted import read_command
from fitroom.profiles.shell import join_flags, split_flags, write_command

AWKWARD = ["--model", "/a b/张's $HOME `x`.gguf", "-ot", r"blk\.1\..*=CPU", "-ts", "3,1", "-x", ""]
WANTED = LaunchOptions(context=32768, mtp=2, n_cpu_moe=23, raw_flags=("--temp", "0.6"))
FLAGS = "-c 32768 {0}--n-cpu-moe 23 {0}--mtp 2 --temp 0.6"


@pytest.mark.parametrize(
    "text",
    [
        "$ ./llama-server -m model.gguf \\\n  " + FLAGS.format("\\\n  "),
        'PS C:\\> & ".\\llama cpp\\llama-server.exe" -m "C:\\My models\\q.gguf" `\r\n'
        + FLAGS.format("`\r\n"),
        "llama-server.exe -m C:\\models\\q.gguf ^\n" + FLAGS.format("^\n"),
        "```bash\n# Don't forget\ncd llama.cpp && CUDA_VISIBLE_DEVICES=0 llama-server \\ \n"
        + FLAGS.format("\\  # why not\n")
        + " 2>&1 | tee log\n```",
        "docker run --gpus all -p 8080:8080 ghcr.io/ggml-org/llama.cpp:server " + FLAGS.format(""),
        "llama serve -hf “owner/repo:Q4” -c\u00a032768 –n-cpu-moe 23 —mtp 2 --temp=0.6",
        FLAGS.format("\n"),
    ],
)
def test_a_command_is_read_however_a_blog_printed_it(text):
    assert read_command(text, Capabilities()).options == WANTED


def test_removed_and_invented_flags_are_translated_and_explained(llama_server):
    text = (
        "llama-server --mtp 6 --moe-cpu-offload --draft-max 4 --no-mmap --api openai -fa "
        "--turbo 11 --host 0.0.0.0 --api-key hunter2 --mmproj mm.gguf"
    )
    pasted = read_command(text, probe(llama_server, Cancel()).capabilities)
    assert pasted.options == LaunchOptions(
        vision=True, mtp=4, load_mode="none", raw_flags=("-fa", "on")
    )
    for flag in ("--mtp 6", "--moe-cpu-offload", "--draft-max", "--no-mmap", "--api ", "--turbo"):
        assert any(note.startswith(flag) for note in pasted.notes), flag
    assert "hunter2" not in repr(pasted)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ollama run qwen --verbose", "no llama-server command"),
        ("", "no llama-server command"),
        ("llama-server -m 'model.gguf", "never closed"),
        ("llama-server " + "-c 1 " * 5000, "at most 20,000"),
    ],
    ids=["other program", "empty", "open quote", "too long"],
)
def test_other_text_is_refused(text, cause):
    with pytest.raises(FitroomError, match=cause):
        read_command(text, Capabilities())


@given(st.text("-c 1'\"\\`^\n#&|=amtp", max_size=40))
def test_no_text_breaks_the_reader(text):
    with suppress(FitroomError):
        assert isinstance(
            read_command(f"llama-server {text}", Capabilities()).options, LaunchOptions
        )


@given(st.lists(st.text("ab '\"\\`^#&|;{}:=.", max_size=8), max_size=4))
def test_the_editor_s_flags_survive_its_text_field(values):
    words = ("--flag", *values)
    assert split_flags(join_flags(words)) == words


@pytest.mark.parametrize(("shell", "program"), [("sh", "sh"), ("powershell", "pwsh")])
def test_a_real_shell_passes_every_word_on_unchanged(shell, program, tmp_path):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    (tmp_path / "echo.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    script = tmp_path / "command.ps1"
    command = write_command([sys.executable, str(tmp_path / "echo.py"), *AWKWARD], shell)
    script.write_text(command, encoding="utf-8")
    assert json.loads(subprocess.check_output([program, script])) == AWKWARD


def test_powershell_gets_its_call_operator_and_its_own_quotes():
    command = write_command([r"C:\Users\O’Neil's\llama-server.exe", "-ts", "3,1"], "powershell")
    assert command == "& 'C:\\Users\\O’’Neil''s\\llama-server.exe' `\n  -ts '3,1'"
