"""One question and its answer, on the running server or on one that lives only for that."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from fitroom.chat.calling import MAX_ROUNDS, Tools, round_messages, shown_arguments
from fitroom.chat.conversation import Attachment, Message, Role
from fitroom.chat.loops import LoopWatch
from fitroom.chat.prompt import wire_messages
from fitroom.chat.tools.servers import ToolServer
from fitroom.chat.tools.toolbox import Toolbox
from fitroom.chat.wording import call_title
from fitroom.core.errors import FitroomError
from fitroom.core.server import Endpoint, Launch
from fitroom.core.task import Choice, Question, Task
from fitroom.engines.interface import StartedEngine
from fitroom.launch.any_server import served_already
from fitroom.launch.pool import Pool
from fitroom.launch.request import Request
from fitroom.measuring.private_engine import temporary_server
from fitroom.net.chat_api.refusals import ContextFull
from fitroom.net.chat_api.request import CallState, ToolCall
from fitroom.net.chat_api.stream import ChatRequest, Delta, Written, stream_chat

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
    pool: Pool,
    request: Request,
    query: Query,
    task: Task,
    on_delta: Callable[[Delta], object] = lambda delta: None,
) -> Written:
    servers = {server.name: server for server in query.tool_servers}
    with closing(Toolbox(servers.__getitem__)) as toolbox, ExitStack() as stack:
        endpoint, launch, server = _model_for(pool, request, task, stack)
        try:
            for each in query.tool_servers:
                task.tell(f"{each.name}: {each.without_secrets(each.description)}")
            tools = Tools(toolbox.tools(servers, task), _approver(task))
            asked = replace(_request(request.ref, query), tools=[t.wire for t in tools.offered])
            written = _with_tools(endpoint, asked, tools, launch.plan.context, task, on_delta)
        except ContextFull as error:
            message = f"{error.message} Shorten the prompt, or raise --ctx."
            raise FitroomError(error.code, message) from error
    if server and endpoint.dialect == "vllm":  # its drafts are in its counters, not in the stream
        counts = server.activity()
        drafts = {"draft_tokens": counts.draft_tokens, "draft_accepted": counts.draft_accepted}
        written.timings = replace(written.timings, **drafts)
    if written.reasoning and not (written.content or written.calls):
        task.tell("Every token went on thinking. Allow more tokens, or add --no-think.")
    elif written.finish_reason in _ENDINGS:
        task.tell(_ENDINGS[written.finish_reason])
    return written


def _model_for(
    pool: Pool, request: Request, task: Task, stack: ExitStack
) -> tuple[Endpoint, Launch, StartedEngine | None]:
    served = served_already(pool.workspace, request, task.cancel)
    if served is None:
        fetched = pool.fetch(request, task)
        in_full = replace(request, ref=fetched.model.ref)  # a model has many short names
        served = served_already(pool.workspace, in_full, task.cancel)
        if served is None:
            stack.enter_context(pool.shared_use(fetched, task))
            launch = pool.plan(fetched, task)
            server = stack.enter_context(temporary_server(pool.workspace, launch, task))
            return server.endpoint, launch, server
    assert served.endpoint
    return served.endpoint, served.loaded.launch, None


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
