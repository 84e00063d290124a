"""`fitroom ps`"""

import click

from fitroom.cli.console import print_json, print_table, terminal_task
from fitroom.cli.options import json_option
from fitroom.cli.plan import plan_json
from fitroom.client.wording import MODEL_COLUMNS, model_cells
from fitroom.core.server import LoadedModel
from fitroom.launch.control import RunningServer
from fitroom.storage.workspace import Workspace


@click.command("ps")
@json_option
@click.pass_obj
def command(workspace: Workspace, as_json: bool) -> None:
    """List what the running server has loaded."""
    url = None
    models = []
    server = RunningServer.find(workspace)
    if server:
        with terminal_task() as task:
            status = server.status(task.cancel)
        endpoint = status.endpoint or (status.current and status.current.endpoint)
        url = endpoint and endpoint.url
        models = [each.loaded for each in status.models]
    if as_json:
        print_json({"url": url, "models": [_model_json(model) for model in models]})
    elif server is None:
        click.echo("No server is running. `fitroom serve` starts one.")
    else:
        click.echo(f"Listening on {url}." if models else f"Listening on {url}, with no model.")
        if models:
            print_table(MODEL_COLUMNS, map(model_cells, models))


def _model_json(model: LoadedModel) -> dict[str, object]:
    return {
        "id": model.id,
        "model": model.launch.model.ref,
        "state": model.phase,
        "pid": model.pid,
        "current": model.is_current,
        "pinned": model.pinned,
        "requests": model.requests,
        "plan": plan_json(model.launch.plan, model.argv),
    }
