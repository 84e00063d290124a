import json
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fitroom.launch.shell import join_flags, split_flags, write_command

AWKWARD = ["--model", "/a b/张's $HOME `x`.gguf", "-ot", r"blk\.1\..*=CPU", "-ts", "3,1", "-x", ""]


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
