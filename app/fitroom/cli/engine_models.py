"""The subcommands of `fitroom engine` for Ollama, vLLM and remote servers."""

from pathlib import Path

import click

from fitroom.cli.console import print_json, print_table, printable, terminal_task
from fitroom.cli.options import json_option, launch_options, machine_option
from fitroom.core import units
from fitroom.core.options import GivenOptions
from fitroom.engines.ollama.backend import Ollama
from fitroom.engines.registry import backend_for
from fitroom.engines.snapshot import Snapshot
from fitroom.hardware.machine import load_machine
from fitroom.storage.workspace import Workspace

_ollama_option = click.option(
    "--engine", metavar="X", default="ollama", help="The path of an ollama program to start."
)


@click.command()
@click.argument("engine", metavar="ENGINE")
@json_option
@click.pass_obj
def models(workspace: Workspace, engine: str, as_json: bool) -> None:
    """List the models of Ollama or a remote server, which tests the connection."""
    backend = backend_for(workspace, engine)
    if isinstance(backend, Ollama):  # which has more to tell
        _ollama_models(engine, as_json)
        return
    with terminal_task() as task:
        names = backend.model_names(workspace, engine, task)
    if as_json:
        print_json({"models": [{"model": name} for name in names]})
    else:
        click.echo(printable("\n".join(names)) or "It answers, and lists no models.")


def _ollama_models(engine: str, as_json: bool) -> None:
    from fitroom.engines.ollama.store import overview

    with terminal_task() as task:
        rows = overview(engine, task).rows
    if as_json:
        print_json({"models": rows})
    elif rows:
        cells = ((row.model, row.quant, units.file_size(row.bytes), row.state) for row in rows)
        print_table(("Model", "Quant", "Size", "In memory"), cells)
    else:
        click.echo("Ollama has no models yet. `fitroom engine pull NAME` fetches one.")


@click.command()
@click.argument("name")
@_ollama_option
@json_option
def pull(name: str, engine: str, as_json: bool) -> None:
    """Have Ollama download one of its models, such as qwen3.6:35b."""
    from fitroom.engines.ollama.store import pull_named

    with terminal_task() as task:
        pull_named(name, engine, task)
    if as_json:
        print_json({"model": name})
    else:
        click.echo(printable(f"Ollama has {name}. Run it with --engine ollama."))


@click.command()
@click.argument("name", required=False)
@json_option
def unload(name: str | None, as_json: bool) -> None:
    """Have Ollama free the memory of one model, or of all."""
    from fitroom.engines.ollama import store

    with terminal_task() as task:
        names = store.unload(name, Ollama.name, task)
    if as_json:
        print_json({"unloaded": names})
    else:
        click.echo(printable(f"Unloaded {', '.join(names)}." if names else "Nothing to unload."))


@click.command()
@click.argument("ref", metavar="MODEL")
@click.option("--nodes", "count", type=int, default=2, show_default=True, help="Computers in all.")
@click.option("--head", required=True, metavar="ADDRESS", help="The first computer's address.")
@machine_option
@launch_options
@json_option
@click.pass_obj
def nodes(
    workspace: Workspace,
    ref: str,
    count: int,
    head: str,
    machine_file: Path | None,
    given: GivenOptions,
    as_json: bool,
) -> None:
    """Print the commands that spread vLLM over several computers like this one."""
    from fitroom.cli.plan import plan_json
    from fitroom.engine_setup.vllm_cluster import plan_cluster

    machine = load_machine(machine_file) if machine_file else None
    with terminal_task() as task:
        cluster = plan_cluster(
            Snapshot(workspace, described=machine), ref, given, count, head, task
        )
    if as_json:
        plan = plan_json(cluster.plan, list(cluster.commands[0]))
        print_json({"commands": cluster.commands, "plan": plan})
    else:
        click.echo(printable(cluster.script))


COMMANDS = (models, pull, unload, nodes)
