"""What a chat needs to know of the model that is running."""

import os
from dataclasses import dataclass, replace

import msgspec

from fitroom.chat.client import posted
from fitroom.chat.conversation import Attachment
from fitroom.chat.presets import Advice
from fitroom.domain.cancel import Cancel
from fitroom.domain.engine import Kind
from fitroom.domain.errors import Cancelled, FitroomError
from fitroom.domain.plan import Verdict
from fitroom.domain.server import Endpoint, ServerState


@dataclass(frozen=True)
class Seat:
    endpoint: Endpoint
    model: str
    quant: str
    context: int | None
    advice: Advice = ()
    sees: bool = False  # images can be sent now
    could_see: bool = False  # after a restart with its projector
    resizable: bool = False  # Fitroom plans its memory, and so can offer a longer context
    fills_processor: bool = False  # any time that the window takes is lost to the engine


def seat_of(state: ServerState) -> Seat | None:
    if state.endpoint is None or state.launch is None:
        return None
    model, plan, kind = state.launch.model, state.launch.plan, state.launch.engine.kind
    planned = kind is Kind.LLAMA_CPP
    on_processor = plan.verdict is not Verdict.GPU
    return Seat(
        state.endpoint,
        model.name,
        model.quant,
        plan.context or None,
        model.sampling,
        sees=plan.vision or kind in (Kind.REMOTE, Kind.VLLM),  # these refuse it if they cannot
        could_see=planned and model.projector is not None,
        resizable=planned,
        fills_processor=planned and on_processor and plan.threads >= (os.cpu_count() or 1),
    )


def with_counted_tokens(seat: Seat, attachment: Attachment, cancel: Cancel) -> Attachment:
    """Only llama.cpp lends its tokenizer. Elsewhere, and for an image, the estimate stays."""
    if seat.endpoint.dialect != "llama.cpp" or attachment.is_image:
        return attachment
    try:
        body = {"content": attachment.data.decode()}
        with posted(seat.endpoint, "/tokenize", body, cancel) as response:
            tokens = msgspec.json.decode(response.content, type=dict[str, list[int]])["tokens"]
    except Cancelled:
        raise
    except (FitroomError, ValueError, KeyError):
        return attachment
    return replace(attachment, tokens=len(tokens), counted=True)
