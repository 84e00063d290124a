"""Turns what clients and requests name into the scheduler's models, and waits for them.

Everything here runs on the event loop. Only a user's own command changes what `fitroom` means.
"""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Protocol, cast

from fitroom.core.caller import Caller
from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.gauges import Alert
from fitroom.core.model import Model
from fitroom.core.options import GivenOptions
from fitroom.core.plan import Verdict
from fitroom.engines.llama_cpp.identity import TRAITS
from fitroom.launch.prepare import Fetched
from fitroom.launch.request import Request
from fitroom.launch.server_settings import Overrides, ServerSettings
from fitroom.service.model_names import ModelNames, NamedModel
from fitroom.service.protocol import Purpose
from fitroom.service.runner import EngineRunner, Listener
from fitroom.service.scheduler import QueuedRequest, Scheduler, Stage
from fitroom.service.sessions import Selection, ServedModel, Session
from fitroom.service.threads import in_own_thread
from fitroom.storage.workspace import Workspace

Granted = QueuedRequest[EngineRunner]
_THRASH_SWAPS = 4
_THRASH_S = 600


class Owner(Protocol):
    """A session or a port. A model stays loaded for as long as it has one."""

    @property
    def overrides(self) -> Overrides: ...


class ServedModels:
    def __init__(self, workspace: Workspace, on_change: Callable[[], object]) -> None:
        self.scheduler: Scheduler[EngineRunner] = Scheduler(time.monotonic, self.note_change)
        self.names = ModelNames(workspace)
        self.settings = ServerSettings()  # As they were when a client last listened or loaded.
        self.selection = Selection()
        self.all: dict[str, ServedModel] = {}  # By key, with the oldest first.
        self._workspace = workspace
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._as_run: dict[str, ServedModel] = {}  # By id. A model comes back as the user ran it.
        self._selections = [self.selection]
        self._switches: list[tuple[ServedModel, Selection | None]] = []
        self._swaps: deque[tuple[float, str]] = deque(maxlen=_THRASH_SWAPS)
        self._changed = asyncio.Event()
        self._is_change_noted = False
        self._timer: asyncio.TimerHandle | None = None

    # What the user asks for.

    def model_for(
        self, model_id: str, fetched: Fetched, caller: Caller, purpose: Purpose, restarts: bool
    ) -> ServedModel:
        """Return the model with these options, which is a new one unless it is known already."""
        same = [each for each in self._with_id(model_id) if each.is_same_start(fetched, caller)]
        model = max(same, key=lambda each: each.is_up, default=None)
        is_improved = purpose is Purpose.RUN and model is not None and _was_crowded_out(model)
        if model and model.is_up and not (restarts or is_improved):
            model.runner.fetched = fetched
            return model
        earlier = self._as_run.get(model_id)
        if restarts and earlier:
            caller = earlier.runner.caller  # A restart from the window keeps a terminal's set-up.
        return self._add(model_id, fetched, caller)

    @asynccontextmanager
    async def using(
        self, model: ServedModel, session: Session, purpose: Purpose, listener: Listener
    ) -> AsyncIterator[Granted]:
        """Load a model for a client, and keep it for the block. The client then owns it."""
        selection = session.selection
        replaces_others = purpose in (Purpose.RUN, Purpose.RESTART)
        chooses = purpose is Purpose.RUN or (purpose is not Purpose.ASK and selection.is_free)
        superseded = self._older_starts(model, selection) if replaces_others else []
        chooses = chooses or selection.chosen in superseded
        replaced = self._replaced_by(model, session) if purpose is Purpose.RUN else []
        is_switch = bool(superseded) or (chooses and selection.chosen is not model)
        if not model.is_up:
            model.runner.overrides = session.overrides
        decided = asyncio.Event()
        request = QueuedRequest(model, decided.set, None, replaced, superseded, is_by_user=True)
        try:
            with (
                self._switching(model, selection if chooses else None, is_switch),
                _listening(model, listener),
            ):
                self.scheduler.request(request)
                await decided.wait()
                if request.error:
                    raise request.error
                model.owners.add(session)
                self._take_over(model, replaced, superseded)
                if purpose is not Purpose.ASK:
                    self._share(model, insists=replaces_others or chooses)
                if chooses and model in selection.attempts:  # A later choice has not beaten it.
                    del selection.attempts[: selection.attempts.index(model)]
                    if selection.chosen is not model or selection.chooser is None:
                        selection.chooser = session if purpose is Purpose.RUN else None
                    selection.chosen = model
            yield request
        finally:
            self.scheduler.finish(request)

    def expect(self, selection: Selection, model_id: str, fetched: Fetched, caller: Caller) -> None:
        """Let `fitroom` mean a model that is about to be run, unless it means another already."""
        if selection.chosen is None:
            selection.chosen = self.model_for(model_id, fetched, caller, Purpose.RUN, False)
            selection.chosen.is_shared = True

    def unload(self, model: ServedModel) -> None:
        model.is_asleep = False
        self.scheduler.unload(model)

    def new_selection(self) -> Selection:
        self._selections.append(Selection())
        return self._selections[-1]

    def drop_selection(self, selection: Selection) -> None:
        if selection is not self.selection and selection in self._selections:
            self._selections.remove(selection)

    async def read_settings(self) -> None:
        self.settings = await in_own_thread(partial(self._workspace.settings.read, ServerSettings))
        self.note_change()

    # What requests ask for.

    async def chosen(self, selection: Selection) -> ServedModel | None:
        """Return the chosen model, once a change of it that is under way has ended."""
        await self.until(lambda: all(other is not selection for _, other in self._switches))
        return selection.chosen

    async def settled(self, model_id: str) -> None:
        """Wait while the user starts this model anew, so that the old start is not loaded again."""
        await self.until(lambda: all(model.id != model_id for model, _ in self._switches))

    async def for_request(
        self, model_id: str | None, selection: Selection, options: GivenOptions, caller: Caller
    ) -> ServedModel:
        """Return the model that answers to this id. None stands for `fitroom`."""
        if model_id is None:
            return await self.chosen(selection) or await self._default(selection, options, caller)
        has_choice = selection.chosen is not None or await self._has_default(model_id)
        await self.settled(model_id)
        known = self.known(model_id, selection)
        named = self.names.get(model_id)
        if known and (
            known.is_up or known is selection.chosen or known is self._as_run.get(model_id)
        ):
            return known
        if named is None:
            raise FitroomError("model_not_found", f"{model_id} is no longer on this computer.")
        model = self._on_request(named, Request(named.model.ref, options), caller)
        if not has_choice and selection.chosen is None and not named.embeds:
            selection.chosen = model  # The user has never chosen one, so this moves nothing.
        return model

    def known(self, model_id: str | None, selection: Selection) -> ServedModel | None:
        """Return the model that answers to this id, if it has been loaded before."""
        chosen = selection.chosen
        if model_id is None or (chosen and chosen.id == model_id and not chosen.has_own_address):
            return chosen
        shared = (each for each in self._with_id(model_id) if each.is_shared and each.is_up)
        return self._as_run.get(model_id) or next(shared, None)

    @asynccontextmanager
    async def granted(
        self, model: ServedModel, owner: Owner | None = None, parent: Granted | None = None
    ) -> AsyncIterator[Granted]:
        """Wait until the model is ready, and keep it so for the block."""
        decided = asyncio.Event()
        request = QueuedRequest(model, decided.set, parent)
        self.all.setdefault(model.key, model)
        if owner and not model.is_up:
            model.runner.overrides = owner.overrides
        try:
            self.scheduler.request(request, owner)
            await decided.wait()
            if isinstance(request.error, Cancelled):
                raise FitroomError("unavailable", "The model was unloaded before it could answer.")
            if request.error:
                raise request.error
            yield request
        finally:
            self.scheduler.finish(request)

    # The state, and news of it.

    def alerts(self) -> tuple[Alert, ...]:
        recent = [name for at, name in self._swaps if time.monotonic() - at < _THRASH_S]
        if len(recent) < _THRASH_SWAPS or len(set(recent)) == len(recent):
            return ()
        text = (
            f"Programs keep asking in turn for {' and '.join(sorted(set(recent)))}, which do not "
            "fit together, so their requests wait for loads. Give them one model, or pin one."
        )
        return (Alert("thrashing", text),)

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    def note_change(self) -> None:
        if not self._is_change_noted:
            self._is_change_noted = True
            self._loop.call_soon(self._after_change)

    def _after_change(self) -> None:
        self._is_change_noted = False
        for model in list(self.all.values()):
            self._follow_owners(model)
            self._follow_sleep(model)
            model.has_been_ready |= model.stage is Stage.READY
            if self._is_forgotten(model):
                self.scheduler.forget(model)
                del self.all[model.key]
        if self._timer:
            self._timer.cancel()
        deadline = self.scheduler.next_deadline()
        if deadline is not None:
            self._timer = self._loop.call_later(deadline - time.monotonic(), self.scheduler.tick)
        self._changed.set()
        self._changed = asyncio.Event()
        self._on_change()

    def _follow_owners(self, model: ServedModel) -> None:
        """Apply the options of one run, such as --sleep, for as long as that client is there."""
        given = [cast(Owner, owner).overrides for owner in model.owners]
        if given:
            settings = {key: value for each in given for key, value in each.settings.items()}
            consent = any(each.consent for each in given)
            model.runner.overrides = Overrides(None, settings, consent)
        sleep_s = model.runner.overrides.settings.get("sleep_seconds", self.settings.sleep_seconds)
        model.sleep_s = 0 if model.has_own_address else sleep_s

    def _follow_sleep(self, model: ServedModel) -> None:
        is_dozing = model.stage is Stage.STOPPING and model.stage_when_stopped is Stage.SLEEPING
        if model.stage is Stage.SLEEPING or is_dozing:
            model.is_asleep = True
        elif model.stage is Stage.READY or not self.scheduler.waiting(model):
            model.is_asleep = False

    def _is_forgotten(self, model: ServedModel) -> bool:
        if model.is_up or model.holds or self.scheduler.waiting(model):
            return False
        if self.scheduler.granted(model):
            return False
        if any(model in (each.chosen, each.failed, *each.attempts) for each in self._selections):
            return False
        if self._as_run.get(model.id) is model or (model.failure and model.owners):
            return False
        model.owners.clear()
        return True

    # The steps of a load.

    def _with_id(self, model_id: str) -> list[ServedModel]:
        return [each for each in self.all.values() if each.id == model_id and not each.successor]

    def _add(self, model_id: str, fetched: Fetched, caller: Caller) -> ServedModel:
        key = secrets.token_hex(8)  # A client may still have the keys of an earlier service.
        runner = EngineRunner(
            self._workspace,
            self.scheduler,
            key,
            model_id,
            fetched,
            caller,
            self.note_change,
            lambda name: self._swaps.append((time.monotonic(), name)),
        )
        self.all[key] = ServedModel(key, runner, fetched.takes_memory)
        return self.all[key]

    def _is_chosen_elsewhere(self, model: ServedModel, selection: Selection) -> bool:
        return any(each.chosen is model for each in self._selections if each is not selection)

    def _older_starts(self, model: ServedModel, selection: Selection) -> list[ServedModel]:
        """Return the other starts of this model, but for one that another `serve` has chosen."""
        return [
            other
            for other in self._with_id(model.id)
            if other is not model
            and other.is_shared
            and not self._is_chosen_elsewhere(other, selection)
        ]

    def _replaced_by(self, model: ServedModel, session: Session) -> list[ServedModel]:
        """Return the chosen model, if the user's Run is to take its place even where both fit."""
        selection = session.selection
        chosen = selection.chosen
        if chosen is None or chosen is model or model.has_engine:
            return []
        users = [each for each in chosen.owners if isinstance(each, Session)]
        is_a_chat_s = selection.chooser is None and any(each is not session for each in users)
        return [] if is_a_chat_s or self._is_chosen_elsewhere(chosen, selection) else [chosen]

    @contextmanager
    def _switching(
        self, model: ServedModel, selection: Selection | None, is_switch: bool
    ) -> Iterator[None]:
        switch = (model, selection)
        if selection:
            selection.attempts.append(model)
            selection.failed = None
        if is_switch:
            self._switches.append(switch)
        try:
            yield
        finally:
            if selection and model in selection.attempts:
                selection.attempts.remove(model)
                selection.failed = model if model.failure else None
            if is_switch:
                self._switches.remove(switch)
            self.note_change()

    def _take_over(
        self, model: ServedModel, replaced: Sequence[ServedModel], older: Sequence[ServedModel]
    ) -> None:
        for old in older:
            if not old.successor and old is not model.latest:
                old.successor = model
                self.scheduler.supersede(old, model)
        # Those that hold no memory, or beside which this one needs none, have not made way yet.
        for old in (*replaced, *older):
            has_come_back = self.scheduler.waiting(old) or old.start_number > model.start_number
            if old.successor or not (old.keep_loaded or has_come_back):
                self.unload(old)

    def _share(self, model: ServedModel, insists: bool) -> None:
        """Let requests reach a model that the user has loaded, unless its id is in use."""
        launch = model.launch
        assert launch is not None
        in_use = any(each.is_shared and each.is_up for each in self._with_id(model.id))
        if in_use and not (insists or model.is_shared):
            return
        model.is_shared = True
        if not model.has_own_address:
            self._as_run[model.id] = model
            embeds = launch.shape is not None and launch.shape.purpose == "embedding"
            self.names.remember(NamedModel(model.id, launch.model, embeds))

    async def _default(
        self, selection: Selection, options: GivenOptions, caller: Caller
    ) -> ServedModel:
        named, last = await in_own_thread(self.names.default)
        if await self.chosen(selection) is None:
            request = replace(last, ref=named.model.ref, options={**last.options, **options})
            known = self.known(named.id, selection)
            selection.chosen = known or self._on_request(named, request, caller)
        assert selection.chosen is not None
        return selection.chosen

    async def _has_default(self, model_id: str) -> bool:
        """Return whether `fitroom` means another model already, because that one ran last."""
        if any(each.is_up for each in self._with_id(model_id)):
            return True
        return await in_own_thread(self.names.has_last_run)

    def _on_request(self, named: NamedModel, request: Request, caller: Caller) -> ServedModel:
        fetched = Fetched(request, _without_absent_files(named.model), self._usual_engine(), TRAITS)
        same = (each for each in self._with_id(named.id) if each.is_same_start(fetched, caller))
        model = next(same, None) or self._add(named.id, fetched, caller)
        model.is_shared = True
        return model

    def _usual_engine(self) -> str | None:
        """A build of llama.cpp that the user has named also runs what requests load."""
        launches = (each.launch for each in reversed(self._as_run.values()))
        return next((x.engine.name for x in launches if x and x.engine.traits.tunable), None)


@contextmanager
def _listening(model: ServedModel, listener: Listener) -> Iterator[None]:
    model.runner.listeners.append(listener)
    try:
        yield
    finally:
        model.runner.listeners.remove(listener)


def _was_crowded_out(model: ServedModel) -> bool:
    """Return whether a request loaded it on the processor, because other models had the GPU."""
    launch = model.launch
    if launch is None or model.runner.fetched.resolved:
        return False
    return bool(launch.machine.gpus) and launch.plan.verdict is Verdict.CPU


def _without_absent_files(model: Model) -> Model:
    """Nothing is downloaded for a request, so it runs without a companion that is not here."""
    projector = model.projector if model.projector and model.projector.path else None
    mtp_head = model.mtp_head if model.mtp_head and model.mtp_head.path else None
    return replace(model, projector=projector, mtp_head=mtp_head)
