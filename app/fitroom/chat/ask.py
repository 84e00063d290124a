"""One question and its answer, from a model that is loaded for it if need be."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from fitroom.chat.calling import MAX_ROUNDS, Tools, round_messages, shown_arguments
from fitroom.chat.conversation import Attachment, Message, Role
from fitroom.chat.prompt import wire_messages
from fitroom.chat.tools.servers import ToolServer
from fitroom.chat.tools.toolbox import Toolbox
from fitroom.chat.wording import call_title
from fitroom.client.client import Client
from fitroom.core.errors import FitroomError
from fitroom.core.loops import LoopWatch
from fitroom.core.measurement import Timings
from fitroom.core.server import Endpoint
from fitroom.core.task import Choice, Question, Task
from fitroom.launch.request import Request
from fitroom.net.chat_api.refusals import ContextFull
from fitroom.net.chat_api.request import CallState, ToolCall
from fitroom.net.chat_api.stream import ChatRequest, Delta, Written, stream_chat
from fitroom.service.protocol import LoadedModel, Purpose

_COUNTER_POLLS = 60
_ENDINGS = {
    "length": "The answer was cut short by --max-tokens or by the end of the context (--ctx).",
    "loop": "The model kept repeating itself, so it was stopped.",
    "tool_calls": f"The model called tools {MAX_ROUNDS} times in a row, so it was stopped.",
}
_ONCE = Choice("once", "Allow once")
_ALWAYS = Choice("always", "Allow for this answer")
_DENY = Choice("deny", "Deny")


@dataclass(frozen=True)
class Query:
    prompt: str
    system: str = ""
    thinking: bool | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    tool_servers: Sequence[ToolServer] = ()
    attachments: tuple[Attachment, ...] = ()


def ask(
    client: Client,
    request: Request,
    query: Query,
    task: Task,
    on_delta: Callable[[Delta], object] = lambda delta: None,
) -> Written:
    servers = {server.name: server for server in query.tool_servers}
    with (
        closing(Toolbox(servers.__getitem__)) as toolbox,
        client.hold(request, task, Purpose.ASK) as model,
    ):
        endpoint = model.state.chat_endpoint
        assert endpoint is not None
        try:
            for each in query.tool_servers:
                task.tell(f"{each.name}: {each.mask.text(each.description)}")
                if each.warning:
                    task.tell(each.warning)
            tools = Tools(toolbox.tools(servers, task), _approver(task))
            asked = replace(_request(request.ref, query), tools=[t.wire for t in tools.offered])
            written = _with_tools(endpoint, asked, tools, model.launch.plan.context, task, on_delta)
        except ContextFull as error:
            message = f"{error.message} Shorten the prompt, or raise --ctx."
            raise FitroomError(error.code, message) from error
        if endpoint.dialect == "vllm" and not model.launch.engine.traits.has_own_address:
            written.timings = _with_counted_drafts(written.timings, client, model, task)
    if written.reasoning and not (written.content or written.calls):
        task.tell("Every token went on thinking. Allow more tokens, or add --no-think.")
    elif written.finish_reason in _ENDINGS:
        task.tell(_ENDINGS[written.finish_reason])
    return written


def _with_counted_drafts(
    timings: Timings, client: Client, model: LoadedModel, task: Task
) -> Timings:
    """vLLM reports drafts only in its counters, which the service reads every second or two."""
    before = model.figures.activity
    for _ in range(_COUNTER_POLLS):
        now = (client.status.value.model(model.key) or model).figures.activity
        if now.answered > before.answered:
            return replace(
                timings,
                draft_tokens=now.draft_tokens - before.draft_tokens,
                draft_accepted=now.draft_accepted - before.draft_accepted,
            )
        task.cancel.sleep(0.05)
    return timings


def _request(ref: str, query: Query) -> ChatRequest:
    question = Message(0, None, Role.USER, query.prompt, attachments=query.attachments)
    request = ChatRequest(
        wire_messages(query.system, [question], sees=True),
        thinking=query.thinking,
        max_tokens=query.max_tokens,
    )
    # The server starts with the publisher's sampling. The starter is a check of the whole chain,
    # so it takes its likeliest word each time: a wrong answer then means a fault, not bad luck.
    temperature = 0.0 if query.temperature is None and ref == "starter" else query.temperature
    return request if temperature is None else replace(request, extra={"temperature": temperature})


def _approver(task: Task) -> Callable[[ToolCall], bool]:
    always: set[str] = set()

    def approve(call: ToolCall) -> bool:
        if call.name in always:
            return True
        text = f"Run {call.name}? Server: {call.server}. Arguments: {shown_arguments(call, 0)}"
        # An Enter that was pressed while the model wrote must not allow a call that nobody saw.
        question = Question("tool_call", text, (_ONCE, _ALWAYS, _DENY), _DENY.key, _DENY.key)
        key = task.ask(question).key
        always.update([call.name] * (key == _ALWAYS.key))
        return key != _DENY.key

    return approve


def _with_tools(
    endpoint: Endpoint,
    request: ChatRequest,
    tools: Tools,
    context: int | None,
    task: Task,
    on_delta: Callable[[Delta], object],
) -> Written:
    whole = Written()
    for number in range(MAX_ROUNDS):
        part = _answer(endpoint, request, task, on_delta)
        timings = replace(part.timings, tokens=whole.timings.tokens + part.timings.tokens)
        content = "\n\n".join(filter(None, (whole.content.strip(), part.content)))
        whole = Written(
            content, whole.reasoning + part.reasoning, timings, part.finish_reason, whole.calls
        )
        if not part.calls:
            return whole
        calls = []
        for asked in part.calls:
            *_, call = tools.carry_out(replace(asked, round=number), context, task.cancel)
            calls.append(call)
            cause = f": {call.result[:300]}" if call.state is CallState.FAILED else "."
            hint = " With no terminal to ask in, only --yes allows a call." * (
                call.state is CallState.DENIED
            )
            task.tell(call_title(call) + cause + hint)
        whole.calls += tuple(calls)
        results = round_messages(part.content, part.reasoning, calls)
        request = replace(request, messages=[*request.messages, *results])
    return replace(whole, finish_reason="tool_calls")


def _answer(
    endpoint: Endpoint, request: ChatRequest, task: Task, on_delta: Callable[[Delta], object]
) -> Written:
    written = Written()
    loops = LoopWatch()
    with closing(stream_chat(endpoint, request, task.cancel)) as deltas:
        for delta in deltas:
            if delta.progress and delta.progress.fraction not in (None, 0, 1):
                task.report(delta.progress)
            written.add(delta)
            on_delta(delta)
            # Nobody may be there to press Ctrl-C, and a loop would run to the end of the context.
            if request.max_tokens is None and loops.hopeless(written.content or written.reasoning):
                written.finish_reason = "loop"
                break
    return written
