"""`fitroom serve`: keep a model answering until interrupted."""

import queue
import sys
from contextlib import closing

import click

from fitroom.cli.console import print_json, terminal_task
from fitroom.cli.options import json_option, launch_options, profile_option, yes_option
from fitroom.cli.plan import plan_json
from fitroom.domain.errors import Cancelled
from fitroom.domain.options import GivenOptions
from fitroom.domain.server import Phase, ServerState
from fitroom.domain.task import Task
from fitroom.launch.pool import Pool
from fitroom.launch.request import Request
from fitroom.launch.server import Overrides
from fitroom.launch.server_settings import MAX_SLEEP_SECONDS, api_key, note_address_given
from fitroom.storage.workspace import Workspace

_POLL_S = 0.2
_EVENTS = {
    (Phase.READY, Phase.SLEEPING): ("sleeping", "Asleep. The next request wakes it."),
    (Phase.SLEEPING, Phase.READY): ("awake", "Awake."),
    (Phase.READY, Phase.STARTING): ("restarting", "The engine has failed. Restarting it."),
    (Phase.SLEEPING, Phase.STARTING): ("restarting", "The engine has failed. Restarting it."),
}


def _print_key(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        click.echo(api_key(context.obj))
        context.exit()


class _Events:
    """Events go to standard output as JSON if that was asked for, and else to the terminal."""

    def __init__(self, as_json: bool, task: Task) -> None:
        self._as_json, self._task = as_json, task

    def say(self, event: str, message: str, **more: object) -> None:
        if self._as_json:
            print_json({"event": event, "message": message, **more})
        else:
            self._task.tell(message)

    def ready(self, state: ServerState) -> None:
        assert state.endpoint and state.launch
        endpoint = state.endpoint
        serving = f"Serving {state.launch.model.name}. Ctrl-C stops it."
        self.say(
            "ready",
            serving,
            url=endpoint.url,
            api_key=endpoint.api_key,
            model=endpoint.model,
            pid=state.pid,
            plan=plan_json(state.launch.plan, list(state.argv)),
        )
        if not self._as_json:
            # What is not a terminal is usually a service's log.
            key = endpoint.api_key if sys.stdout.isatty() else "see `fitroom serve --print-key`"
            click.echo(
                f"OpenAI base URL     {endpoint.api_url}\nAnthropic base URL  {endpoint.url}"
            )
            click.echo(f"Model               {endpoint.model}\nKey                 {key}")

    def change(self, old: ServerState, new: ServerState) -> None:
        if new.told > old.told:
            self.say("notice", new.notices[-1])
        if event := _EVENTS.get((old.phase, new.phase)):
            self.say(*event)
        elif new.phase is Phase.PAUSED:
            self.say("paused", "Paused for another Fitroom's measurement.")
        elif (old.phase, new.phase) == (Phase.STARTING, Phase.READY):
            self.ready(new)


@click.command("serve")
@click.argument("model")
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
@click.option(
    "--print-key",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_key,
    help="Print the key that clients need, and exit.",
)
@yes_option
@json_option
@click.pass_obj
def command(
    workspace: Workspace,
    model: str,
    given: GivenOptions,
    profile: str | None,
    host: str | None,
    port: int | None,
    sleep_seconds: int | None,
    yes: bool,
    as_json: bool,
) -> None:
    """Serve a model to other programs, until interrupted."""
    settings = {"host": host, "sleep_seconds": sleep_seconds}
    overrides = Overrides(port, {k: v for k, v in settings.items() if v not in (None, "")}, yes)
    states: queue.SimpleQueue[ServerState] = queue.SimpleQueue()
    with terminal_task(yes) as task, closing(Pool(workspace)) as pool:
        events = _Events(as_json, task)
        pool.server.state.subscribe(states.put)
        try:
            state = pool.run(Request(model, given, profile), task, overrides)
            while states.get() is not state:
                pass  # the task has already told of these
            if port is None and state.endpoint:
                note_address_given(workspace, state.endpoint)
            events.ready(state)
            _follow(state, states, events, task)
        except Cancelled:
            if not task.cancel.requested:  # a question was declined
                raise
        pool.close()
        events.say("stopped", "Stopped.")


def _follow(
    state: ServerState, states: "queue.SimpleQueue[ServerState]", events: _Events, task: Task
) -> None:
    while state.failure is None:
        task.cancel.check()
        try:
            latest = states.get(timeout=_POLL_S)
        except queue.Empty:
            continue
        events.change(state, latest)
        state = latest
    raise state.failure
