"""`fitroom check`: test a model's answers, or compare it with another quant, profile or engine."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import click

from fitroom.cli.console import print_json, print_table, printable, terminal_task
from fitroom.cli.options import (
    FiniteRange,
    json_option,
    launch_options,
    profile_option,
    yes_option,
)
from fitroom.client.client import Client
from fitroom.core.options import GivenOptions
from fitroom.launch.request import Request
from fitroom.storage.workspace import Workspace
from fitroom.tuning import check_words
from fitroom.tuning.exports import export_results, format_of, result_json

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command("check")
@click.argument("model")
@click.option("--against", metavar="OTHER", help="Compare with a quant, profile, engine or model.")
@click.option("--against-model", metavar="NAME", help="That engine's own name for the model.")
@click.option("--file", type=_FILE, help="Compare on this text of yours.")
@click.option(
    "--minutes",
    type=FiniteRange(0.05, 240),
    default=5.0,
    show_default=True,
    help="The most time to take. A slow computer fills less of the context.",
)
@click.option("--export", type=_FILE, help="Also write the result to this .csv, .json or .md file.")
@profile_option
@json_option
@yes_option
@launch_options
@click.pass_obj
def command(
    workspace: Workspace,
    /,
    model: str,
    given: GivenOptions,
    against: str | None,
    against_model: str | None,
    file: Path | None,
    minutes: float,
    export: Path | None,
    profile: str | None,
    as_json: bool,
    yes: bool,
) -> None:
    """Test that a model answers soundly, or compare it with another.

    Without --against, the exit status is 1 if a test fails.
    """
    from fitroom.tuning.check import CheckRequest, check
    from fitroom.tuning.check_rivals import find_rival

    if against is None and (file or against_model):
        raise click.UsageError("--file and --against-model need --against.")
    if export:
        format_of(export)  # It is refused now, and not after the check.
    request = Request(model, given, profile)
    with terminal_task(yes) as task, closing(Client(workspace)) as client:
        reference = None if against is None else find_rival(client, request, against, task)
        if reference and against_model:
            reference = replace(reference, ref=against_model)
        results = check(client, CheckRequest(request, minutes, reference, file), task)
    if as_json:
        print_json(result_json(results[0]) | {"results": list(map(result_json, results))})
    else:
        click.echo(printable("\n".join(check_words.verdict(results))) + "\n")
        headers, *rows = check_words.table(results)
        print_table(headers, rows)
        remarks = check_words.remarks(results)
        if remarks:
            click.echo("\n" + printable("\n".join(remarks)))
    if export:
        export_results(results, export)
    if not (reference or check_words.answers_of(results[0]).ok):
        click.get_current_context().exit(1)
