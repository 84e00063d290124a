"""Writes one answer: from the request, through any calls of tools, to the message it becomes."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from fitroom.chat.calling import MAX_ROUNDS, Tools, too_many_rounds
from fitroom.chat.conversation import Conversation, Ending, Message, Stats, last_question
from fitroom.chat.loops import LoopWatch
from fitroom.chat.prompt import prompt_tokens, wire_messages
from fitroom.chat.sampling import advanced_fields, sampling_for
from fitroom.chat.target import ChatTarget
from fitroom.core.cancel import Cancel
from fitroom.core.errors import FitroomError
from fitroom.core.measurement import Timings
from fitroom.core.task import Progress
from fitroom.net.chat_api.refusals import ContextFull
from fitroom.net.chat_api.request import ToolCall, dialect_of
from fitroom.net.chat_api.stream import ChatRequest, Delta, Written, stream_chat

_GO_ON = "Continue exactly where you stopped. Do not repeat anything."
_LAST_TOKENS = 24  # with drafting, the engine stops a little short of the context's end
_NO_TOOLS = Tools()


@dataclass(frozen=True, slots=True)
class Live:
    """An answer as it stands."""

    message: Message
    progress: Progress | None = None  # before the first token
    looping: bool = False


def write_answer(
    chat: Conversation,
    answer: Message,
    target: ChatTarget,
    cancel: Cancel,
    tools: Tools = _NO_TOOLS,
) -> Generator[Live, None, None]:
    """Write `answer`, or go on with it where it has text. The last value has its ending."""
    sent = chat.sent(chat.branch_to(answer.parent_id))
    for _ in range(MAX_ROUNDS):
        request = replace(
            _request(chat, sent, answer, target), tools=[t.wire for t in tools.offered]
        )
        builder = AnswerBuilder(answer, target, chat.left_out)
        delta = Delta()
        with closing(stream_chat(target.endpoint, request, cancel)) as deltas:
            for delta in deltas:
                yield (live := builder.write(delta))
        used = (delta.timings.prompt_tokens or 0) + delta.timings.tokens
        context = target.context
        if delta.finish_reason == "length" and context and used >= context - _LAST_TOKENS:
            raise ContextFull(used, context)
        if not delta.calls:
            return
        for answer in _with_results(live.message, delta.calls, tools, context, cancel):
            yield Live(answer)
    raise too_many_rounds()


def _with_results(
    answer: Message, calls: Sequence[ToolCall], tools: Tools, context: int | None, cancel: Cancel
) -> Iterator[Message]:
    if answer.last_round[0].strip():
        answer = replace(answer, content=answer.content.rstrip() + "\n\n")
    number = answer.calls[-1].round + 1 if answer.calls else 0
    for call in calls:
        earlier = answer.calls
        written = len(answer.content)
        thought = len(answer.reasoning)
        placed = replace(call, round=number, content_at=written, reasoning_at=thought)
        for state in tools.carry_out(placed, context, cancel):
            yield (answer := replace(answer, calls=(*earlier, state)))


def _request(
    chat: Conversation, sent: Sequence[Message], answer: Message, target: ChatTarget
) -> ChatRequest:
    options = chat.options
    resume = dialect_of(target.endpoint).resume
    question = sent[last_question(sent) :][:1]
    if target.lacks_projector and any(message.has_image for message in question):
        raise FitroomError("needs_vision", f"{target.model} was started without its projector.")
    # Ollama would drop the oldest turns without a word.
    estimate = prompt_tokens(options.system_prompt, [*sent, answer] if answer.calls else sent)
    if target.endpoint.dialect == "ollama" and target.context and estimate > target.context:
        raise ContextFull(estimate, target.context)
    messages = wire_messages(options.system_prompt, [*sent, answer], target.sees)
    request = ChatRequest(
        messages,
        sampling_for(options, target.advice, target.sampling),
        options.thinking,
        options.max_tokens,
        advanced_fields(target.endpoint, options),
    )
    content, reasoning = answer.last_round
    if not (content or reasoning):
        return request
    if resume is not None:
        return replace(request, thinking=not content, extra={**request.extra, **resume})
    if not content:
        return replace(request, messages=messages[:-1])
    asked = ({"role": "assistant", "content": content}, {"role": "user", "content": _GO_ON})
    return replace(request, messages=[*messages[:-1], *asked], thinking=False)


class AnswerBuilder:
    def __init__(self, start: Message, target: ChatTarget, left_out: int) -> None:
        self._start = start
        self._target = target
        self._left_out = left_out
        self._before = start.stats or Stats()
        self._written = written = Written(*start.last_round)
        self._earlier_content = start.content.removesuffix(written.content)
        self._earlier_reasoning = start.reasoning.removesuffix(written.reasoning)
        self._loops = LoopWatch()
        self._first_token_at: float | None = None
        self._thinking_s = self._before.thinking_s

    def write(self, delta: Delta) -> Live:
        written = self._written
        start = self._start
        written.add(delta)
        if delta.content or delta.reasoning or delta.was_thinking:
            now = time.monotonic()
            self._first_token_at = self._first_token_at or now
            if delta.reasoning or delta.was_thinking:
                self._thinking_s = (self._before.thinking_s or 0) + now - self._first_token_at
        ending = Ending.WRITING
        if delta.finish_reason is not None and not delta.calls:
            ending = Ending.LENGTH if delta.finish_reason == "length" else Ending.COMPLETE
        target = self._target
        timings = self._with_earlier_part(delta.timings)
        message = replace(
            start,
            content=self._earlier_content + written.content,
            reasoning=self._earlier_reasoning + written.reasoning,
            ending=ending,
            stats=Stats(target.model, target.quant, timings, self._thinking_s, self._left_out),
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
