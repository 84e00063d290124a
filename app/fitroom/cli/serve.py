"""`fitroom serve`: keep models answering until interrupted, or in the background."""

import queue
from contextlib import closing, suppress

import click

from fitroom.cli.console import terminal_task
from fitroom.cli.options import json_option, launch_options, profile_option, yes_option
from fitroom.cli.serve_events import ServeEvents
from fitroom.client.client import Client
from fitroom.core.errors import Cancelled
from fitroom.core.options import GivenOptions
from fitroom.core.task import Task
from fitroom.launch.request import Request
from fitroom.launch.server_settings import (
    MAX_SLEEP_SECONDS,
    Overrides,
    api_key,
    note_address_given,
    prompt_folder_of,
)
from fitroom.service.protocol import Status
from fitroom.storage.workspace import Workspace

_POLL_S = 0.2


def _clear_prompts(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        prompt_folder_of(context.obj).clear()
        context.exit()


def _print_key(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        click.echo(api_key(context.obj))
        context.exit()


@click.command("serve")
@click.argument("model", required=False)
@launch_options
@profile_option
@click.option("--host", help="The address to listen on. 0.0.0.0 shares it with your network.")
@click.option("--port", type=click.IntRange(0, 65535), help="This time only. 0 is any free port.")
@click.option(
    "--sleep",
    "sleep_seconds",
    type=click.IntRange(0, MAX_SLEEP_SECONDS),
    metavar="SECONDS",
    help="Free the memory after this long without a request. 0 never does.",
)
@click.option("--background", is_flag=True, help="Return, and go on serving until `fitroom stop`.")
@click.option(
    "--print-key",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_key,
    help="Print the key that clients need, and exit.",
)
@click.option(
    "--clear-prompts",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_clear_prompts,
    help="Delete the prompts that are saved on disk, and exit.",
)
@yes_option
@json_option
@click.pass_obj
def command(
    workspace: Workspace,
    model: str | None,
    given: GivenOptions,
    profile: str | None,
    host: str | None,
    port: int | None,
    sleep_seconds: int | None,
    background: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Serve models to other programs, until interrupted.

    A request can name any model of the library. Without MODEL, none is loaded until then, and the
    launch options apply to each.
    """
    if model and model.startswith("-"):  # It is the first of the flags after --.
        given = {**given, "raw_flags": (model, *given.get("raw_flags", ()))}
        model = None
    if profile and not model:
        raise click.UsageError("A profile belongs to one model. Give MODEL too.")
    settings = {"host": host, "sleep_seconds": sleep_seconds}
    overrides = Overrides(port, {k: v for k, v in settings.items() if v not in (None, "")}, yes)
    request = Request(model, given, profile) if model else None
    with terminal_task(yes) as task, closing(Client(workspace)) as client:
        events = ServeEvents(as_json, task, background)
        try:
            served = client.serve(request, task, overrides, {} if model else given, not background)
            if background:
                client.keep_in_background(task)
            statuses: queue.SimpleQueue[Status] = queue.SimpleQueue()
            client.status.subscribe(statuses.put)
            status = client.status.value
            endpoint = served.state.endpoint if served else status.endpoint
            if endpoint and port is None:
                note_address_given(workspace, endpoint)
            events.begin(status, served)
            if background:
                return
            _follow(client, statuses, events, task)
        except Cancelled:
            if not (task.cancel.requested or client.status.value.was_stopped):
                raise  # A question was declined.
        client.close()
        events.say("stopped", "Stopped.")


def _follow(
    client: Client, statuses: "queue.SimpleQueue[Status]", events: ServeEvents, task: Task
) -> None:
    """Return on `fitroom stop`. Raise if the model that was asked for cannot be kept running."""
    while not client.status.value.was_stopped:
        task.cancel.check()
        if client.failure.value:
            raise client.failure.value
        with suppress(queue.Empty):
            events.follow(statuses.get(timeout=_POLL_S))
