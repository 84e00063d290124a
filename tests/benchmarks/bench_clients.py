"""Does each real coding agent complete a turn through `fitroom launch`? `--only` takes its name.

The latest versions are installed once into the rig's cache (2 GB; delete its folder `clients` to
update them). Each runs with an empty home and environment, where there is no network but loopback.
The model is a stand-in that has the client read a file with its own tool, and then counts.
"""

import os
import shutil
import subprocess
import sys
import time
from unittest.mock import patch

import gguf

from fitroom.agents.setups import AGENTS
from tests.rig import assets, standin

SECRET, QUESTION = "the-note-was-read", "What does note.txt say?"
NPM = ("@anthropic-ai/claude-code", "@openai/codex", "opencode-ai", "@qwen-code/qwen-code")
# Its arguments for one turn, and its tool with that tool's parameter and value.
TURNS = {
    "claude": (
        ("-p", QUESTION, "--output-format", "stream-json", "--verbose"),
        ("Read", "file_path", "{note}"),
    ),
    "codex": (
        ("-c", "analytics.enabled=false", "exec", "--json", "--skip-git-repo-check", QUESTION),
        ("exec_command", "cmd", "cat note.txt"),
    ),
    "opencode": (("run", "--format", "json", QUESTION), ("read", "filePath", "{note}")),
    "aider": (("--no-git", "--yes-always", "--no-pretty", "--message", QUESTION), None),
    "qwen": (("--output-format", "stream-json", QUESTION), ("read_file", "file_path", "{note}")),
}
QUIET = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "AIDER_ANALYTICS": "false",
    "AIDER_CHECK_UPDATE": "false",
    "AIDER_SHOW_RELEASE_NOTES": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "DO_NOT_TRACK": "1",
}
QUIET_QWEN = (
    '{"privacy": {"usageStatisticsEnabled": false}, "general": {"enableAutoUpdate": false}}'
)
ONLY_LOOPBACK = ("unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")


def install(folder):
    npm = ["npm", "install", "--no-audit", "--no-fund", "--prefix", folder, *NPM]
    pip = [folder / "aider/bin/pip", "install", "--quiet", "--no-compile", "aider-chat"]
    for command in (npm, [sys.executable, "-m", "venv", folder / "aider"], pip):
        subprocess.run(command, check=True, stdout=sys.stderr)


def write_model(path, tool, parameter, value):
    """With the starter's tokenizer: byte by byte, a client's prompt is four times too long."""
    fields = gguf.GGUFReader(assets.starter()).fields
    spaces = set(standin.spell("\n\t"))  # the script is steered by these, so they stay alone
    merges = [m for m in fields["tokenizer.ggml.merges"].contents() if spaces.isdisjoint(m)]
    call = list(standin.TOOL_CALL)
    call[2:4] = f"\n<function={tool}>\n", f"<parameter={parameter}>\n{value}\n</parameter>\n"
    cue = "messages[-1].role == 'user' and 'weather' in messages[-1].content"
    no_result_yet = "not (messages | selectattr('role', 'equalto', 'tool') | list)"
    add_merges = gguf.GGUFWriter.add_token_merges
    with patch.multiple(
        standin, TOOL_CALL=call, TEMPLATE=standin.TEMPLATE.replace(cue, no_result_yet)
    ):
        tokens = list(
            dict.fromkeys([*standin.vocabulary(0), *(m.replace(" ", "") for m in merges)])
        )
        shape = standin.Shape(4, 256, 1, 1, 2, 2, 256, vocab=len(tokens))
        with (
            patch.object(standin, "vocabulary", lambda size: tokens),
            patch.object(
                gguf.GGUFWriter, "add_token_merges", lambda w, own: add_merges(w, own + merges)
            ),
        ):
            rows = standin.tensors(shape, False, standin.Quant.Q8_0, standin.Quant.Q4_K)
            standin.write_model(path, shape, False, rows, accept=1)


def turn(name, folder, installed):
    arguments, tool = TURNS[name]
    project, home = folder / name / "project", folder / name / "home"
    for each in (project, home / ".qwen"):
        each.mkdir(parents=True)
    (home / ".qwen" / "settings.json").write_text(QUIET_QWEN)
    (note := project / "note.txt").write_text(SECRET)
    model = folder / name / "Stand-in-Q4_K_M.gguf"
    write_model(model, *(part.format(note=note) for part in tool or ("none", "none", "none")))
    folders = (installed / "node_modules/.bin", installed / "aider/bin", os.environ["PATH"])
    env = QUIET | {"HOME": str(home), "PATH": os.pathsep.join(map(str, folders)), "LANG": "C.UTF-8"}
    env |= {key: os.environ[key] for key in ("FITROOM_HOME", "PYTHONPATH") if key in os.environ}

    def run(*command):
        options = {"env": env, "cwd": project, "stdin": subprocess.DEVNULL, "timeout": 600}
        return subprocess.run([*ONLY_LOOPBACK, *command], capture_output=True, text=True, **options)

    launch = (sys.executable, "-m", "fitroom", "launch", name, "--model", model, "--threads", "1")
    began = time.monotonic()
    done = run(*launch, "--engine", assets.recent_engine(), "--", *arguments)
    result = {
        "answered": done.returncode == 0 and "Counting: w1 w2" in done.stdout,
        "called_a_tool": tool and SECRET in done.stdout,
        "seconds": round(time.monotonic() - began),
        "version": run(name, "--version").stdout.strip(),
    }
    if not result["answered"] or result["called_a_tool"] is False:
        print(f"{name}:\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}", file=sys.stderr)
    return result


def measure(folder, only):
    if only not in (None, *AGENTS):
        raise SystemExit(__doc__)
    if missing := [name for name in ("npm", "unshare", "ip") if not shutil.which(name)]:
        raise SystemExit(f"This needs Linux, with {', '.join(missing)}.")
    installed = assets.cached("clients", install)
    return {name: turn(name, folder, installed) for name in AGENTS if only in (None, name)}
