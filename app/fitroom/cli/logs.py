"""`fitroom logs [MODEL]`"""

from contextlib import closing, suppress

import click

from fitroom.cli.console import print_json, printable, terminal_task
from fitroom.cli.options import json_option
from fitroom.client.client import Client
from fitroom.core.errors import Cancelled
from fitroom.storage.workspace import Workspace

_FOLLOW_S = 0.3


@click.command("logs")
@click.argument("model", required=False)
@click.option("--follow", "-f", is_flag=True, help="Go on printing new lines, until interrupted.")
@json_option
@click.pass_obj
def command(workspace: Workspace, model: str | None, follow: bool, as_json: bool) -> None:
    """Print the engine's log of MODEL, or of the current model."""
    with terminal_task() as task, closing(Client(workspace)) as client, suppress(Cancelled):
        followed = client.named(model, task)
        seen = 0
        while True:
            lines, seen = client.read_log(followed, seen, task)
            if as_json and (lines or not follow):
                print_json({"lines": lines})
            elif lines:
                click.echo(printable("\n".join(lines)))
            if not follow:
                return
            task.cancel.sleep(_FOLLOW_S)
            if client.status.value.was_stopped:
                return
            earlier = followed
            followed = client.named(model, task)
            if followed.key != earlier.key:
                seen = 0
