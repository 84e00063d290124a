"""`fitroom chat [MODEL]`"""

import sys
from collections.abc import Iterator
from contextlib import closing, suppress

import click

from fitroom.chat.conversation import Options, WhenFull
from fitroom.chat.presets import ChatSettings
from fitroom.cli.answer_text import Printer, answer_json, decode_argument, figures
from fitroom.cli.console import print_json, printable, terminal_task
from fitroom.cli.options import json_option, launch_options, profile_option, yes_option
from fitroom.cli.terminal_chat import TerminalChat
from fitroom.client.client import Client
from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.options import GivenOptions
from fitroom.launch.request import Request
from fitroom.net.chat_api.refusals import ContextFull
from fitroom.net.chat_api.stream import Written
from fitroom.service.protocol import Purpose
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
@click.option(
    "--when-full",
    type=click.Choice([way.value for way in WhenFull]),
    help="What to do with the older messages when the context is full.",
)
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
    when_full: str | None,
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
        way = WhenFull(when_full or workspace.settings.read(ChatSettings).when_full)
        options = Options(decode_argument(system), max_tokens=max_tokens, when_full=way)
        chat = TerminalChat(client, served, options, thinking)
        for text in _messages():
            words = text.split(maxsplit=1)
            if text == "/clear":
                chat.clear()
            elif words[0] == "/summary":
                _summary(chat, *words[1:])
            else:
                _answer(chat, text, as_json)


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


def _summary(chat: TerminalChat, new: str = "") -> None:
    """Show the summary of the older messages, or replace it."""
    dropped = chat.chat.dropped
    if dropped.summary and new:
        chat.chat = chat.chat.with_summary(dropped.summary_id, new)
        click.echo("The summary was replaced.", err=True)
    elif dropped.summary:
        click.echo(f"{printable(dropped.summary)}\n\n/summary TEXT replaces it.", err=True)
    else:
        click.echo("No messages have been summarised.", err=True)


def _answer(chat: TerminalChat, text: str, as_json: bool) -> None:
    """In a terminal, the chat goes on after an error."""
    written = Written()
    with terminal_task() as task:
        printer = Printer(task, quiet=as_json)
        try:
            chat.answer(text, written, printer, task)
        except FitroomError as error:
            if not sys.stdin.isatty():
                raise
            if isinstance(error, ContextFull):
                printer.tell(f"{error.message} /clear starts again.")
            elif not isinstance(error, Cancelled):
                printer.tell(error.message)
            return
        finally:
            printer.end_line()
        if written.timings.decode_tps:
            task.tell(figures(written))
    if as_json:
        print_json(answer_json(written))
