"""`fitroom data`: the data folder, and the way back from a damaged store."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click

from fitroom.cli.console import print_json, printable
from fitroom.core.errors import FitroomError
from fitroom.storage.backups import SetAside
from fitroom.storage.workspace import Workspace

# Not from cli.options, which every command would then import.
_json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


@contextmanager
def watching_the_store(workspace: Workspace, quiet: bool) -> Iterator[None]:
    """Around a command: say so while a damaged store is set aside, and back up what it changed."""
    database = workspace.database

    def tell() -> bool:
        damaged = database.set_aside()
        if damaged:
            click.echo(printable(f"fitroom: {_damage_words(damaged)}"), err=True)
        return damaged is not None

    told = quiet or tell()
    try:
        yield
    finally:
        with suppress(FitroomError, OSError):
            if database.was_changed_here() and database.is_small():
                database.back_up()
        if not told:
            tell()


def _damage_words(damaged: SetAside) -> str:
    what = (
        "The store of chats, profiles and results was damaged or lost, so a new one was begun. "
        f"What is left of the old one is in {damaged.folder}."
    )
    if damaged.backup_time is None:
        return f"{what} It has no sound backup. `fitroom data dismiss` ends this notice."
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(damaged.backup_time))
    return (
        f"{what} `fitroom data restore` brings back its backup of {when}; "
        "`fitroom data dismiss` goes on without it."
    )


def _checked(workspace: Workspace) -> SetAside | None:
    if workspace.database.was_begun():
        workspace.database.check()
    return workspace.database.set_aside()


def _damaged(workspace: Workspace) -> SetAside:
    damaged = _checked(workspace)
    if damaged:
        return damaged
    raise FitroomError("not_damaged", "The store is sound, and no damaged one is set aside.")


def _finish_erasing(workspace: Workspace) -> bool:
    from fitroom.chat.eraser import Eraser

    return not workspace.database.path.exists() or Eraser(workspace).finish()


def _report(as_json: bool, message: str, **facts: object) -> None:
    if as_json:
        print_json({**facts, "message": message})
    else:
        click.echo(printable(message))


@click.group("data", invoke_without_command=True)
@_json_option
@click.pass_context
def command(context: click.Context, as_json: bool) -> None:
    """Show the data folder, and check its store for damage."""
    if context.invoked_subcommand:
        context.default_map = {context.invoked_subcommand: {"as_json": as_json}}
        return
    home = context.obj.home
    damaged = _checked(context.obj)
    state = _damage_words(damaged) if damaged else "The store is sound."
    if not _finish_erasing(context.obj):
        state += " What you deleted is not erased yet, because another program is reading it."
    _report(as_json, f"{home}\n{state}", folder=home, damaged=damaged)


@command.command()
@_json_option
@click.pass_obj
def restore(workspace: Workspace, as_json: bool) -> None:
    """Bring back the backup of a damaged store."""
    from fitroom.chat.store import ChatStore

    damaged = _damaged(workspace)
    ChatStore(workspace.database).restore(damaged)
    _finish_erasing(workspace)
    message = "The backup is restored, and what was stored since the damage is kept."
    _report(as_json, message, folder=damaged.folder)


@command.command()
@_json_option
@click.pass_obj
def dismiss(workspace: Workspace, as_json: bool) -> None:
    """Go on without a damaged store's backup. Its chats stay in its folder."""
    damaged = _damaged(workspace)
    workspace.database.start_afresh(damaged)
    _finish_erasing(workspace)
    _report(as_json, f"The damaged store stays in {damaged.folder}.", folder=damaged.folder)
