"""`fitroom stop [MODEL]`"""

import click

from fitroom.cli.console import print_json, terminal_task
from fitroom.cli.options import json_option
from fitroom.launch.any_server import id_on_server
from fitroom.launch.control import RunningServer
from fitroom.storage.workspace import Workspace


@click.command("stop")
@click.argument("model", required=False)
@json_option
@click.pass_obj
def command(workspace: Workspace, model: str | None, as_json: bool) -> None:
    """Unload MODEL once it has finished its answers, or stop the whole server at once."""
    with terminal_task() as task:
        if model is None:
            server = RunningServer.find(workspace)
            if server:
                server.stop(task.cancel)
            unloaded = None
            said = "Stopped." if server else "No server is running."
        else:
            name = id_on_server(workspace, model, task.cancel)
            unloaded = RunningServer.required(workspace).unload(name, task.cancel)
            server = None
            said = f"Unloaded {unloaded}."
        task.tell(said)
    if as_json:
        print_json({"stopped": server is not None, "unloaded": unloaded})
