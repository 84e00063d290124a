"""fitroom engine: list, install and choose llama.cpp builds, and name other servers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from fitroom.cli.console import print_json, print_table, printable, terminal_task
from fitroom.cli.options import json_option, yes_option
from fitroom.domain.engine import Engine
from fitroom.domain.task import Task
from fitroom.storage.workspace import Workspace
from fitroom.workflows import engine_list
from fitroom.workflows.engine_list import INSTALLABLE, BuildRow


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
    start = ("*" if row.default else "", row.build.name)
    if row.engine is None:
        return (*start, "does not work")
    can = row.engine.capabilities
    features = ("yes" if has else "no" for has in (can.mtp, can.expert_cache, can.rpc))
    return (*start, str(can.build or "unknown"), row.gpus, row.vector, *features)


def _list(workspace: Workspace, as_json: bool) -> None:
    with terminal_task() as task:
        builds = engine_list.list_builds(workspace, task)
    if as_json:
        print_json({"engines": list(map(_row_json, builds.rows)), "previous": builds.previous})
        return
    if builds.rows:
        headers = ("", "Name", "Build", "GPUs seen", "Vector", "MTP", "Expert cache", "RPC")
        print_table(headers, map(_cells, builds.rows))
    else:
        click.echo("No llama.cpp yet. The first run installs it, as does `fitroom engine install`.")
    for row in builds.rows:
        unseen = [f"It does not see the {card}." for card in row.unseen]
        for note in [row.problem.message] if row.problem else [*unseen, *row.build.notes]:
            click.echo(printable(f"{row.build.name}: {note}"))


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
@click.option("--build", metavar="bN|latest", help="In place of the one that Fitroom has checked.")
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
    from fitroom.workflows.engine_install import install_engine, install_from_archive

    if archive and (backend or build):
        raise click.UsageError("An archive is one build already: leave out --backend and --build.")

    def work(task: Task) -> Engine:
        if archive:
            return install_from_archive(workspace, archive, task)
        return install_engine(workspace, task, backend, build)

    _change(workspace, work, as_json, yes)


@command.command()
@click.option("--check", is_flag=True, help="Only say whether there is a newer build.")
@json_option
@click.pass_obj
def update(workspace: Workspace, check: bool, as_json: bool) -> None:
    """Install the newest build. It becomes the default if it passes its test."""
    from fitroom.workflows.engine_install import check_for_update, update_engine

    with terminal_task() as task:
        found = check_for_update(workspace, task)
        engine = update_engine(workspace, task) if found.available and not check else None
    if as_json:
        print_json(vars(found) | {"installed": engine.name if engine else None})
    elif engine:
        click.echo(f"{engine.name} is the default engine. `fitroom engine rollback` goes back.")
    else:
        click.echo(printable(found.sentence))


@command.command()
@click.argument("name")
@json_option
@click.pass_obj
def use(workspace: Workspace, name: str, as_json: bool) -> None:
    """Make a build the default."""
    _change(workspace, lambda task: engine_list.use_build(workspace, name, task), as_json)


@command.command()
@json_option
@click.pass_obj
def rollback(workspace: Workspace, as_json: bool) -> None:
    """Go back to the build that was the default before."""
    _change(workspace, lambda task: engine_list.roll_back(workspace, task), as_json)


@command.command()
@click.argument("program")
@click.option("--name", help="What --engine is to call it.")
@json_option
@click.pass_obj
def add(workspace: Workspace, program: str, name: str | None, as_json: bool) -> None:
    """Add your own llama-server, or a fork's."""
    _change(
        workspace, lambda t: engine_list.add_program(workspace, Path(program), t, name), as_json
    )


@command.command()
@click.argument("name")
@json_option
@click.pass_obj
def remove(workspace: Workspace, name: str, as_json: bool) -> None:
    """Delete a build that Fitroom installed, or forget one of yours."""
    with terminal_task() as task:
        build = engine_list.remove_build(workspace, name, task)
    if as_json:
        print_json({"removed": build.name, "deleted": build.ours})
    else:
        click.echo(f"Deleted {build.name}." if build.ours else f"Forgot {build.name}.")
