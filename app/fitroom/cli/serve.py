"""`fitroom serve`: keep models answering until interrupted."""

import queue
import sys
from contextlib import closing

import click

from fitroom.cli.console import print_json, terminal_task
from fitroom.cli.options import json_option, launch_options, profile_option, yes_option
from fitroom.cli.plan import plan_json
from fitroom.client.gauges import Gauges
from fitroom.core.errors import Cancelled
from fitroom.core.gauges import Alert
from fitroom.core.options import GivenOptions
from fitroom.core.server import Endpoint, Phase, ServerState
from fitroom.core.task import Task
from fitroom.engines.llama_cpp.saved_prompts import trim
from fitroom.launch.pool import Pool
from fitroom.launch.request import Request
from fitroom.launch.server import Overrides
from fitroom.launch.server_settings import (
    MAX_SLEEP_SECONDS,
    api_key,
    note_address_given,
    prompts_path,
)
from fitroom.service.speed_check import SpeedCheck, SpeedNotice
from fitroom.storage.workspace import Workspace
from fitroom.tuning.duel import offer_words

_POLL_S = 0.2
_EVENTS = {
    (Phase.READY, Phase.SLEEPING): ("sleeping", "Asleep. The next request wakes it."),
    (Phase.SLEEPING, Phase.READY): ("awake", "Awake."),
    (Phase.READY, Phase.STARTING): ("restarting", "The engine has failed. Restarting it."),
    (Phase.SLEEPING, Phase.STARTING): ("restarting", "The engine has failed. Restarting it."),
}


def _clear_prompts(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        trim(prompts_path(context.obj))
        context.exit()


def _print_key(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        click.echo(api_key(context.obj))
        context.exit()


class _Events:
    """Events go to standard output as JSON if that was asked for, and else to the terminal."""

    def __init__(self, as_json: bool, task: Task) -> None:
        self._as_json = as_json
        self._task = task
        self._warned: set[str] = set()
        self._speed_notice: SpeedNotice | None = None
        self._others: set[str] = set()  # the models beside the current one
        self._has_shown_address = False

    def say(self, event: str, message: str, **more: object) -> None:
        if self._as_json:
            print_json({"event": event, "message": message, **more})
        else:
            self._task.tell(message)

    def ready(self, endpoint: Endpoint, state: ServerState) -> None:
        launch = state.launch
        doing = f"Serving {launch.model.name}" if launch else "Loading models on request"
        self.say(
            "ready",
            f"{doing}. Ctrl-C stops it.",
            url=endpoint.url,
            api_key=endpoint.api_key,
            model=endpoint.model,
            pid=state.pid,
            plan=launch and plan_json(launch.plan, list(state.argv)),
        )
        if not (self._as_json or self._has_shown_address):
            self._has_shown_address = True
            # What is not a terminal is usually a service's log.
            key = endpoint.api_key if sys.stdout.isatty() else "see `fitroom serve --print-key`"
            model = endpoint.model if launch else "any id that /v1/models lists"
            click.echo(
                f"OpenAI base URL     {endpoint.api_url}\nAnthropic base URL  {endpoint.url}"
            )
            click.echo(f"Model               {model}\nKey                 {key}")

    def change(self, old: ServerState, new: ServerState) -> None:
        if new.told > old.told:
            self.say("notice", new.notices[-1])
        event = _EVENTS.get((old.phase, new.phase))
        if event:
            self.say(*event, pid=new.pid)
        elif new.phase is Phase.PAUSED:
            self.say("paused", "Paused for another Fitroom's measurement.")
        elif (old.phase, new.phase) == (Phase.STARTING, Phase.READY) and new.endpoint:
            self.ready(new.endpoint, new)

    def others(self, pool: Pool) -> None:
        others = (
            pool.roster.id_of(each) for each in pool.roster.residents[1:] if each.keeper.private
        )
        before = self._others
        self._others = set(filter(None, others))
        for model in sorted(before - self._others):
            self.say("unloaded", f"Unloaded {model}.", model=model)
        for model in sorted(self._others - before):
            self.say("loaded", f"Loaded {model}.", model=model)

    def speed(self, notice: SpeedNotice | None) -> None:
        before = self._speed_notice
        self._speed_notice = notice
        if notice is None or notice is before:
            return
        text = notice.text
        if notice.duel_s:
            how = f"Run `fitroom tune {notice.launch.model.ref} --duel` with the same options."
            text = f"{offer_words(notice)} {how}"
        self.say("notice" if notice.code == "duel_offered" else "warning", text, code=notice.code)

    def warn(self, alerts: tuple[Alert, ...]) -> None:
        """Each kind once: its figures change with every answer."""
        for alert in alerts:
            if alert.code not in self._warned:
                self._warned.add(alert.code)
                self.say("warning", alert.text, code=alert.code)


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
    yes: bool,
    as_json: bool,
) -> None:
    """Serve models to other programs, until interrupted.

    A request can name any model of the library. Without MODEL, none is loaded until then, and the
    launch options apply to each.
    """
    if model and model.startswith("-"):  # the first of the flags after --
        model, given = None, {**given, "raw_flags": (model, *given.get("raw_flags", ()))}
    if profile and not model:
        raise click.UsageError("A profile belongs to one model. Give MODEL too.")
    settings = {"host": host, "sleep_seconds": sleep_seconds}
    overrides = Overrides(port, {k: v for k, v in settings.items() if v not in (None, "")}, yes)
    states: queue.SimpleQueue[ServerState] = queue.SimpleQueue()
    with terminal_task(yes) as task, closing(Pool(workspace)) as pool:
        events = _Events(as_json, task)
        pool.server.state.subscribe(states.put)
        try:
            if model:
                state = pool.run(Request(model, given, profile), task, overrides)
                while states.get() is not state:
                    pass  # the task has already told of these
                assert state.endpoint
                endpoint = state.endpoint
            else:
                pool.names.options = given
                state = ServerState()
                endpoint = pool.listen(overrides, task)
            if port is None:
                note_address_given(workspace, endpoint)
            events.ready(endpoint, state)
            _follow(pool, state, states, events, task)
        except Cancelled:
            if not task.cancel.requested:  # a question was declined
                raise
        pool.close()
        events.say("stopped", "Stopped.")


def _follow(
    pool: Pool,
    state: ServerState,
    states: "queue.SimpleQueue[ServerState]",
    events: _Events,
    task: Task,
) -> None:
    """Until `fitroom stop`, or until the model that was asked for cannot be kept running."""
    own = state.launch and state.launch.model.ref
    with (
        closing(Gauges(pool.server, pool.alerts)) as gauges,
        closing(SpeedCheck(pool)) as speed_check,
    ):
        gauges.start()
        speed_check.start()
        while pool.port.is_open:
            task.cancel.check()
            events.others(pool)
            events.warn((*gauges.state.value.warnings, *pool.alerts()))
            events.speed(speed_check.notice.value)
            try:
                latest = states.get(timeout=_POLL_S)
            except queue.Empty:
                continue
            events.change(state, latest)
            if latest.failure and latest.failure is not state.failure:
                if latest.restarts and latest.launch and latest.launch.model.ref == own:
                    raise latest.failure
                events.say("notice", latest.failure.message)
            state = latest
