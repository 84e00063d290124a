"""Carries out the clients' commands, and ends the service when it has no client left."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import assert_never

import aiohttp
import msgspec

from fitroom import __version__
from fitroom.core.caller import acting_for
from fitroom.core.errors import Cancelled, FitroomError, explain_and_log
from fitroom.core.server import Launch
from fitroom.core.task import Answer, Progress, Question, Task
from fitroom.engines.prompt_folder import Sender
from fitroom.launch.prepare import Fetched
from fitroom.launch.recovery import step_down
from fitroom.launch.request import Request, with_typed_options
from fitroom.service import protocol
from fitroom.service.calls import Call
from fitroom.service.holds import PrivatePort
from fitroom.service.models import ServedModels
from fitroom.service.ports import Ports
from fitroom.service.protocol import Done, Purpose, Role
from fitroom.service.scheduler import MAX_WAIT_S, Measurement, Stage
from fitroom.service.sessions import ServedModel, Session
from fitroom.service.status import StatusPublisher
from fitroom.service.threads import in_own_thread
from fitroom.storage.workspace import Workspace

_MISSED_HEARTBEATS = 15  # A measuring client that is silent for this many loses the computer.
_STOPPING_S = 150  # An engine may take two minutes to save a long prompt.
_SHORTAGES = {
    "spill": ("out_of_gpu_memory", "The GPU's memory seems to be overfull."),
    "swapping": ("out_of_ram", "The computer is short of RAM."),
}
_log = logging.getLogger(__name__)


class Control:
    def __init__(self, workspace: Workspace, engines: aiohttp.ClientSession, key: str) -> None:
        self.ending = asyncio.Event()
        self.models = ServedModels(workspace, self._note_change)
        self._workspace = workspace
        self._key = key
        self._ports = Ports(workspace, self.models, engines)
        self._private = PrivatePort(self.models, engines, self._ports.record)
        self._background: dict[int, Session] = {}  # By the number of the port that each keeps.
        self._publisher = StatusPublisher(
            self.models, self._ports, self._private, lambda: bool(self._background)
        )
        self._sessions: dict[str, Session] = {}
        self._has_starter = True
        self._calls: set[asyncio.Task[None]] = set()

    async def open(self) -> None:
        await self._private.open()

    def release_starter(self) -> None:
        """The client that started the service has attached, or has gone."""
        self._has_starter = False
        self.models.note_change()

    async def close(self) -> None:
        """End every engine and every call. Clients that are left may start another service."""
        self._publisher.followers.clear()
        await self._ports.close_all()
        await self._private.close()
        engines = list(self.models.all.values())
        calls = list(self._calls)
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
        self.models.scheduler.stop_all()
        await self._wait_until_stopped(engines)

    async def handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Serve one connection."""
        call = Call(reader, writer)
        tasks: list[asyncio.Task[None]] = []
        try:
            asked = await call.accept(self._key, __version__)
            if asked is None or self.ending.is_set():
                return
            work = asyncio.create_task(self._answer(call, asked))
            self._calls.add(work)
            work.add_done_callback(self._forget_call)
            listening = asyncio.create_task(call.listen_until_hang_up())
            tasks = [work, listening]
            if asked.command.get("type") != protocol.Attach.__name__:
                tasks.append(asyncio.create_task(call.keep_beating()))
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            call.refuse_questions()
            call.close()

    def _forget_call(self, work: "asyncio.Task[None]") -> None:
        self._calls.discard(work)
        self.models.note_change()

    def _note_change(self) -> None:
        self._publisher.note_change()
        has_engines = any(model.has_engine for model in self.models.all.values())
        if not (self._calls or self._has_starter or self._background or has_engines):
            self.ending.set()

    async def _answer(self, call: Call, asked: protocol.Call) -> None:
        session = self._sessions.get(asked.session)
        try:
            command: protocol.Command = protocol.from_plain(asked.command, protocol.Command)
            if isinstance(command, protocol.Attach):
                await self._attach(call, asked.session)
            elif isinstance(command, protocol.Stop):
                had_work = await self._stop()
                call.send(Done(had_work, self._status_for(session)))
            elif isinstance(command, protocol.Retire):
                await self._retire(call, command.version)
            elif session is None:
                raise Cancelled
            else:
                value = await self._carry_out(call, session, command)
                call.send(Done(value, self._publisher.status_for(session)))
        except Exception as error:
            failure = explain_and_log(error, "A call to the service")
            call.send(protocol.Failed(failure, self._status_for(session)))

    async def _carry_out(
        self, call: Call, session: Session, command: protocol.SessionCommand
    ) -> object:
        match command:
            case protocol.Listen():
                await self._listen(call, session, command)
            case protocol.Use():
                return await self._use(call, session, command)
            case protocol.Load():
                return await self._load(call, session, command)
            case protocol.Identify():
                return await in_own_thread(partial(self._identify, command.name))
            case protocol.Unload():
                model = self._model(command.key)
                self.models.unload(model)
                await self.models.until(lambda: not model.is_unloading)
            case protocol.KeepLoaded():
                model = self._model(command.key)
                self.models.scheduler.keep_loaded(model, command.wanted)
            case protocol.StepDown():
                return await self._step_down(call, session, command)
            case protocol.ReadLog():
                log = self._model(command.key).runner.log
                return log.since(command.since if command.since <= log.count else 0)
            case protocol.Measure():
                await self._measure(call, session, command.pauses_models)
            case protocol.KeepInBackground():
                self._keep_in_background(session)
            case protocol.Leave():
                return await self._leave(session)
            case _:
                assert_never(command)
        return None

    def _status_for(self, session: Session | None) -> protocol.Status | None:
        return self._publisher.status_for(session) if session else None

    def _model(self, key: str) -> ServedModel:
        if key not in self.models.all:
            raise FitroomError("not_loaded", "That model has just been unloaded.")
        return self.models.all[key]

    # Sessions.

    async def _attach(self, call: Call, name: str) -> None:
        session = Session(self.models.selection)
        self._sessions[name] = session
        self._publisher.followers[session] = call
        call.send(protocol.Changed(self._publisher.status_for(session)))
        try:
            await call.finished
        finally:
            del self._sessions[name]
            self._publisher.followers.pop(session, None)
            await self._release(session)

    async def _release(self, session: Session) -> None:
        selection = session.selection
        port = self._ports.of(session)
        if selection.chooser is session:
            selection.chooser = None
            if session.role is Role.SERVE and port and selection.chosen:
                # Ending `serve` frees its model's memory, though the window keeps the port open.
                self.models.scheduler.release(port, [selection.chosen])
        session.listen = None
        session.is_serving = False
        if all(heir.selection is not selection for heir in self._background.values()):
            self.models.drop_selection(selection)
        self.models.scheduler.release(session)
        await self._ports.release(session)

    async def _leave(self, session: Session) -> bool:
        engines = [model for model in self.models.all.values() if model.has_engine]
        await self._release(session)
        unwanted = [model for model in engines if not model.owners and not model.holds]
        await self._wait_until_stopped([x for x in unwanted if x.stage is Stage.STOPPING])
        return len(self._sessions) == 1 and not self._background

    async def _listen(self, call: Call, session: Session, listen: protocol.Listen) -> None:
        call.can_answer = listen.can_answer
        options = with_typed_options(Request("", listen.options)).options
        await self.models.read_settings()
        expected = (
            await self._identified(listen.model) if isinstance(listen.model, Fetched) else None
        )
        if session.selection is self.models.selection and self._runs_apart(session, listen):
            session.selection = self.models.new_selection()
        if expected:
            self.models.expect(session.selection, *expected, listen.caller)
        session.listen = msgspec.structs.replace(listen, options=options, model=None)
        session.was_stopped = False
        if listen.opens_port:
            await self._ports.lease(session, session.listen, call)
        session.is_serving = True

    def _runs_apart(self, session: Session, listen: protocol.Listen) -> bool:
        """Return whether a `serve` needs a port and a chosen model of its own."""
        if listen.former:
            return listen.former.is_apart
        shared = self.models.selection
        others = (other for other in self._sessions.values() if other is not session)
        has_serve = any(other.role is Role.SERVE and other.selection is shared for other in others)
        if listen.role is Role.SERVE and has_serve:
            return True
        chosen = shared.chosen
        if listen.role is Role.CLIENT or listen.model is None:
            return False
        if chosen and listen.model == chosen.key:
            return False
        # A second `serve --background` changes the model of the first.
        is_in_use = shared.chooser is not None and shared.chooser.role is not listen.role
        return has_serve or (is_in_use and chosen is not None and chosen.is_up)

    def _keep_in_background(self, session: Session) -> None:
        port = self._ports.of(session)
        if port is None or session.listen is None:
            message = "Fitroom has no port open, so there is nothing to keep in the background."
            raise FitroomError("no_server", message)
        heir = self._background.setdefault(port.site.port, Session(session.selection))
        heir.listen = msgspec.structs.replace(session.listen, role=Role.BACKGROUND)
        port.leases[heir] = heir.listen
        if session.role is Role.BACKGROUND and session.selection.chooser is session:
            session.selection.chooser = heir
        self.models.scheduler.hand_over(session, heir)
        self.models.note_change()

    async def _stop(self) -> bool:
        engines = [model for model in self.models.all.values() if model.is_up]
        had_work = bool(engines or self._ports.open)
        for session in self._sessions.values():
            session.was_stopped = True
            session.listen = None
            session.is_serving = False
        for heir in self._background.values():
            self.models.drop_selection(heir.selection)
        self._background.clear()
        self.models.selection.chooser = None
        self.models.scheduler.stop_all()
        await asyncio.shield(self._ports.close_all())
        self.models.scheduler.stop_all()  # A request may have come while the ports were closing.
        await self._wait_until_stopped(engines)
        self._publisher.publish()
        return had_work

    async def _wait_until_stopped(self, models: list[ServedModel]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_STOPPING_S):
                await self.models.until(lambda: all(x.stage is not Stage.STOPPING for x in models))

    async def _retire(self, call: Call, version: str) -> None:
        _log.info("Making way for version %s", version)
        try:
            async with asyncio.timeout(MAX_WAIT_S):
                await self.models.until(lambda: self.models.scheduler.is_idle)
        except TimeoutError:
            message = "The older service is never idle. End it with `fitroom stop`."
            raise FitroomError("other_version", message) from None
        for follower in self._publisher.followers.values():
            follower.send(protocol.Retired(version))
        call.send(Done([session.listen for session in self._background.values()]))
        self.ending.set()

    # Models.

    def _identify(self, name: str | None) -> Request | None:
        if name is None:
            return self.models.names.default()[1]
        named = self.models.names.find(name)
        return Request(named.model.ref) if named else None

    async def _use(self, call: Call, session: Session, use: protocol.Use) -> object:
        call.can_answer = use.can_answer
        if use.key is None:
            model = await self.models.chosen(session.selection)
        else:
            model = self.models.all.get(use.key)
            if model:
                await self.models.settled(model.id)
        if model is None:
            return None
        return await self._serve(call, session, model.latest, use.purpose, use.holds)

    async def _load(self, call: Call, session: Session, load: protocol.Load) -> object:
        call.can_answer = load.can_answer
        await self.models.read_settings()
        model_id, fetched = await self._identified(load.fetched)
        model = self.models.model_for(model_id, fetched, load.caller, load.purpose, load.restarts)
        return await self._serve(call, session, model, load.purpose, load.holds)

    async def _identified(self, fetched: Fetched) -> tuple[str, Fetched]:
        """Return the id of a model that a client has sent, and the model as the client had it."""
        fetched = replace(fetched, request=with_typed_options(fetched.request))
        names = self.models.names
        if fetched.traits.has_own_address:
            return names.id_of(fetched.model), fetched
        return await in_own_thread(partial(names.assign, fetched.model)), fetched

    async def _serve(
        self, call: Call, session: Session, model: ServedModel, purpose: Purpose, holds: bool
    ) -> protocol.LoadedModel:
        session.was_stopped = False
        if model.takes_memory and model.stage is not Stage.READY:
            is_measuring = bool(self.models.scheduler.measurements)
            waiting = f"Loading {model.runner.fetched.model.name}"
            call.report(Progress(protocol.WAITING_FOR_MEASUREMENT if is_measuring else waiting))
        async with self.models.using(model, session, purpose, call) as granted:
            model = self.models.all[granted.model.key]  # A newer start may have taken its place.
            if not holds:
                return self._publisher.describe(model, session)
            sender = Sender.UNSAVED if purpose.is_unsaved else Sender.CHAT
            with self._private.holding(model, session, granted, sender) as hold:
                served = self._publisher.describe(model, session, hold.token)
                call.on_heartbeat = hold.touch
                call.send(Done(served, self._publisher.status_for(session)))
                await call.finished
                return served

    async def _step_down(self, call: Call, session: Session, command: protocol.StepDown) -> bool:
        """Return False if no smaller plan would help."""
        model = self._model(command.key)
        launch = model.launch
        if launch is None or model.stage is not Stage.READY or command.alert_code not in _SHORTAGES:
            return False
        shortage = FitroomError(*_SHORTAGES[command.alert_code])
        freed = model.runner.with_own_memory_freed()
        loop = asyncio.get_running_loop()

        def ask(question: Question) -> Answer:
            return asyncio.run_coroutine_threadsafe(call.ask(question), loop).result()

        def plan() -> tuple[Launch, str] | None:
            task = Task(ask=ask) if command.can_answer else Task()
            with acting_for(model.runner.caller):
                return step_down(self._workspace, launch, shortage, task, freed)

        smaller = await in_own_thread(plan)
        if smaller is None:
            return False
        call.tell(smaller[1])
        self.models.scheduler.restart(model, smaller[0])
        await self._serve(call, session, model, Purpose.ASK, holds=False)
        return True

    async def _measure(self, call: Call, session: Session, pauses_models: bool) -> None:
        scheduler = self.models.scheduler
        granted = asyncio.Event()
        measurement = Measurement(pauses_models, granted.set)
        is_queued = bool(scheduler.measurements)
        resume = True
        scheduler.measure(measurement)
        try:
            if not granted.is_set():
                waiting = "Waiting for another model to finish"
                call.report(Progress(protocol.WAITING_FOR_MEASUREMENT if is_queued else waiting))
            await granted.wait()
            call.send(Done(True, self._publisher.status_for(session)))
            resume = (await _finish_or_silence(call)).resume
        finally:
            scheduler.end_measurement(measurement, resume)


async def _finish_or_silence(call: Call) -> protocol.Finish:
    """Count heartbeats and not seconds, so that a computer that slept has missed none."""
    missed = 0

    def hear() -> None:
        nonlocal missed
        missed = 0

    call.on_heartbeat = hear
    while not call.finished.done():
        await asyncio.wait([call.finished], timeout=protocol.HEARTBEAT_S)
        missed += 1
        if missed > _MISSED_HEARTBEATS:
            message = "The measurement was suspended for too long, so models were loaded again."
            raise FitroomError("measurement_lost", message)
    return call.finished.result()
