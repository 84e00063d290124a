"""A wrapper that makes a real engine pose as a newer build, since none can be had on the rig.

It reports a newer version, adds that build's lines to the help, and records every command. It then
runs the real engine without the new flags, so they change neither its memory nor its speed.
"""

import shlex
import sys
from pathlib import Path

import pytest

NEWER_BUILD = 12774
_PROGRAMS = ("llama-server", "llama-fit-params")
_SCRIPT = """#!/usr/bin/env bash
real=@REAL@
(IFS=$'\\t' && printf '%s\\n' "$*") >>"$0.calls"
kept=()
while (($#)); do
    case $1 in
    --version) echo "version: 1.1.0 (build @BUILD@, commit wrapper)" >&2 && exit ;;
    -h | --help)
        "$real" --help | sed 's/allowed values: f32, f16, bf16,/& f8_e4m3,/'
        echo "--moe-cache-cpu-share F                 share of the cache's misses that the CPU"
        echo "                                        computes (default: 0)"
        exit ;;
    --moe-cache-cpu-share) shift ;;
    f8_e4m3) kept+=(q8_0) ;; # the nearest in size
    *) kept+=("$1") ;;
    esac
    shift
done
exec "$real" "${kept[@]}"
"""


def wrappers(server, build=NEWER_BUILD):
    """The scripts by name, as `tests.rig.releases.packed` takes them."""
    if sys.platform == "win32":
        pytest.skip("a shell script stands in for the program, and Windows runs none")
    script = _SCRIPT.replace("@BUILD@", str(build))
    real = {name: shlex.quote(str(Path(server).with_name(name))) for name in _PROGRAMS}
    return {name: script.replace("@REAL@", path) for name, path in real.items()}


def write_newer_engine(folder, server, build=NEWER_BUILD):
    """Wrap `server`, which may be either of the rig's engines. Returns the new llama-server."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, script in wrappers(server, build).items():
        (folder / name).write_text(script)
        (folder / name).chmod(0o755)
    return folder / "llama-server"


def recorded_calls(wrapper):
    """The arguments of each call so far, as they were given. The latest is last."""
    return [line.split("\t") for line in Path(f"{wrapper}.calls").read_text().splitlines()]
