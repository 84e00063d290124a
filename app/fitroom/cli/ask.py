"""`fitroom ask MODEL PROMPT`"""

import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import click

from fitroom.chat.calling import parsed_arguments
from fitroom.chat.client import Delta, Written
from fitroom.chat.conversation import ToolCall
from fitroom.chat.wording import counted
from fitroom.cli.console import print_json, printable, terminal_task
from fitroom.cli.options import FiniteRange, json_option, launch_options, profile_option, yes_option
from fitroom.domain import units
from fitroom.domain.errors import FitroomError
from fitroom.domain.options import GivenOptions
from fitroom.domain.task import Answer, Question, Task
from fitroom.launch.pool import Pool
from fitroom.launch.request import Request
from fitroom.storage.files import decode_text, read_text
from fitroom.storage.workspace import Workspace
from fitroom.workflows.chatting.ask import Query, ask
from fitroom.workflows.chatting.tools.servers import read_servers

MAX_PROMPT_BYTES = 16_000_000


@click.command("ask")
@click.argument("model")
@click.argument("prompt")
@launch_options
@click.option("--system", metavar="TEXT", default="", help="A system prompt.")
@click.option("--think/--no-think", "thinking", default=None, help="Switch thinking on or off.")
@click.option("--temperature", type=FiniteRange(0, 2), help="0 takes the likeliest word.")
@click.option("--max-tokens", type=click.IntRange(1, 2**31 - 1), help="Stop after this many.")
@click.option(
    "--tools",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="Let the model call the MCP servers in this JSON file. --yes approves the calls.",
)
@profile_option
@yes_option
@json_option
@click.pass_obj
def command(
    workspace: Workspace,
    model: str,
    prompt: str,
    given: GivenOptions,
    system: str,
    thinking: bool | None,
    temperature: float | None,
    max_tokens: int | None,
    tools: Path | None,
    profile: str | None,
    yes: bool,
    as_json: bool,
) -> None:
    """Answer one question: install, download, serve, answer and stop.

    With - as the PROMPT, read it from standard input.
    """
    prompt = _standard_input() if prompt == "-" else _spelt(prompt)
    if not prompt.strip():
        raise click.UsageError("The prompt is empty.")
    servers = read_servers(read_text(tools)) if tools else ()
    query = Query(prompt, _spelt(system), thinking, temperature, max_tokens, servers)
    with terminal_task(yes) as task, closing(Pool(workspace)) as pool:
        printer = _Printer(task, quiet=as_json)
        try:
            told = replace(task, tell=printer.tell, ask=printer.ask)
            written = ask(pool, Request(model, given, profile), query, told, printer.show)
        finally:
            printer.end_line()
        if written.timings.decode_tps:
            task.tell(_figures(written))
    if as_json:
        print_json(_answer_json(written))


class _Printer:
    """The answer goes to standard output, and the thinking to a terminal's standard error."""

    def __init__(self, task: Task, quiet: bool) -> None:
        self._task, self._quiet = task, quiet
        self._open_on_stderr: bool | None = None  # None while no line is open
        self._progress_open = True

    def show(self, delta: Delta) -> None:
        if self._quiet:
            return
        if delta.reasoning and sys.stderr.isatty():
            self._write(click.style(printable(delta.reasoning), dim=True), on_stderr=True)
        if delta.was_thinking:
            self.end_line()
        if delta.content:
            self._write(printable(delta.content), on_stderr=False)

    def tell(self, notice: str) -> None:
        self.end_line()
        self._task.tell(notice)

    def ask(self, question: Question) -> Answer:
        self.end_line()
        return self._task.ask(question)

    def end_line(self) -> None:
        if self._open_on_stderr is not None:
            click.echo(err=self._open_on_stderr)
            self._open_on_stderr = None

    def _write(self, text: str, on_stderr: bool) -> None:
        if self._progress_open and sys.stderr.isatty():
            self._task.tell("")  # takes the place of the last line of progress
        self._progress_open = False
        if self._open_on_stderr != on_stderr:
            self.end_line()
        self._open_on_stderr = on_stderr
        click.echo(text, nl=False, err=on_stderr)


def _standard_input() -> str:
    raw = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
    if len(raw) > MAX_PROMPT_BYTES:
        limit = units.file_size(MAX_PROMPT_BYTES)
        raise FitroomError("too_large", f"The prompt is larger than the limit of {limit}.")
    return decode_text(raw)


def _spelt(argument: str) -> str:
    """Bytes that are not UTF-8 reach Python as lone surrogates, which JSON cannot carry."""
    return decode_text(argument.encode(errors="surrogateescape"))


def _figures(written: Written) -> str:
    timings = written.timings
    parts = [counted(timings.tokens, "token"), units.speed(timings.decode_tps or 0)]
    if timings.acceptance is not None:
        parts.append(f"MTP {timings.acceptance:.0%} accepted")
    return " · ".join(parts)


def _answer_json(written: Written) -> dict[str, object]:
    timings = written.timings
    return {
        "content": written.content,
        "reasoning": written.reasoning,
        "finish_reason": written.finish_reason,
        "tokens": timings.tokens,
        "prompt_tokens": timings.prompt_tokens,
        "decode_tps": timings.decode_tps,
        "prefill_tps": timings.prefill_tps,
        "ttft_ms": timings.ttft_ms,
        "draft_tokens": timings.draft_tokens,
        "draft_accepted": timings.draft_accepted,
        "tool_calls": [_call_json(call) for call in written.calls],
    }


def _call_json(call: ToolCall) -> dict[str, object]:
    try:
        arguments: object = parsed_arguments(call)
    except FitroomError:
        arguments = call.arguments
    about = {"server": call.server, "name": call.name, "arguments": arguments}
    return about | {"state": call.state, "result": call.result}
