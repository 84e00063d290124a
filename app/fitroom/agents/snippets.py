"""The text to paste into each client so that it uses our server. This module does no I/O."""

import json
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass

from fitroom.agents.setups import AGENTS, Agent, Setup, Target, opencode_config

_POWERSHELL_QUOTES = re.compile("['\u2018-\u201b]")  # PowerShell treats curly quotes as quotes too


@dataclass(frozen=True)
class Client:
    name: str
    where: str
    snippet: Callable[[Target], str]
    agent: Agent | None = None  # if Fitroom can start it


def in_shell(setup: Setup, powershell: bool) -> str:
    """Return the shell commands that apply a set-up and start its agent."""
    if not powershell:
        env = [f"export {k}={shlex.quote(v)}" if v else f"unset {k}" for k, v in setup.env.items()]
        files = [f"echo {shlex.quote(t)} > {shlex.quote(path)}" for path, t in setup.files.items()]
        return "\n".join([*env, *files, shlex.join(setup.argv)])

    def quoted(text: str) -> str:
        return "'" + _POWERSHELL_QUOTES.sub(r"\g<0>\g<0>", text) + "'"

    env = [f"$env:{name} = {quoted(value)}" for name, value in setup.env.items()]
    files = [f"Set-Content -LiteralPath {quoted(p)} {quoted(t)}" for p, t in setup.files.items()]
    return "\n".join([*env, *files, " ".join([setup.argv[0], *map(quoted, setup.argv[1:])])])


def _curl(target: Target) -> str:
    endpoint = target.endpoint
    body = {"model": endpoint.model, "messages": [{"role": "user", "content": "Hello"}]}
    options = (
        ("url", f"{endpoint.api_url}/chat/completions"),
        ("header", f"Authorization: Bearer {endpoint.api_key}"),
        ("header", "Content-Type: application/json"),
        ("data", json.dumps(body)),
    )
    # The options go to standard input, because other users can read a command line.
    config = "\n".join(f"{name} = {json.dumps(value)}" for name, value in options)
    if target.powershell:
        return f"@'\n{config}\n'@ | curl.exe --config -"
    return f"curl --config - <<'END'\n{config}\nEND"


def _openai(target: Target) -> str:
    endpoint = target.endpoint
    return (
        "from openai import OpenAI\n\n"
        f"client = OpenAI(base_url={endpoint.api_url!r}, api_key={endpoint.api_key!r})\n"
        "messages = [{'role': 'user', 'content': 'Hello'}]\n"
        f"reply = client.chat.completions.create(model={endpoint.model!r}, messages=messages)\n"
        "print(reply.choices[0].message.content)"
    )


def _continue(target: Target) -> str:
    endpoint = target.endpoint
    capabilities = "tool_use, image_input" if target.vision else "tool_use"
    return (
        "name: Fitroom\n"
        "version: 1.0.0\n"
        "schema: v1\n"
        "models:\n"
        "  - name: Fitroom\n"
        "    provider: openai\n"
        f"    model: {json.dumps(endpoint.model)}\n"
        f"    apiBase: {json.dumps(endpoint.api_url)}\n"
        f"    apiKey: {json.dumps(endpoint.api_key)}\n"
        f"    capabilities: [{capabilities}]\n"
        "    defaultCompletionOptions:\n"
        f"      contextLength: {target.context}"
    )


def _shell_client(agent: Agent) -> Client:
    return Client(
        agent.name,
        f"In your project's folder, run “fitroom launch {agent.command}”, or paste this.",
        lambda target: in_shell(agent.setup(target), target.powershell),
        agent,
    )


CLIENTS = (
    Client("curl", "Paste into a terminal.", _curl),
    Client("OpenAI SDK", "Run with Python, after: pip install openai", _openai),
    _shell_client(AGENTS["claude"]),
    _shell_client(AGENTS["codex"]),
    Client(
        "OpenCode",
        "Run “fitroom launch opencode”, or add this to ~/.config/opencode/opencode.json.",
        lambda target: json.dumps(opencode_config(target), indent=2),
        AGENTS["opencode"],
    ),
    _shell_client(AGENTS["aider"]),
    _shell_client(AGENTS["qwen"]),
    Client("Continue", "Save as ~/.continue/config.yaml, or add its model to yours.", _continue),
)
