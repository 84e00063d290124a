"""What a chat needs to know of the model that is running."""

import os
from dataclasses import dataclass, replace

import msgspec

from fitroom.chat.client import posted
from fitroom.chat.conversation import Attachment
from fitroom.chat.presets import Advice
from fitroom.chat.request import Json, dialect_of
from fitroom.domain.cancel import Cancel
from fitroom.domain.errors import Cancelled, FitroomError
from fitroom.domain.plan import Verdict
from fitroom.domain.server import Endpoint, ServerState


@dataclass(frozen=True)
class ChatTarget:
    endpoint: Endpoint
    model: str
    quant: str
    context: int | None
    advice: Advice = ()
    sees: bool = False  # images can be sent now
    could_see: bool = False  # after a restart with its projector
    resizable: bool = False  # Fitroom plans its memory, and so can offer a longer context
    fills_processor: bool = False  # any time that the window takes is lost to the engine

    @property
    def lacks_projector(self) -> bool:
        return self.could_see and not self.sees


def target_of(state: ServerState) -> ChatTarget | None:
    if state.endpoint is None or state.launch is None:
        return None
    model, plan, traits = state.launch.model, state.launch.plan, state.launch.engine.traits
    planned, threads = traits.tunable, plan.options.threads or 0
    on_processor = plan.verdict is not Verdict.GPU
    return ChatTarget(
        state.endpoint,
        model.name,
        model.quant,
        plan.context or None,
        model.sampling,
        sees=plan.vision or traits.checks_images,
        could_see=planned and model.projector is not None,
        resizable=planned,
        fills_processor=planned and on_processor and threads >= (os.cpu_count() or 1),
    )


def with_counted_tokens(target: ChatTarget, attachment: Attachment, cancel: Cancel) -> Attachment:
    """Only llama.cpp lends its tokenizer. Elsewhere, and for an image, the estimate stays."""
    if target.endpoint.dialect != "llama.cpp" or attachment.is_image:
        return attachment
    reply = _asked(target.endpoint, "/tokenize", {"content": attachment.data.decode()}, cancel)
    if not isinstance(tokens := reply.get("tokens"), list):
        return attachment
    return replace(attachment, tokens=len(tokens), counted=True)


def can_switch_thinking(endpoint: Endpoint, cancel: Cancel) -> bool:
    """False only where the Think switch is known to change nothing."""
    switch = dialect_of(endpoint).thinking
    if endpoint.dialect != "llama.cpp":
        return switch(True) != switch(False)
    question = {"messages": [{"role": "user", "content": "Hello"}]}
    on, off = (
        _asked(endpoint, "/apply-template", {**question, **switch(thinking)}, cancel).get("prompt")
        for thinking in (True, False)
    )
    return on is None or on != off


def _asked(endpoint: Endpoint, route: str, body: Json, cancel: Cancel) -> Json:
    """Empty where the server will not say: a chat can do without these."""
    try:
        with posted(endpoint, route, body, cancel) as response:
            return msgspec.json.decode(response.content, type=dict[str, object])
    except Cancelled:
        raise
    except (FitroomError, ValueError):
        return {}
