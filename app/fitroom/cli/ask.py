"""`fitroom ask MODEL PROMPT`"""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import click

from fitroom.chat.ask import Query, ask, attachments_for
from fitroom.chat.conversation import Attachment, Reading
from fitroom.cli.answer_text import (
    Printer,
    answer_json,
    decode_argument,
    figures,
    sources_json,
    sources_text,
)
from fitroom.cli.ask_input import is_input_waiting, piped_prompt, read_files, tool_servers
from fitroom.cli.console import print_json, terminal_task
from fitroom.cli.options import FiniteRange, json_option, launch_options, profile_option, yes_option
from fitroom.client.client import Client
from fitroom.core.options import GivenOptions
from fitroom.launch.request import Request
from fitroom.storage.workspace import Workspace

_UNREAD = "The input that was piped in is not read. To attach it, add --file -"


@click.command("ask")
@click.argument("model")
@click.argument("prompt")
@launch_options
@click.option(
    "--file",
    "files",
    metavar="FILE",
    multiple=True,
    help="Attach a document, an image or a folder. - is standard input. It can be repeated.",
)
@click.option(
    "--read",
    type=click.Choice([reading.value for reading in Reading]),
    help="How to read a long document: whole, with a longer context if need be; by a search of "
    "its words, or also of their meaning; or in parts. Without it, a terminal asks.",
)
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
    files: tuple[str, ...],
    read: str | None,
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

    With - as the PROMPT, read it from standard input. If this model is loaded with these
    options, that copy answers.
    """
    readers = (prompt, *files).count("-")
    if readers > 1:
        raise click.UsageError("Standard input can be read only once, so give - only once.")
    prompt = piped_prompt() if prompt == "-" else decode_argument(prompt)
    if not prompt.strip():
        raise click.UsageError("The prompt is empty.")
    if read and not files:
        raise click.UsageError("--read says how to read a document, so it needs --file.")
    servers = tool_servers(tools) if tools else ()
    query = Query(prompt, decode_argument(system), thinking, temperature, max_tokens, servers)
    with terminal_task(yes) as task, closing(Client(workspace)) as client:
        inputs = read_files(files, task)
        if any(isinstance(each, Attachment) or each.scans for each in inputs):
            given = {"vision": True, **given}
        request = Request(model, given, profile)
        attachments = attachments_for(client, request, inputs, task)
        query = replace(query, attachments=attachments, reading=Reading(read) if read else None)
        is_told = not readers and is_input_waiting()
        if is_told:
            task.tell(_UNREAD)
        printer = Printer(task, quiet=as_json)
        try:
            told = replace(task, tell=printer.tell, ask=printer.ask)
            reply = ask(client, request, query, told, printer.show)
        finally:
            printer.end_line()
        if not (readers or is_told) and is_input_waiting():  # from a program that was slower
            task.tell(_UNREAD)
        if reply.material:
            task.tell(sources_text(reply.material))
        if reply.timings.decode_tps:
            task.tell(figures(reply))
    if as_json:
        print_json(answer_json(reply) | {"sources": sources_json(reply.material)})
