"""Describes the public surface: every command's parameters, and the keys and types of its JSON.

To record a release, run this with that release on PYTHONPATH:

    python tests/released/surface.py TINY_STAND_IN LLAMA_SERVER > tests/released/surface.json
"""

import json
import os
import subprocess
import sys
import tempfile

import click

from fitroom.cli.main import commands

ON_VLLM = ("Qwen/Qwen3.6-35B-A3B-FP8", "--engine", "vllm", "--machine", "rtx-3090")
QUICK = ("--engine", "{engine}", "--ctx", "2048")
EXAMPLES = {
    "scan": ("scan",),
    "fit": ("fit", "{model}", "--machine", "rtx-3060"),
    "plan": ("plan", "{model}", "--machine", "rtx-3060"),
    "plan for vllm": ("plan", *ON_VLLM),
    "engine nodes": ("engine", "nodes", *ON_VLLM, "--head", "first"),
    "engine add": ("engine", "add", "{engine}", "--name", "mine"),
    "engine list": ("engine", "list"),
    "models add": ("models", "add", "{model}"),
    "models list": ("models", "list"),
    "pull": ("pull", "{model}"),
    "ask": ("ask", "{model}", "Hello", "--max-tokens", "8", *QUICK),
    "try": ("try", "{model}", *QUICK),
    "bench": ("bench", "{model}", "--runs", "2", "--tokens", "8", "--prompt-tokens", "16", *QUICK),
    "serve": ("serve", "{model}", "--port", "0", *QUICK),
    "profile create": ("profile", "create", "{model}", "p", "--ctx", "4096", "--mtp", "2"),
    "profile show": ("profile", "show", "{model}", "p"),
    "profile list": ("profile", "list"),
    "profile export": ("profile", "export", "{model}", "p"),
    "profile paste": ("profile", "paste", "{model}", "q", "llama-server -m x -c 4096 -t 2"),
    "profile command": ("profile", "command", "{model}"),
    "tune": ("tune", "{model}", "--minutes", "0.01", *QUICK),
    "doctor": ("doctor",),
    "an error": ("plan", "nothing.gguf"),
}  # fmt: skip


def parameters(command=commands, name="fitroom"):
    """Each command's option spellings, and its arguments in order."""
    found = {name: {"options": [], "arguments": []}}
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            value = "" if parameter.is_flag else " VALUE"
            found[name]["options"] += [s + value for s in parameter.opts + parameter.secondary_opts]
        else:
            found[name]["arguments"].append([parameter.nargs, parameter.required])
    if isinstance(command, click.Group):
        for child in command.list_commands(None):
            found |= parameters(command.get_command(None, child), f"{name} {child}")
    return found


def keys(value, path=""):
    """The type at each path. Null stands for an unknown figure, and so for any type."""
    kind = "number" if type(value) in (int, float) else type(value).__name__
    found = {path: None if value is None else kind}
    if isinstance(value, dict):
        for key, item in value.items():
            found |= keys(item, f"{path}.{key}")
    elif isinstance(value, list) and value:
        found |= keys(value[0], f"{path}[]")
    return found


def first_line(arguments, **values):
    command = [sys.executable, "-m", "fitroom", *(word.format(**values) for word in arguments)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, "--json"], **pipes) as process:
        line = process.stdout.readline()
        if arguments[0] == "serve":
            process.terminate()
        process.communicate()
    return json.loads(line)


def json_keys(model, engine):
    return {
        name: keys(first_line(arguments, model=model, engine=engine))
        for name, arguments in EXAMPLES.items()
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["FITROOM_HOME"] = home
        surface = {"parameters": parameters(), "json": json_keys(*sys.argv[1:])}
    print(json.dumps(surface, indent=1))
