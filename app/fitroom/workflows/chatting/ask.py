"""One question and its answer, on a server that lives only for that."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace

from fitroom.chat.client import ChatRequest, Delta, Written, stream_chat
from fitroom.chat.loops import LoopWatch
from fitroom.chat.refusals import ContextFull
from fitroom.domain.errors import FitroomError
from fitroom.domain.server import Endpoint
from fitroom.domain.task import Task
from fitroom.launch.pool import Pool
from fitroom.launch.request import Request
from fitroom.launch.temporary_server import temporary_server

_ENDINGS = {
    "length": "The answer was cut short by --max-tokens or by the end of the context (--ctx).",
    "loop": "The model kept repeating itself, so it was stopped.",
}


@dataclass(frozen=True)
class Query:
    prompt: str
    system: str = ""
    thinking: bool | None = None
    temperature: float | None = None
    max_tokens: int | None = None


def ask(
    pool: Pool,
    request: Request,
    query: Query,
    task: Task,
    on_delta: Callable[[Delta], object] = lambda delta: None,
) -> Written:
    fetched = pool.fetch(request, task)
    with (
        pool.shared_use(fetched, task),
        temporary_server(pool.workspace, pool.plan(fetched, task), task) as server,
    ):
        try:
            written = _answer(server.endpoint, _request(request.ref, query), task, on_delta)
        except ContextFull as error:
            message = f"{error.message} Shorten the prompt, or raise --ctx."
            raise FitroomError(error.code, message) from error
    if server.endpoint.dialect == "vllm":  # its drafts are in its counters, and not in the stream
        counts = server.activity()
        drafts = {"draft_tokens": counts.draft_tokens, "draft_accepted": counts.draft_accepted}
        written.timings = replace(written.timings, **drafts)
    if written.reasoning and not written.content:
        task.tell("Every token went on thinking. Allow more tokens, or add --no-think.")
    elif written.finish_reason in _ENDINGS:
        task.tell(_ENDINGS[written.finish_reason])
    return written


def _request(ref: str, query: Query) -> ChatRequest:
    turns = (("system", query.system), ("user", query.prompt))
    request = ChatRequest(
        [{"role": role, "content": text} for role, text in turns if text],
        thinking=query.thinking,
        max_tokens=query.max_tokens,
    )
    # The server starts with the publisher's sampling. The starter is a check of the whole chain,
    # so it takes its likeliest word each time: a wrong answer then means a fault, not bad luck.
    temperature = 0.0 if query.temperature is None and ref == "starter" else query.temperature
    return request if temperature is None else replace(request, extra={"temperature": temperature})


def _answer(
    endpoint: Endpoint, request: ChatRequest, task: Task, on_delta: Callable[[Delta], object]
) -> Written:
    written, loops = Written(), LoopWatch()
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
