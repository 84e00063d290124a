"""Whether an engine is running one of the files that are about to be deleted or moved."""

from collections.abc import Iterable
from itertools import pairwise

from fitroom.domain.errors import FitroomError
from fitroom.domain.server import Phase, ServerState
from fitroom.engines.running_programs import running_programs
from fitroom.models.index import KnownFile

_FILE_FLAGS = ("-m", "--model", "-mm", "--mmproj", "-md", "--model-draft", "--spec-draft-model")


def check_not_running(server: ServerState | None, files: Iterable[KnownFile]) -> None:
    """`server` is this process's. Another's engine is known by its command line."""
    paths = {str(file.path): file.path for file in files}
    if server and server.launch and server.phase not in (Phase.STOPPED, Phase.FAILED):
        model = server.launch.model
        if any(str(file.path) in paths for file in model.needed(True)):
            raise FitroomError("busy", f"{model.name} is running. Stop the server first.")
    for program in running_programs() if paths else ():
        for flag, value in pairwise(program.arguments):
            if flag in _FILE_FLAGS and value in paths:
                who = f"{program.name} (process {program.pid})"
                raise FitroomError("busy", f"{who} is running {paths[value].name}. Stop it first.")
