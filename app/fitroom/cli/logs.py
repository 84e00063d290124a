"""`fitroom logs [MODEL]`"""

from contextlib import suppress

import click

from fitroom.cli.console import print_json, printable, terminal_task
from fitroom.cli.options import json_option
from fitroom.core.errors import Cancelled
from fitroom.launch.any_server import id_on_server
from fitroom.launch.control import RunningServer
from fitroom.storage.workspace import Workspace

_FOLLOW_S = 0.3


@click.command("logs")
@click.argument("model", required=False)
@click.option("--follow", "-f", is_flag=True, help="Go on printing new lines, until interrupted.")
@json_option
@click.pass_obj
def command(workspace: Workspace, model: str | None, follow: bool, as_json: bool) -> None:
    """Print the engine's log of MODEL, or of the current model."""
    server = RunningServer.required(workspace)
    with terminal_task() as task, suppress(Cancelled):
        model = model and id_on_server(workspace, model, task.cancel)
        seen = 0
        while True:
            log = server.log(model, seen, task.cancel)
            if as_json and (log.lines or not follow):
                print_json({"lines": log.lines})
            elif log.lines:
                click.echo(printable("\n".join(log.lines)))
            if not follow:
                return
            seen = log.count
            task.cancel.sleep(_FOLLOW_S)
