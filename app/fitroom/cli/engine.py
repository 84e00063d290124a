"""fitroom engine: list, install and choose llama.cpp builds, and add other engines."""

import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from fitroom.cli import engine_models
from fitroom.cli.console import print_json, print_table, printable, terminal_task
from fitroom.cli.options import json_option, yes_option
from fitroom.core.engine import Engine
from fitroom.core.task import Task
from fitroom.engine_setup import builds as engine_list
from fitroom.engine_setup.builds import FACTS, INSTALLABLE, BuildRow
from fitroom.engines.command.backend import Command
from fitroom.engines.command.saved import saved_commands
from fitroom.engines.llama_cpp.identity import NAME as LLAMA_CPP
from fitroom.engines.names import is_address
from fitroom.engines.registry import known_engines
from fitroom.engines.remote.backend import Remote
from fitroom.storage.files import MAX_TEXT_BYTES, decode_text
from fitroom.storage.workspace import Workspace


def _row_json(row: BuildRow) -> dict[str, Any]:
    can = row.engine.capabilities if row.engine else None
    features = ("build", "vector", "vectorised", "mtp", "expert_cache", "rpc")
    gpu_keys = ("id", "name", "backend", "vram_mib", "free_mib")
    return {
        "name": row.build.name,
        "default": row.default,
        "origin": row.build.origin,
        "path": row.build.server,
        **{feature: getattr(can, feature, None) for feature in features},
        "gpus": [{k: getattr(gpu, k) for k in gpu_keys} for gpu in (can.gpus or () if can else ())],
        "notes": row.build.notes,
        "problem": row.problem.message if row.problem else None,
    }


def _cells(row: BuildRow) -> tuple[str, ...]:
    return ("*" if row.default else "", row.build.name, *(row.facts.values() or ["broken"]))


def _list(workspace: Workspace, as_json: bool) -> None:
    with terminal_task() as task:
        builds = engine_list.list_builds(workspace, task)
        others = [known for known in known_engines(workspace, task) if known.kind != LLAMA_CPP]
    if as_json:
        rows = list(map(_row_json, builds.rows))
        print_json({"engines": rows, "previous": builds.previous, "others": others})
        return
    if builds.rows:
        print_table(("", "Name", *FACTS), map(_cells, builds.rows))
    else:
        click.echo("No llama.cpp yet. The first run installs it, as does `fitroom engine install`.")
    for row in builds.rows:
        for note in row.remarks:
            click.echo(printable(f"{row.build.name}: {note}"))
    if builds.sycl_offer:
        click.echo(printable(f"{builds.sycl_offer} `fitroom engine install --backend sycl`"))
    for engine in others:
        click.echo(printable(f"Also --engine {engine.name}: {engine.where}"))


def _change(
    workspace: Workspace, work: Callable[[Task], Engine], as_json: bool, yes: bool = False
) -> None:
    with terminal_task(yes) as task:
        name = work(task).name
        row = next(r for r in engine_list.list_builds(workspace, task).rows if r.build.name == name)
    if as_json:
        print_json(_row_json(row))
    elif row.default:
        click.echo(f"{name} is the default engine.")
    else:
        click.echo(f"{name} is ready. `fitroom engine use {name}` makes it the default.")


@click.group("engine", invoke_without_command=True)
@json_option
@click.pass_context
def command(context: click.Context, as_json: bool) -> None:
    """List and manage the engines: the programs that run models."""
    if context.invoked_subcommand is None:
        _list(context.obj, as_json)
    elif as_json:
        context.default_map = {context.invoked_subcommand: {"as_json": True}}


@command.command("list")
@json_option
@click.pass_obj
def list_(workspace: Workspace, as_json: bool) -> None:
    """Show each engine and what it can do. * marks the default."""
    _list(workspace, as_json)


@command.command()
@click.option(
    "--backend",
    type=click.Choice(list(INSTALLABLE), case_sensitive=False),
    help="In place of the best one for this computer.",
)
@click.option("--build", metavar="bN|latest", help="In place of the newest stable one.")
@click.option(
    "--archive", type=click.Path(path_type=Path), help="A release that you downloaded yourself."
)
@yes_option
@json_option
@click.pass_obj
def install(
    workspace: Workspace,
    backend: str | None,
    build: str | None,
    archive: Path | None,
    yes: bool,
    as_json: bool,
) -> None:
    """Install llama.cpp: by default the best build for this computer."""
    from fitroom.engines.llama_cpp.updates import install_engine, install_from_archive

    if archive and (backend or build):
        raise click.UsageError("An archive is one build already: leave out --backend and --build.")

    def work(task: Task) -> Engine:
        if archive:
            return install_from_archive(workspace, archive, task)
        return install_engine(workspace, task, backend, build)

    _change(workspace, work, as_json, yes)


@command.command()
@click.option("--check", is_flag=True, help="Only say whether there is anything newer.")
@json_option
@click.pass_obj
def update(workspace: Workspace, check: bool, as_json: bool) -> None:
    """Install the newest stable build. It becomes the default if it passes its test."""
    from fitroom.engine_setup.staying_current import check_updates
    from fitroom.engines.llama_cpp.updates import update_engine
    from fitroom.measuring.update_check import check_update

    with terminal_task() as task:
        found = check_updates(workspace, task)
        engine = None
        if found.engine.available and not check:
            engine = update_engine(workspace, task, check_update)
    if as_json:
        more = {"installed": engine.name if engine else None, "fitroom": found.fitroom}
        print_json(vars(found.engine) | more)
        return
    if engine:
        click.echo(f"{engine.name} is the default engine. `fitroom engine rollback` goes back.")
    else:
        click.echo(printable(found.engine.sentence))
    own = found.fitroom
    if own:
        click.echo(printable(f"{own.sentence} {own.page if own.available and own.page else ''}"))


@command.command()
@click.argument("name")
@click.option("--model", help="For this model only. The name llama.cpp undoes that.")
@json_option
@click.pass_obj
def use(workspace: Workspace, name: str, model: str | None, as_json: bool) -> None:
    """Make a build the default, or make an engine the default for one model."""
    saved = saved_commands(workspace).get(name.strip().casefold())
    if saved and not model:
        model = saved.model
        if not model:
            raise click.UsageError("A command engine is chosen for one model. Add --model MODEL.")
    if model:
        _use_for_model(workspace, name, model, as_json)
    else:
        _change(workspace, lambda task: engine_list.use_build(workspace, name, task), as_json)


def _use_for_model(workspace: Workspace, name: str, model: str, as_json: bool) -> None:
    from fitroom.client.client import Client
    from fitroom.tuning.engine_choice import use_for_model

    with terminal_task() as task, closing(Client(workspace)) as client:
        profile = use_for_model(client, model, name, task)
    if as_json:
        print_json({"name": name, "model": model, "profile": profile and profile.name})
        return
    how = f"the profile “{profile.name}”" if profile else "the automatic plan"
    click.echo(printable(f"From its next start, {model} runs on {name}, with {how}."))


@command.command()
@json_option
@click.pass_obj
def rollback(workspace: Workspace, as_json: bool) -> None:
    """Go back to the build that was the default before."""
    _change(workspace, lambda task: engine_list.roll_back(workspace, task), as_json)


@command.command()
@click.argument("target", metavar="[PROGRAM_OR_URL]", required=False)
@click.option(
    "--command",
    "command_line",
    metavar="TEXT",
    help="Any engine's command line, with {model}, {port}, {context} and {key} in it.",
)
@click.option("--model", help="The only model that the command runs, if it has no {model}.")
@click.option("--replace", "overwrite", is_flag=True, help="Replace the command of that name.")
@click.option("--name", help="What --engine is to call it.")
@click.option(
    "--key", "has_key", is_flag=True, help="Ask for the server's API key, or read it from a pipe."
)
@json_option
@click.pass_obj
def add(
    workspace: Workspace,
    target: str | None,
    command_line: str | None,
    model: str | None,
    overwrite: bool,
    name: str | None,
    has_key: bool,
    as_json: bool,
) -> None:
    """Add your own llama-server, a server's address, or any engine's command line."""
    if command_line is not None:
        if target:
            raise click.UsageError("Put the whole command in quotes after --command.")
        if has_key:
            raise click.UsageError("Fitroom makes a command's key. Write {key} in the command.")
        _add_command(workspace, command_line, name, model, overwrite, as_json)
        return
    if target is None:
        raise click.UsageError("Give a program, an address, or --command.")
    if model or overwrite:
        raise click.UsageError("--model and --replace go with --command.")
    if not is_address(target):
        _change(
            workspace, lambda t: engine_list.add_program(workspace, Path(target), t, name), as_json
        )
        return
    from fitroom.engine_setup.remotes import add_remote

    key = _read_key() if has_key else ""
    with terminal_task() as task:
        remote = add_remote(workspace, target, key, task, name)
    if as_json:
        print_json(remote)
    else:
        click.echo(f"Added. Use it with --engine {remote.name}. {remote.privacy}")


def _add_command(
    workspace: Workspace,
    text: str,
    name: str | None,
    model: str | None,
    overwrite: bool,
    as_json: bool,
) -> None:
    from fitroom.engine_setup.commands import add_command

    with terminal_task() as task:
        added = add_command(workspace, text, task, name, model, Path.cwd(), overwrite)
    if as_json:
        print_json(added)
        return
    sentence = (
        f"Added. Use it with --engine {added.name}, or compare it with llama.cpp: "
        f"`fitroom bench MODEL --against {added.name}`."
    )
    click.echo(printable("\n".join((sentence, *added.notes))))


def _read_key() -> str:
    if sys.stdin.isatty():
        return str(click.prompt("API key", hide_input=True, err=True))
    return decode_text(sys.stdin.buffer.read(MAX_TEXT_BYTES))


@command.command()
@click.argument("name")
@json_option
@click.pass_obj
def remove(workspace: Workspace, name: str, as_json: bool) -> None:
    """Delete a build that Fitroom installed, or forget a program, a command or a server."""
    deleted = False
    if Remote().claims(workspace, name):
        from fitroom.engine_setup.remotes import remove_remote

        remove_remote(workspace, name)
    elif Command().claims(workspace, name):
        from fitroom.engine_setup.commands import remove_command

        remove_command(workspace, name)
    else:
        with terminal_task() as task:
            deleted = engine_list.remove_build(workspace, name, task).ours
    if as_json:
        print_json({"removed": name, "deleted": deleted})
    else:
        click.echo(printable(f"Deleted {name}." if deleted else f"Forgot {name}."))


for other in engine_models.COMMANDS:
    command.add_command(other)
