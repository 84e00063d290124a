"""A wrapper that makes the real engine answer wrongly or crash, as a faulty build would."""

import shlex
from pathlib import Path

_SCRIPT = """#!/usr/bin/env bash
case " $* " in *" --alias "*)
    echo "$*" >>"$0.loads"
    if [[ " $* " =~ {when} ]]; then {fault}; fi
esac
exec {real} "$@"
"""


def with_flags(*flags):
    """The fault of running with these flags as well."""
    return f'set -- "$@" {shlex.join(map(str, flags))}'


def experts(count):
    """The flags with which Granite uses this many of its eight experts. One writes garbage."""
    return ("--override-kv", f"granitemoe.expert_used_count=int:{count}")


def write_spoilt_engine(folder, server, fault=":", when=""):
    """Write a llama-server that runs the shell command `fault` before each load of a model.

    `when` is a regular expression for the arguments of the loads that have the fault.
    """
    folder.mkdir(parents=True)
    path = folder / "llama-server"
    pattern = when.replace(" ", "\\ ") or "."
    path.write_text(_SCRIPT.format(when=pattern, fault=fault, real=shlex.quote(str(server))))
    path.chmod(0o755)
    return path


def loads(wrapper):
    """The arguments of each load so far."""
    path = Path(f"{wrapper}.loads")
    return path.read_text().splitlines() if path.exists() else []
