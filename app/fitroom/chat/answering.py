"""Writes one answer: from the request to the message that it becomes."""

import time
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from fitroom.chat.client import ChatRequest, Delta, Written, stream_chat
from fitroom.chat.conversation import Conversation, Ending, Message, Stats, last_question
from fitroom.chat.loops import LoopWatch
from fitroom.chat.presets import sampling_for
from fitroom.chat.prompt import prompt_tokens, wire_messages
from fitroom.chat.refusals import ContextFull
from fitroom.chat.request import dialect_of
from fitroom.chat.target import ChatTarget
from fitroom.domain.cancel import Cancel
from fitroom.domain.errors import FitroomError
from fitroom.domain.measurement import Timings
from fitroom.domain.task import Progress

_GO_ON = "Continue exactly where you stopped. Do not repeat anything."
_LAST_TOKENS = 24  # with drafting, the engine stops a little short of the context's end


@dataclass(frozen=True, slots=True)
class Live:
    """An answer as it stands."""

    message: Message
    progress: Progress | None = None  # before the first token
    looping: bool = False


def write_answer(
    chat: Conversation, answer: Message, target: ChatTarget, cancel: Cancel
) -> Generator[Live, None, None]:
    """Write `answer`, or go on with it where it has text. The last value has its ending."""
    branch = chat.branch_to(answer.parent_id)
    request = _request(chat, chat.sent(branch), answer, target)
    builder, delta = AnswerBuilder(answer, target, chat.left_out), Delta()
    with closing(stream_chat(target.endpoint, request, cancel)) as deltas:
        for delta in deltas:
            yield builder.write(delta)
    used = (delta.timings.prompt_tokens or 0) + delta.timings.tokens
    if delta.finish_reason == "length" and target.context and used >= target.context - _LAST_TOKENS:
        raise ContextFull(used, target.context)


def _request(
    chat: Conversation, sent: Sequence[Message], answer: Message, target: ChatTarget
) -> ChatRequest:
    options, resume = chat.options, dialect_of(target.endpoint).resume
    question = sent[last_question(sent) :][:1]
    if target.lacks_projector and any(message.has_image for message in question):
        raise FitroomError("needs_vision", f"{target.model} was started without its projector.")
    # Ollama would drop the oldest turns without a word.
    estimate = prompt_tokens(options.system_prompt, sent)
    if target.endpoint.dialect == "ollama" and target.context and estimate > target.context:
        raise ContextFull(estimate, target.context)
    request = ChatRequest(
        wire_messages(options.system_prompt, sent, target.sees),
        sampling_for(options, target.advice),
        options.thinking,
        options.max_tokens,
    )
    if resume is not None and (answer.content or answer.reasoning):
        messages = wire_messages(options.system_prompt, [*sent, answer], target.sees)
        return replace(request, messages=messages, thinking=not answer.content, extra=resume)
    if answer.content:
        asked = (
            {"role": "assistant", "content": answer.content},
            {"role": "user", "content": _GO_ON},
        )
        return replace(request, messages=[*request.messages, *asked], thinking=False)
    return request


class AnswerBuilder:
    def __init__(self, start: Message, target: ChatTarget, left_out: int) -> None:
        self._start, self._target, self._left_out = start, target, left_out
        self._before = start.stats or Stats()
        self._written = Written(start.content, start.reasoning)
        self._loops = LoopWatch()
        self._first_token_at: float | None = None
        self._thinking_s = self._before.thinking_s

    def write(self, delta: Delta) -> Live:
        written, start = self._written, self._start
        written.add(delta)
        if delta.content or delta.reasoning or delta.was_thinking:
            now = time.monotonic()
            self._first_token_at = self._first_token_at or now
            if delta.reasoning or delta.was_thinking:
                self._thinking_s = (self._before.thinking_s or 0) + now - self._first_token_at
        ending = Ending.WRITING
        if delta.finish_reason is not None:
            ending = Ending.LENGTH if delta.finish_reason == "length" else Ending.COMPLETE
        target, timings = self._target, self._with_earlier_part(delta.timings)
        stats = Stats(target.model, target.quant, timings, self._thinking_s, self._left_out)
        message = replace(
            start, content=written.content, reasoning=written.reasoning, ending=ending, stats=stats
        )
        looping = self._loops.looping(written.content or written.reasoning)
        return Live(message, delta.progress, looping)

    def _with_earlier_part(self, timings: Timings) -> Timings:
        before = self._before.timings
        if not before.tokens:
            return timings
        return replace(
            before,
            tokens=before.tokens + timings.tokens,
            decode_tps=timings.decode_tps or before.decode_tps,
            draft_tokens=before.draft_tokens + timings.draft_tokens,
            draft_accepted=before.draft_accepted + timings.draft_accepted,
        )
