"""Which model answers a chat, and the wait until it can."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace

from fitroom.chat.conversation import Conversation, ModelChoice
from fitroom.chat.target import ChatTarget, server_sampling, target_of
from fitroom.chat.wording import model_title
from fitroom.client.client import Client
from fitroom.client.matching import preference
from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.task import Task
from fitroom.launch.request import Request
from fitroom.service.protocol import LoadedModel, Purpose

_POLL_S = 0.05


class StartFailed(FitroomError):
    """A model was started for an answer, and did not come up. Its fix is the server's."""

    def __init__(self, cause: FitroomError) -> None:
        super().__init__(cause.code, cause.message, cause.fix, cause.detail)


class ModelAccess:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._latest_at_opening: Request | None = None

    @property
    def target(self) -> ChatTarget | None:
        return target_of(self._client.state.value)

    @property
    def running(self) -> ModelChoice | None:
        """Return the chosen model, if it answers or is being loaded."""
        model = self._client.find(None)
        return _choice_of(model) if model else None

    def note_opening(self) -> None:
        self._latest_at_opening = self._client.latest

    def wanted_by(self, chat: Conversation) -> ModelChoice | None:
        """Return the chat's saved model, or None to use the chosen one.

        A model that the user has run since opening the chat outranks the saved one.
        """
        own = chat.options.model
        is_unchanged = self._client.latest is self._latest_at_opening
        return own if is_unchanged or self._is_coming(own) else None

    def is_running(self, choice: ModelChoice) -> bool:
        now = self.running
        return now is not None and now.ref == choice.ref and choice.profile in (None, now.profile)

    def request_for(self, choice: ModelChoice) -> Request:
        """Return the request for a model, with the options that it last ran with."""
        known = sorted(self._client.status.value.models, key=preference, reverse=True)
        for earlier in (*(x.request for x in known if x.is_shared), self._client.last_request()):
            if earlier and earlier.ref == choice.ref and choice.profile in (None, earlier.profile):
                return earlier
        options = {"engine": choice.engine} if choice.engine else {}
        return Request(choice.ref, options, choice.profile)

    def load(self, choice: ModelChoice, task: Task) -> None:
        """Make a model the chosen one. If it is loaded, it stays as it is."""
        self._client.listen_if_possible(task)
        self._client.load(self.request_for(choice), task, Purpose.RUN)

    @contextmanager
    def using(
        self, wanted: ModelChoice | None, task: Task
    ) -> Iterator[tuple[ChatTarget, ModelChoice]]:
        """Hold a model for one whole answer, and give the name to store that answer under."""
        self._wait_for_own_launch(wanted, task)
        if wanted is None and self._client.last_request() is None:
            raise FitroomError(
                "no_model", "Your message is saved. Run a model to have it answered."
            )
        with ExitStack() as stack:
            try:
                model = stack.enter_context(self._hold(wanted, task))
            except Cancelled:
                raise
            except FitroomError as error:
                raise StartFailed(error) from None
            target = target_of(model.state)
            assert target is not None
            sampling = server_sampling(target.endpoint, task.cancel)
            yield replace(target, sampling=sampling), _choice_of(model)

    def _hold(self, wanted: ModelChoice | None, task: Task) -> AbstractContextManager[LoadedModel]:
        client = self._client
        client.listen_if_possible(task)
        if wanted is None:
            return client.hold(None, task, Purpose.CHAT)
        if self.is_running(wanted):
            return client.hold(client.shown, task, Purpose.CHAT)
        return client.hold(self.request_for(wanted), task, Purpose.RUN)

    def _is_coming(self, choice: ModelChoice | None) -> bool:
        pending = self._client.pending.value
        return choice is not None and any(request.ref == choice.ref for request in pending)

    def _wait_for_own_launch(self, wanted: ModelChoice | None, task: Task) -> None:
        """Wait while this window downloads or loads the model that is to answer."""
        has_waited = False
        while self._is_coming(wanted) or (self._client.pending.value and self.target is None):
            has_waited = True
            task.cancel.sleep(_POLL_S)
        if has_waited and self.running is None:  # The launch has already shown why.
            raise FitroomError("stopped", "No model is running.")


def _choice_of(model: LoadedModel) -> ModelChoice:
    file = model.launch.model
    title = model_title(file.name, file.quant).strip()
    return ModelChoice(file.ref, title, model.request.profile, model.request.engine)
