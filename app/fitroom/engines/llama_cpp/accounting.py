"""Asks llama-fit-params what a launch would hold on each device. It reads only the header."""

import logging
import re
from collections.abc import Sequence

from fitroom.core.cancel import Cancel
from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.server import Launch
from fitroom.engines.flags import words_of
from fitroom.engines.llama_cpp.command import planned_flags, with_openable_paths
from fitroom.engines.llama_cpp.flag_kinds import each_once, uncounted_flags
from fitroom.engines.llama_cpp.probe import read_options
from fitroom.planning.replay import CountedMib
from fitroom.process.programs import run_tool

_TIMEOUT_S = 60
_DEVICE_LINE = re.compile(r"^(\S+) (\d+) (\d+) (\d+)\s*$", re.MULTILINE)  # model, context, compute
_flags_of: dict[tuple[object, ...], frozenset[str]] = {}  # by the tool and its build


def counted_mib(launch: Launch, cancel: Cancel) -> dict[str, CountedMib]:
    """Return the engine's own memory figures by device id.

    The result is empty if the tool is missing, is too old to print them, or fails.
    """
    tool = launch.engine.fit_params
    if not tool or not launch.model.path:
        return {}
    key = (tool, launch.engine.capabilities.build)
    if key not in _flags_of:
        _flags_of[key] = frozenset(read_options(_output([*tool, "--help"], cancel)))
    flags = each_once((*planned_flags(launch), *uncounted_flags(launch.plan.options.raw_flags)))
    known = words_of(flag for flag in flags if flag.key in _flags_of[key])
    lines = _DEVICE_LINE.findall(_output([*tool, *known, "--fit-print", "on"], cancel))
    return {
        device: CountedMib(int(model) + int(context), int(compute))
        for device, model, context, compute in lines
    }


def _output(argv: Sequence[str], cancel: Cancel) -> str:
    try:
        done = run_tool(with_openable_paths(argv), cancel, _TIMEOUT_S)
    except Cancelled:
        raise
    except (FitroomError, OSError) as error:
        logging.getLogger(__name__).warning("llama-fit-params did not run: %s", error)
        return ""
    if done.returncode:
        logging.getLogger(__name__).info("llama-fit-params failed: %s", done.stderr[-500:])
        return ""
    return done.stdout
