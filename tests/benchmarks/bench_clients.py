"""Do the real coding agents and LangChain work? `--only` takes an agent's name, or `langchain`.

Each agent completes a turn through `fitroom launch`. Then it is taken past its context twice: once
as `launch` sets it up, and once believing in a far longer context, so that only the server's error
can make it compact.

The latest versions are installed once into the rig's cache (2 GB; delete its folders `clients` and
`langchain` to update them). Each runs with an empty home and environment, where there is no network
but loopback. The model is a stand-in that has the client read a file with its own tool, and then
counts.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import gguf

from fitroom.agents.setups import AGENTS, Target
from fitroom.client.client import Client
from fitroom.core.task import Task
from fitroom.launch.request import Request
from fitroom.launch.server_settings import Overrides
from fitroom.storage.workspace import Workspace
from tests.fixtures.gateway import send
from tests.fixtures.serving import until
from tests.rig import assets, standin
from tests.rig.encoder import write_encoder

SECRET = "the-note-was-read"
QUESTION = "What does note.txt say?"
ANSWER = "Counting: w1 w2"
NPM = ("@anthropic-ai/claude-code", "@openai/codex", "opencode-ai", "@qwen-code/qwen-code")
BELIEVED_CONTEXT = 200_000
SHORT_CONTEXT = 32_768  # It saves time, where an agent does not plan by the true one.
NOTE_LINES = 110  # Of 60 digits, which are a token each.
MAX_TURNS = 12


@dataclass(frozen=True)
class Usage:
    """How to have an agent take a turn. The question follows the arguments."""

    first: tuple[str, ...]
    later: tuple[str, ...]
    tool: tuple[str, str, str] | None  # Its name, its parameter and that one's value.


CLAUDE = ("--output-format", "stream-json", "--verbose", "-p")
CODEX = ("-c", "analytics.enabled=false", "exec", "--json", "--skip-git-repo-check")
OPENCODE = ("run", "--format", "json")
AIDER = ("--no-git", "--yes-always", "--no-pretty", "--message")
QWEN = ("--output-format", "stream-json")
USAGES = {
    "claude": Usage(CLAUDE, ("--continue", *CLAUDE), ("Read", "file_path", "{note}")),
    "codex": Usage(CODEX, (*CODEX, "resume", "--last"), ("exec_command", "cmd", "cat note.txt")),
    "opencode": Usage(OPENCODE, (*OPENCODE, "--continue"), ("read", "filePath", "{note}")),
    "aider": Usage(AIDER, ("--restore-chat-history", *AIDER), None),
    "qwen": Usage(QWEN, ("--continue", *QWEN), ("read_file", "file_path", "{note}")),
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
# The stand-in calls the tool when the question has had neither an answer nor a summary since.
FINDS_QUESTION = """
{%- set question = namespace(is_open=false) %}
{%- for message in messages %}
    {%- set text = message.content or '' %}
    {%- if message.role == 'user' and 'note.txt say?' in text.split('Counting:')[-1] %}
        {%- set question.is_open = true %}
    {%- elif message.role in ['assistant', 'tool'] or 'Counting:' in text %}
        {%- set question.is_open = false %}
    {%- endif %}
{%- endfor %}
""".strip()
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
    template = FINDS_QUESTION + standin.TEMPLATE.replace(cue, "question.is_open")
    add_merges = gguf.GGUFWriter.add_token_merges
    with patch.multiple(standin, TOOL_CALL=call, TEMPLATE=template):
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


def install_langchain(folder):
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pip = [folder / "bin/pip", "install", "--quiet", "--no-compile", "langchain-openai"]
    subprocess.run(pip, check=True, stdout=sys.stderr)


class Project:
    """An empty home and a folder with one note, for one conversation of one agent."""

    def __init__(self, name, folder):
        self.name = name
        self.usage = USAGES[name]
        self.folder = folder / "project"
        self.note = self.folder / "note.txt"
        self.model = folder / "Stand-in-Q4_K_M.gguf"
        home = folder / "home"
        self.folder.mkdir(parents=True)
        (home / ".qwen").mkdir(parents=True)
        (home / ".qwen" / "settings.json").write_text(QUIET_QWEN)
        tool = self.usage.tool or ("none", "none", "none")
        write_model(self.model, *(part.format(note=self.note) for part in tool))
        installed = assets.cached("clients", install)
        programs = (installed / "node_modules/.bin", installed / "aider/bin", os.environ["PATH"])
        path = os.pathsep.join(map(str, programs))
        self.env = QUIET | {"HOME": str(home), "PATH": path, "LANG": "C.UTF-8"}

    def run(self, *command, env=None):
        return subprocess.run(
            command,
            env=self.env | (env or {}),
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=900,
        )


def show_failure(name, done):
    print(f"{name}:\n{done.stdout[-1500:]}\n{done.stderr[-1500:]}", file=sys.stderr)


def one_turn(project):
    project.note.write_text(SECRET)
    ours = {key: os.environ[key] for key in ("FITROOM_HOME", "PYTHONPATH") if key in os.environ}
    launch = (sys.executable, "-m", "fitroom", "launch", project.name, "--model", project.model)
    options = ("--threads", "1", "--engine", assets.recent_engine())
    began = time.monotonic()
    done = project.run(*launch, *options, "--", *project.usage.first, QUESTION, env=ours)
    result = {
        "answered": done.returncode == 0 and ANSWER in done.stdout,
        "called_a_tool": project.usage.tool and SECRET in done.stdout,
        "seconds": round(time.monotonic() - began),
        "version": project.run(project.name, "--version").stdout.strip(),
    }
    if not result["answered"] or result["called_a_tool"] is False:
        show_failure(project.name, done)
    return result


def serve(client, model, context):
    options = {"engine": str(assets.recent_engine()), "context": context, "threads": 1, "mtp": 0}
    return client.run(Request(str(model), options), Task(), Overrides(0)).endpoint


def records_since(client, began_at):
    """Return the requests, newest first. The status lags, so a marker is sent after them."""
    marker = f"marker-{began_at}"
    send(client.status.value.endpoint, model=marker)
    until(lambda: any(each.unknown_model == marker for each in client.status.value.recent))
    recent = client.status.value.recent
    return [each for each in recent if each.at > began_at and each.unknown_model != marker]


def past_its_context(project, believed_context=None):
    """Add a note's worth of tokens each turn, until two turns after they can no longer all fit."""
    agent = AGENTS[project.name]
    context = min(agent.least_context, SHORT_CONTEXT) if believed_context else agent.least_context
    digits = random.Random(0)
    turns = []
    overflows = 0
    total_tokens = 0
    turns_past = 0
    with closing(Client(Workspace(project.folder.parent / "fitroom"))) as client:
        endpoint = serve(client, project.model, context)
        setup = agent.setup(Target(endpoint, believed_context or context, folder=project.folder))
        for path, content in setup.files.items():
            Path(path).write_text(content)
        env = {name: value for name, value in setup.env.items() if value}
        while turns_past < 3 and len(turns) < MAX_TURNS:
            note = "\n".join(f"{digits.randrange(10**60):060}" for _ in range(NOTE_LINES))
            project.note.write_text(note)
            question = QUESTION if project.usage.tool else f"{note}\n{QUESTION}"
            arguments = project.usage.later if turns else project.usage.first
            began_at = time.time()
            done = project.run(*setup.argv, *arguments, question, env=env)
            records = records_since(client, began_at)
            prompts = [(x.read_tokens or 0) + (x.reused_tokens or 0) for x in reversed(records)]
            refused = sum("longer than the model's context" in each.error for each in records)
            # An agent may print an earlier answer, so the server must have given the last one.
            answered = done.returncode == 0 and ANSWER in done.stdout
            answered = answered and any(each.written_tokens for each in records[:1])
            turns.append({"answered": answered, "prompts": prompts, "overflows": refused})
            print(project.name, turns[-1], file=sys.stderr)
            if not answered:
                show_failure(project.name, done)
            overflows += refused
            total_tokens = total_tokens + len(note) if total_tokens else max(prompts, default=0)
            turns_past += total_tokens > context
    return {
        "went_on": turns_past == 3 and turns[-1]["answered"],
        "context": context,
        "tokens_in_all": total_tokens,
        "turns": len(turns),
        "failed_turns": sum(not turn["answered"] for turn in turns),
        "overflows": overflows,
    }


def agent(name, folder):
    return one_turn(Project(name, folder / "turn")) | {
        "as_launched": past_its_context(Project(name, folder / "launched")),
        "misinformed": past_its_context(Project(name, folder / "misinformed"), BELIEVED_CONTEXT),
    }


def langchain(folder):
    workspace = Workspace(folder / "fitroom")
    workspace.models_folder().mkdir(parents=True, exist_ok=True)
    write_encoder(workspace.models_folder() / "Embedder-F32.gguf")
    python = assets.cached("langchain", install_langchain) / "bin/python"
    script = Path(__file__).with_name("langchain_user.py")
    with closing(Client(workspace)) as client:
        endpoint = serve(client, assets.standin(), 4096)
        env = {"OPENAI_BASE_URL": endpoint.api_url, "OPENAI_API_KEY": endpoint.api_key}
        done = subprocess.run([python, "-I", script], env=env, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def measure(folder, only):
    parts = (*AGENTS, "langchain")
    if only not in (None, *parts):
        raise SystemExit(__doc__)
    missing = [name for name in ("npm", "unshare", "ip") if not shutil.which(name)]
    if missing:
        raise SystemExit(f"This needs Linux, with {', '.join(missing)}.")
    # All that needs the network is fetched first.
    assets.cached("clients", install)
    assets.cached("langchain", install_langchain)
    assets.recent_engine()
    assets.starter()
    results = {}
    for part in (only,) if only else parts:
        command = (*ONLY_LOOPBACK, sys.executable, "-m", __name__, part, folder / part)
        results[part] = json.loads(subprocess.check_output(command))
    return results


def main(part, folder):
    """Measure one part. The server and the client share this process's network namespace."""
    result = langchain(Path(folder)) if part == "langchain" else agent(part, Path(folder))
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
