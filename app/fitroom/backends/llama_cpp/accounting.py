"""Asks llama-fit-params what a launch would hold on each device. It reads only the header."""

import logging
import re

from fitroom.backends.llama_cpp.command import accounting_arguments
from fitroom.backends.llama_cpp.paths import with_openable_paths
from fitroom.domain.cancel import Cancel
from fitroom.domain.errors import Cancelled, FitroomError
from fitroom.domain.server import Launch
from fitroom.engines.processes import run_tool

_TIMEOUT_S = 60
_DEVICE_LINE = re.compile(r"^(\S+) (\d+) (\d+) (\d+)\s*$", re.MULTILINE)  # model, context, compute


def counted_mib(launch: Launch, cancel: Cancel) -> dict[str, int]:
    """By device id. Empty where the tool is missing, is too old to print it, or fails."""
    if not launch.engine.fit_params or not launch.model.path:
        return {}
    argv = [*launch.engine.fit_params, *accounting_arguments(launch), "--fit-print", "on"]
    try:
        done = run_tool(with_openable_paths(argv), cancel, _TIMEOUT_S)
    except Cancelled:
        raise
    except (FitroomError, OSError) as error:
        logging.getLogger(__name__).warning("llama-fit-params did not run: %s", error)
        return {}
    if done.returncode:
        logging.getLogger(__name__).info("llama-fit-params failed: %s", done.stderr[-500:])
        return {}
    return {device: sum(map(int, sizes)) for device, *sizes in _DEVICE_LINE.findall(done.stdout)}
