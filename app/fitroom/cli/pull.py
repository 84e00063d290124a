"""`fitroom pull`."""

import click

from fitroom.cli.console import print_json, printable, terminal_task
from fitroom.cli.options import engine_option, json_option, yes_option
from fitroom.engine_setup.pulling import pull_for_engine
from fitroom.storage.workspace import Workspace


@click.command("pull")
@click.argument("ref", metavar="MODEL")
@click.option("--vision", is_flag=True, help="Also fetch the projector, which sees images.")
@engine_option
@yes_option
@json_option
@click.pass_obj
def command(
    workspace: Workspace, ref: str, vision: bool, engine: str | None, yes: bool, as_json: bool
) -> None:
    """Download a model, and print its path.

    Run it again to carry on after an interruption, or to get a file that the publisher replaced.
    With --engine ollama, it goes into Ollama's store.
    """
    with terminal_task(yes) as task:
        model = pull_for_engine(workspace, ref, engine, vision, task)
        if vision and model.projector is None:
            task.tell(f"{model.ref} has no projector, so it cannot see images.")
    if as_json:
        print_json(
            {
                "model": model.ref,
                "path": model.path,
                "files": [file.path for file in model.files],
                "bytes": model.size_bytes,
                "projector": model.projector and model.projector.path,
                "mtp_head": model.mtp_head and model.mtp_head.path,
            }
        )
    else:
        click.echo(printable(str(model.path or model.ref)))
