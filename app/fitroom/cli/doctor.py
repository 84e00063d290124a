"""`fitroom doctor`: what to paste into a bug report."""

import click

from fitroom.cli.console import print_json, printable, terminal_task
from fitroom.cli.options import json_option
from fitroom.doctor import report
from fitroom.storage.workspace import Workspace


@click.command("doctor")
@json_option
@click.pass_obj
def command(workspace: Workspace, as_json: bool) -> None:
    """Print a report for a bug report, without secrets or your name."""
    with terminal_task() as task:
        sections = report(workspace, task)
    if as_json:
        print_json(sections)
        return
    for heading, lines in sections.items():
        click.echo(heading.title())
        click.echo(printable("".join(f"  {line}\n" for line in lines)))
