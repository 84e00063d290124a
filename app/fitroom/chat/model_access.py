"""Which model answers a chat, and the wait until it can."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from fitroom.chat.conversation import Conversation, ModelChoice
from fitroom.chat.target import ChatTarget, server_sampling, target_of
from fitroom.chat.wording import model_title
from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.server import Phase
from fitroom.core.task import Progress, Task
from fitroom.launch.leases import WAITING
from fitroom.launch.pool import Pool
from fitroom.launch.request import Request

_POLL_S = 0.05


class StartFailed(FitroomError):
    """A model was started for an answer, and did not come up. Its fix is the server's."""

    def __init__(self, cause: FitroomError) -> None:
        super().__init__(cause.code, cause.message, cause.fix, cause.detail)


class ModelAccess:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._lock = threading.Lock()
        self._answering = 0  # with the running model
        self._starting = False
        self._latest_at_opening: Request | None = None
        self._ran_with: dict[str, Request] = {}  # by ref, so that a model comes back as it was

    @property
    def target(self) -> ChatTarget | None:
        return target_of(self._pool.server.state.value)

    @property
    def running(self) -> ModelChoice | None:
        """The model that answers, or is being loaded."""
        state = self._pool.server.state.value
        request = self._pool.started
        if not (state.launch and request) or state.phase in (Phase.STOPPED, Phase.FAILED):
            return None
        model = state.launch.model
        title = model_title(model.name, model.quant).strip()
        return ModelChoice(model.ref, title, request.profile, request.engine)

    def note_opening(self) -> None:
        self._latest_at_opening = self._pool.latest

    def wanted_by(self, chat: Conversation) -> ModelChoice | None:
        """Its own model, unless the user has run another since opening it. None is any."""
        own = chat.options.model
        latest = self._pool.latest
        is_coming = own and latest in self._pool.pending.value and latest and latest.ref == own.ref
        return own if latest is self._latest_at_opening or is_coming else None

    def is_running(self, choice: ModelChoice) -> bool:
        now = self.running
        return now is not None and now.ref == choice.ref and choice.profile in (None, now.profile)

    def request_for(self, choice: ModelChoice) -> Request:
        earlier = self._ran_with.get(choice.ref) or self._pool.last_request()
        if earlier and earlier.ref == choice.ref and choice.profile in (None, earlier.profile):
            return earlier
        return Request(
            choice.ref, {"engine": choice.engine} if choice.engine else {}, choice.profile
        )

    def load(self, choice: ModelChoice, task: Task) -> None:
        self.note_opening()  # the chat's own choice is now the latest word
        with self.using(choice, task):
            pass

    @contextmanager
    def using(self, wanted: ModelChoice | None, task: Task) -> Iterator[ChatTarget]:
        """No other chat's model takes its place until the block ends."""
        target = self._wait(wanted, task)
        try:
            yield replace(target, sampling=server_sampling(target.endpoint, task.cancel))
        finally:
            with self._lock:
                self._answering -= 1

    def _wait(self, wanted: ModelChoice | None, task: Task) -> ChatTarget:
        pool = self._pool
        has_waited = False
        has_started = False
        while True:
            with self._lock:
                is_coming = self._starting or bool(pool.pending.value)  # first: it ends last
                state = pool.server.state.value
                fits = wanted is None or self.is_running(wanted)
                is_down = state.phase in (Phase.STOPPED, Phase.FAILED)
                is_local = state.launch and state.launch.engine.traits.runs_here
                is_measuring = is_local and not is_down and pool.is_measuring()
                target = None if is_measuring or self._starting else target_of(state)
                if target and (fits or has_started):
                    self._answering += 1
                    return target
                if is_down and has_waited and not is_coming:  # which is told elsewhere
                    raise FitroomError("stopped", "No model is running.")
                starts = not (is_coming or self._answering) and (is_down or target is not None)
                self._starting |= starts
            if starts:
                self._start(wanted, task)
                has_started = True
                continue
            if is_measuring or (self._answering and not fits):
                task.report(Progress(WAITING if is_measuring else "Waiting for another answer"))
            has_waited = True
            task.cancel.sleep(_POLL_S)

    def _start(self, wanted: ModelChoice | None, task: Task) -> None:
        try:
            request = self.request_for(wanted) if wanted else self._pool.last_request()
            if request is None:
                message = "Your message is saved. Run a model to have it answered."
                raise FitroomError("no_model", message)
            leaving = self.running
            if leaving and self._pool.started:
                self._ran_with[leaving.ref] = replace(self._pool.started, ref=leaving.ref)
            self._pool.run(request, task)
        except FitroomError as error:
            is_told = isinstance(error, Cancelled) or error.code == "no_model"
            raise error if is_told else StartFailed(error) from None
        finally:
            self._starting = False
