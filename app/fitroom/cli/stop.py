"""`fitroom stop [MODEL]`"""

from contextlib import closing

import click

from fitroom.cli.console import print_json, terminal_task
from fitroom.cli.options import json_option
from fitroom.client.client import Client
from fitroom.core.errors import FitroomError
from fitroom.core.server import Phase
from fitroom.storage.workspace import Workspace


@click.command("stop")
@click.argument("model", required=False)
@json_option
@click.pass_obj
def command(workspace: Workspace, model: str | None, as_json: bool) -> None:
    """Unload MODEL once it has finished its answers, or stop the whole server at once."""
    was_stopped = False
    unloaded = None
    with terminal_task() as task, closing(Client(workspace)) as client:
        if model is None:
            was_stopped = client.stop(task)
            task.tell("Stopped." if was_stopped else "No server is running.")
        else:
            loaded = client.named(model, task)
            if loaded.phase is Phase.STOPPED:
                message = f"{model} is not loaded. `fitroom ps` lists what is."
                raise FitroomError("not_loaded", message)
            client.unload(loaded, task)
            unloaded = loaded.id
            task.tell(f"Unloaded {unloaded}.")
    if as_json:
        print_json({"stopped": was_stopped, "unloaded": unloaded})
