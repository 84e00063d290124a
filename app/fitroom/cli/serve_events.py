"""The events of `fitroom serve`, worked out from one status of the service to the next."""

import sys
from dataclasses import replace

import click

from fitroom.cli.console import print_json
from fitroom.cli.plan import plan_json
from fitroom.client.wording import warnings_of
from fitroom.core.server import Endpoint, Phase, ServerState
from fitroom.core.task import Task
from fitroom.service.protocol import LoadedModel, Status
from fitroom.tuning.duel import offer_words


class ServeEvents:
    """Events go to standard output as JSON if that was asked for, and else to the terminal."""

    def __init__(self, as_json: bool, task: Task, in_background: bool) -> None:
        self._as_json = as_json
        self._task = task
        self._ending = "`fitroom stop` stops it." if in_background else "Ctrl-C stops it."
        self._status = Status()
        self._own_ref: str | None = None  # Of the model that was named, if one was.
        self._announced: tuple[str, int | None] | None = None  # A model's key and its process.
        self._warned: set[tuple[str, str]] = set()
        self._refused_origins: set[str] = set()
        self._has_shown_address = False

    def say(self, event: str, message: str, **more: object) -> None:
        if self._as_json:
            print_json({"event": event, "message": message, **more})
        else:
            self._task.tell(message)

    def begin(self, status: Status, own: LoadedModel | None) -> None:
        self._status = status
        self._own_ref = own.launch.model.ref if own else None
        self._ready(status, own or status.model(status.shown_key))
        self._warn(status)

    def follow(self, status: Status) -> None:
        """Raise if the model that was named has failed for good."""
        before = self._status
        if 0 < status.serial < before.serial:
            return
        if status.serial and not status.is_serving:  # It was stopped, or is not yet restored.
            return
        self._status = status
        if before.serial and not status.serial:
            self.say("restarting", "Fitroom's service has ended. Starting it again.", pid=None)
        elif status.is_listening and not before.is_listening and self._own_ref is None:
            self._ready(status, None)
        for gone in before.models:
            if status.serial and status.model(gone.key) is None:
                self._compare(replace(gone, state=replace(gone.state, phase=Phase.STOPPED)), before)
        for model in status.models:
            self._compare(model, before)
        self._warn(status)
        self._tell_refused_origins(status)

    def _compare(self, model: LoadedModel, before: Status) -> None:
        earlier = before.model(model.key)
        is_shown = model.key == self._status.shown_key
        if not (is_shown or model.is_shared or (earlier and earlier.is_shared)):
            return  # It is another command's own copy.
        old = earlier.state if earlier else ServerState()
        new = model.state
        prefix = "" if is_shown else f"{model.id}: "
        if new.restarts > old.restarts and is_shown:
            self.say("restarting", "The engine has failed. Restarting it.", pid=None)
        told = min(new.told - old.told, len(new.notices))
        for notice in new.notices[-told:] if told > 0 else ():
            self.say("notice", prefix + notice)
        if is_shown:
            self._compare_phases(model, old.phase)
        elif (old.phase is Phase.READY) != (new.phase is Phase.READY):
            event = "loaded" if new.phase is Phase.READY else "unloaded"
            self.say(event, f"{event.title()} {model.id}.", model=model.id)
        if new.failure and new.failure is not old.failure:
            if model.has_run and is_shown and model.launch.model.ref == self._own_ref:
                raise new.failure
            self.say("notice", prefix + new.failure.message)
        self._tell_speed_check(model, earlier, prefix)

    def _compare_phases(self, model: LoadedModel, old: Phase) -> None:
        new = model.phase
        identity = (model.key, model.state.pid)
        if (old, new) == (Phase.SLEEPING, Phase.READY):
            self._announced = identity
            self.say("awake", "Awake.", pid=model.state.pid)
        elif new is Phase.READY and identity != self._announced and model.state.endpoint:
            self._ready(self._status, model)
        elif new is Phase.SLEEPING and old is not new:
            self.say("sleeping", "Asleep. The next request wakes it.", pid=None)
        elif new is Phase.PAUSED and old is not new:
            self.say("paused", "Paused for another Fitroom's measurement.")
        elif new is Phase.STOPPED and not old.is_down:
            self.say("unloaded", f"Unloaded {model.id}.", model=model.id)

    def _ready(self, status: Status, model: LoadedModel | None) -> None:
        state = model.state if model and model.state.endpoint else ServerState()
        endpoint = state.endpoint or status.endpoint
        if endpoint is None:
            return
        self._announced = (model.key, state.pid) if model and state.launch else None
        launch = state.launch
        doing = f"Serving {launch.model.name}" if launch else "Loading models on request"
        self.say(
            "ready",
            f"{doing}. {self._ending}",
            url=endpoint.url,
            api_key=endpoint.api_key,
            model=endpoint.model,
            pid=state.pid,
            plan=launch and plan_json(launch.plan, list(state.argv)),
        )
        if not (self._as_json or self._has_shown_address):
            self._has_shown_address = True
            _print_address(endpoint, has_model=launch is not None)

    def _tell_speed_check(
        self, model: LoadedModel, earlier: LoadedModel | None, prefix: str
    ) -> None:
        notice = model.figures.speed_notice
        if notice is None or (earlier and notice == earlier.figures.speed_notice):
            return
        text = notice.text
        if notice.duel_s:
            how = f"Run `fitroom tune {model.launch.model.ref} --duel` with the same options."
            text = f"{offer_words(notice)} {how}"
        event = "notice" if notice.code == "duel_offered" else "warning"
        self.say(event, prefix + text, code=notice.code)

    def _tell_refused_origins(self, status: Status) -> None:
        for record in reversed(status.recent):
            origin = record.refused_origin
            if origin and origin not in self._refused_origins:
                self._refused_origins.add(origin)
                self.say("warning", record.error, code="origin_refused", origin=origin)

    def _warn(self, status: Status) -> None:
        """Give each kind once for a model, since its figures change with every answer."""
        for alert in warnings_of(status):
            model = status.model(alert.model_key)
            identity = (model.id if model else "", alert.code)
            if identity not in self._warned:
                self._warned.add(identity)
                self.say("warning", alert.text, code=alert.code, model=identity[0] or None)


def _print_address(endpoint: Endpoint, has_model: bool) -> None:
    # What is not a terminal is usually a service's log.
    key = endpoint.api_key if sys.stdout.isatty() else "see `fitroom serve --print-key`"
    model = endpoint.model if has_model else "any id that /v1/models lists"
    click.echo(f"OpenAI base URL     {endpoint.api_url}\nAnthropic base URL  {endpoint.url}")
    click.echo(f"Model               {model}\nKey                 {key}")
