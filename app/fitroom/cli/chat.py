"""`fitroom chat [MODEL]`"""

import sys
from collections.abc import Iterator
from contextlib import closing, suppress

import click

from fitroom.cli.answer_text import Printer, answer_json, decode_argument, figures
from fitroom.cli.console import print_json, terminal_task
from fitroom.cli.options import json_option, launch_options, profile_option, yes_option
from fitroom.client.client import Client
from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.options import GivenOptions
from fitroom.launch.request import Request
from fitroom.net.chat_api.refusals import ContextFull
from fitroom.net.chat_api.request import Json
from fitroom.net.chat_api.stream import ChatRequest, Written, stream_chat
from fitroom.service.protocol import LoadedModel, Purpose
from fitroom.storage.files import decode_text
from fitroom.storage.workspace import Workspace

_HELP = 'Put several lines between two """. /clear forgets the conversation, and /exit ends it.'
_FENCE = '"""'


@click.command("chat")
@click.argument("model", required=False)
@launch_options
@click.option("--system", metavar="TEXT", default="", help="A system prompt.")
@click.option("--think/--no-think", "thinking", default=None, help="Switch thinking on or off.")
@click.option("--max-tokens", type=click.IntRange(1, 2**31 - 1), help="The most in one answer.")
@profile_option
@yes_option
@json_option
@click.pass_obj
def command(
    workspace: Workspace,
    model: str | None,
    given: GivenOptions,
    system: str,
    thinking: bool | None,
    max_tokens: int | None,
    profile: str | None,
    yes: bool,
    as_json: bool,
) -> None:
    """Talk with MODEL, or with the current model or the last one. Nothing is saved.

    Each line is a message. Ctrl-C stops an answer.
    """
    with closing(Client(workspace)) as client:
        with terminal_task(yes) as task:
            client.listen_if_possible(task)
            if model is None and (given or profile):
                model = client.usual_request(task).ref
            wanted = Request(model, given, profile) if model else None
            served = client.load(wanted, task, Purpose.CHAT)
            task.tell(f"Chatting with {served.id}. {_HELP}")
        is_llama_cpp = (served.state.chat_endpoint or served.launch.engine).dialect == "llama.cpp"
        opening: list[Json] = (
            [{"role": "system", "content": decode_argument(system)}] if system else []
        )
        history = opening
        for text in _messages():
            if text == "/clear":
                history = opening
                continue
            asked = [*history, {"role": "user", "content": text}]
            request = ChatRequest(asked, thinking=thinking, max_tokens=max_tokens)
            written = _answer(client, served, request, as_json)
            if written:
                answer = {"content": written.content, "reasoning_content": written.reasoning}
                if not is_llama_cpp:
                    del answer["reasoning_content"]
                history = [*asked, {"role": "assistant", **answer}]


def _messages() -> Iterator[str]:
    lines = _lines()
    for line in lines:
        if line.strip() == _FENCE:
            line = "\n".join(iter(lambda: next(lines, _FENCE), _FENCE))
        if line.strip().lower() in ("/exit", "/quit", "/bye"):
            return
        if line.strip():
            yield line.strip()


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (decode_text(line).rstrip("\r\n") for line in sys.stdin.buffer)
        return
    with suppress(ImportError):
        import readline  # noqa: F401  (gives input() its editing keys and its history)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            yield decode_argument(input("> "))
    click.echo(err=True)


def _answer(
    client: Client, model: LoadedModel, request: ChatRequest, as_json: bool
) -> Written | None:
    """Return None if there is nothing to keep. In a terminal, the chat goes on after an error."""
    written = Written()
    with terminal_task() as task:
        printer = Printer(task, quiet=as_json)
        try:
            with client.hold(model, task, Purpose.UNSAVED_CHAT) as held:
                assert held.state.chat_endpoint is not None
                with closing(stream_chat(held.state.chat_endpoint, request, task.cancel)) as deltas:
                    for delta in deltas:
                        written.add(delta)
                        printer.show(delta)
        except FitroomError as error:
            if not sys.stdin.isatty():
                raise
            if isinstance(error, ContextFull):
                printer.tell(f"{error.message} /clear starts again.")
            elif not isinstance(error, Cancelled):
                printer.tell(error.message)
            return written if written.content else None
        finally:
            printer.end_line()
        if written.timings.decode_tps:
            task.tell(figures(written))
    if as_json:
        print_json(answer_json(written))
    return written
