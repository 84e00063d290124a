"""fitroom worker: lend this computer's memory to a model that runs on another."""

from contextlib import suppress

import click

from fitroom.cli.console import print_json, terminal_task
from fitroom.cli.options import json_option, yes_option
from fitroom.core.errors import Cancelled
from fitroom.core.options import LaunchOptions
from fitroom.engine_setup.workers import DEFAULT_PORT, Worker, serve_worker
from fitroom.storage.workspace import Workspace


@click.command("worker")
@click.option(
    "--host",
    required=True,
    help="This computer's address on a network that you trust. There is no default.",
)
@click.option("--port", type=click.IntRange(0, 65535), default=DEFAULT_PORT, show_default=True)
@click.option("--engine", metavar="X", help="A llama.cpp's name or program.")
@click.option("--threads", type=click.IntRange(1, 1024), help="One for each core, unless given.")
@click.argument("raw_flags", nargs=-1, metavar="[-- FLAGS]")
@yes_option
@json_option
@click.pass_obj
def command(
    workspace: Workspace,
    host: str,
    port: int,
    engine: str | None,
    threads: int | None,
    raw_flags: tuple[str, ...],
    yes: bool,
    as_json: bool,
) -> None:
    """Lend this computer's memory to another that runs with --rpc.

    It has no authentication: anyone who can reach the address can use it.
    """

    def announce(worker: Worker) -> None:
        if as_json:
            print_json({"event": "ready", **vars(worker)})
        else:
            build = f"llama.cpp b{worker.build}" if worker.build else "this llama.cpp build"
            click.echo(f"Ready. On the other computer, use {build} and --rpc {worker.address}")

    options = LaunchOptions(engine=engine, threads=threads, raw_flags=raw_flags)
    with suppress(Cancelled), terminal_task(yes) as task:
        serve_worker(workspace, host, port, options, task, announce)
