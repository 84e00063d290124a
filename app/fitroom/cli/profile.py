"""`fitroom profile`: named settings for a model on this machine."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from fitroom.cli.console import print_json, print_table, printable, terminal_task
from fitroom.cli.options import json_option, launch_options, profile_option, yes_option
from fitroom.cli.plan import plan_json
from fitroom.client.client import Client
from fitroom.core.errors import FitroomError
from fitroom.core.options import OPTIONS, GivenOptions, LaunchOptions, chosen, describe
from fitroom.core.plan import speed_words, verdict_words
from fitroom.core.task import Task
from fitroom.engines.snapshot import Snapshot
from fitroom.fitting.preview import preview as plan_preview
from fitroom.launch.profiles.profile import AUTOMATIC, Profile
from fitroom.launch.request import Request
from fitroom.launch.shell import MAX_COMMAND_CHARACTERS, OWN_SHELL, SHELLS, write_command
from fitroom.storage.files import decode_text
from fitroom.tuning.profiles import book, exchange
from fitroom.tuning.profiles import book as profile_preview
from fitroom.tuning.profiles.book import ListedProfile, ProfileTarget
from fitroom.tuning.profiles.toml_file import no_such_key, parse_setting, setting_key, write_profile

_model = click.argument("model")
_name = click.argument("name")
_default = click.option("--default", "is_default", is_flag=True, help="Make it the default.")
_replace = click.option("--replace", "overwrite", is_flag=True, help="Replace one of that name.")


@click.group("profile", invoke_without_command=True)
@json_option
@click.pass_context
def command(context: click.Context, as_json: bool) -> None:
    """List and manage profiles: named settings for a model on this computer."""
    if context.invoked_subcommand is None:
        context.invoke(list_profiles, as_json=as_json)


@contextmanager
def _opened(
    model: str, yes: bool = False, engine: str | None = None
) -> Iterator[tuple[ProfileTarget, Task]]:
    with terminal_task(yes) as task, closing(Client(click.get_current_context().obj)) as client:
        yield book.open_target(client, model, task, engine), task


@contextmanager
def _found(model: str, name: str) -> Iterator[tuple[ProfileTarget, ListedProfile, Task]]:
    with _opened(model) as (target, task):
        yield target, book.profile_called(target, name, task), task


def _profile_json(profile: Profile, stale: Sequence[str] = ()) -> dict[str, Any]:
    return {
        "name": profile.name,
        "model": profile.origin.model,
        "default": profile.is_default,
        "tuned": profile.tuned,
        "stale": bool(stale),
        "stale_reasons": list(stale),
        "settings": chosen(profile.options),
        "machine": asdict(profile.origin.hardware),
        "engine": profile.origin.engine,
        "note": profile.note,
    }


def _done(as_json: bool, sentence: str, profile: Profile | None, notes: Sequence[str] = ()) -> None:
    if as_json:
        print_json({"profile": profile and _profile_json(profile), "notes": list(notes)})
    else:
        click.echo(printable("\n".join((*notes, sentence))))


def _saved(as_json: bool, profile: Profile, notes: Sequence[str] = ()) -> None:
    _done(as_json, f"Saved “{profile.name}”: {describe(chosen(profile.options))}.", profile, notes)


def _assigned(options: LaunchOptions, assignments: Sequence[str]) -> LaunchOptions:
    for assignment in assignments:
        word, equals, text = assignment.partition("=")
        key = setting_key(word)
        if key not in OPTIONS:
            raise click.UsageError(f"{word}: {no_such_key(key, OPTIONS)}")
        if not equals:
            raise click.UsageError(f"Write {key}=VALUE, or {key}=auto.")
        try:
            options = replace(options, **{key: parse_setting(key, text)})
        except ValueError as error:
            raise click.UsageError(f"{key}: {error}.") from error
    return options


@command.command("list")
@click.argument("model", required=False)
@json_option
def list_profiles(as_json: bool, model: str | None = None) -> None:
    """List every profile, or those that are offered for one model."""
    if model:
        with _opened(model) as (target, task):
            profiles = book.profiles_of(target, task)
    else:
        with terminal_task() as task:
            profiles = book.every_profile(click.get_current_context().obj, task)
    if as_json:
        print_json(
            {"profiles": [_profile_json(listed.profile, listed.stale) for listed in profiles]}
        )
    elif profiles:
        rows = (
            (o.profile.origin.model, o.profile.name, o.marks, describe(chosen(o.profile.options)))
            for o in profiles
        )
        print_table(("Model", "Profile", "", "Settings"), rows)
    else:
        click.echo("No profiles yet. `fitroom tune MODEL` or `fitroom profile create` makes one.")


@command.command("show")
@_model
@_name
@json_option
def show(model: str, name: str, as_json: bool) -> None:
    """Show every setting beside its automatic value, and how the profile fits now."""
    with _opened(model) as (target, task):
        listed = book.profile_called(target, name, task)
        preview = profile_preview.preview(target, listed.options, task)
    plan = preview.launch.plan
    if as_json:
        described = _profile_json(listed.profile, listed.stale)
        print_json({"profile": described, "plan": plan_json(plan, list(preview.argv))})
        return
    rows = (
        (key, setting.show(getattr(listed.options, key)), preview.automatic_text(key))
        for key, setting in OPTIONS.items()
    )
    print_table(("Setting", "Value", "Automatic"), rows)
    fit = ", ".join(filter(None, (verdict_words(plan), speed_words(plan))))
    lines = [f"\n{fit}.", listed.profile.note, *plan.warnings]
    lines += (f"Stale: {reason}." for reason in listed.stale)
    click.echo(printable("\n".join(filter(None, lines))))


@command.command("create")
@_model
@_name
@click.option("--set", "assignments", metavar="KEY=VALUE", multiple=True, help="Any other setting.")
@_default
@_replace
@json_option
@launch_options
def create(
    model: str,
    name: str,
    given: GivenOptions,
    assignments: tuple[str, ...],
    is_default: bool,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Make a profile. What is not set stays automatic."""
    options = _assigned(LaunchOptions(**given), assignments)
    with _opened(model, engine=options.engine) as (target, task):
        profile = Profile(name, options, target.origin, is_default)
        profile = book.create(target, profile, task, overwrite)
    _saved(as_json, profile)


@command.command("set")
@_model
@_name
@click.argument("assignments", nargs=-1, required=True, metavar="KEY=VALUE...")
@json_option
def set_values(model: str, name: str, assignments: tuple[str, ...], as_json: bool) -> None:
    """Change settings. KEY=auto resets one to automatic."""
    with _found(model, name) as (target, listed, task):
        profile = book.change(target, listed, _assigned(listed.options, assignments), task)
    _saved(as_json, profile)


@command.command("duplicate")
@_model
@_name
@click.argument("new_name")
@json_option
def duplicate(model: str, name: str, new_name: str, as_json: bool) -> None:
    """Copy a profile under a new name."""
    with _found(model, name) as (target, listed, task):
        profile = book.duplicate(target, listed, new_name, task)
    _saved(as_json, profile)


@command.command("rename")
@_model
@_name
@click.argument("new_name")
@json_option
def rename(model: str, name: str, new_name: str, as_json: bool) -> None:
    """Give a profile another name."""
    with _found(model, name) as (target, listed, _):
        profile = book.rename(target.workspace, listed, new_name)
    _done(as_json, f"Renamed “{listed.profile.name}” to “{profile.name}”.", profile)


@command.command("delete")
@_model
@_name
@json_option
@yes_option
def delete(model: str, name: str, as_json: bool, yes: bool) -> None:
    """Delete a profile, even one whose model has gone."""
    workspace = click.get_current_context().obj
    with terminal_task(yes) as task, closing(Client(workspace)) as client:
        listed = book.delete_called(client, model, name, task)
    _done(as_json, f"Deleted “{listed.profile.name}”.", listed.profile)


@command.command("default")
@_model
@_name
@json_option
def default(model: str, name: str, as_json: bool) -> None:
    """Use a profile whenever the model runs. The name `automatic` stands for none."""
    with _opened(model) as (target, task):
        listed = None
        if name.casefold() != AUTOMATIC:
            listed = book.profile_called(target, name, task)
        profile = book.set_default(target, listed, task)
    what = f"“{profile.name}”" if profile else "The automatic plan"
    _done(as_json, f"{what} is now the default for {target.model.name}.", profile)


@command.command("export")
@_model
@_name
@click.argument("file", required=False, type=click.Path(dir_okay=False, path_type=Path))
@json_option
def export(model: str, name: str, file: Path | None, as_json: bool) -> None:
    """Write a profile as TOML, to FILE or to standard output."""
    with _found(model, name) as (_, listed, _):
        text = write_profile(listed.profile)
    if file:
        exchange.export_file(listed.profile, file)
    if as_json:
        print_json({"path": file, "toml": text})
    else:
        click.echo(printable(f"Wrote {file}." if file else text.rstrip()))


@command.command("import")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--model", metavar="MODEL", help="For this model, and not the one in the file.")
@click.option("--name", metavar="NAME", help="Under this name.")
@_default
@_replace
@json_option
@yes_option
def import_file(
    file: Path,
    model: str | None,
    name: str | None,
    is_default: bool,
    overwrite: bool,
    as_json: bool,
    yes: bool,
) -> None:
    """Read a profile from a TOML file. Raw flags are shown for approval first."""
    read = exchange.read_file(file)
    model = model or read.model
    if not model:
        raise FitroomError("bad_profile", f"{file} names no model. Give one with --model.")
    engine = None if exchange.foreign(read.options.engine) else read.options.engine
    with _opened(model, yes, engine) as (target, task):
        profile = exchange.adopt(target, replace(read, name=name or read.name), task)
        profile = replace(profile, is_default=is_default)
        profile = book.create(target, profile, task, overwrite)
    _saved(as_json, profile)


@command.command("paste")
@_model
@_name
@click.argument("text", required=False, metavar="[COMMAND]")
@_default
@_replace
@json_option
def paste(
    model: str, name: str, text: str | None, is_default: bool, overwrite: bool, as_json: bool
) -> None:
    """Make a profile of a llama-server command, given in quotes or on standard input."""
    if text in (None, "-"):
        text = decode_text(sys.stdin.buffer.read(4 * MAX_COMMAND_CHARACTERS + 8))
    with _opened(model) as (target, task):
        pasted = exchange.read_pasted(target, text or "")
        profile = Profile(name, pasted.options, target.origin, is_default)
        profile = book.create(target, profile, task, overwrite)
    _saved(as_json, profile, pasted.notes)


@command.command("command")
@_model
@click.option(
    "--shell",
    type=click.Choice(SHELLS, case_sensitive=False),
    default=OWN_SHELL,
    help="The shell to quote for.",
)
@profile_option
@json_option
@launch_options
def shell_command(
    model: str, given: GivenOptions, shell: str, profile: str | None, as_json: bool
) -> None:
    """Print the llama-server command of a plan, to run without Fitroom."""
    with terminal_task() as task:
        snapshot = Snapshot(click.get_current_context().obj)
        preview = plan_preview(snapshot, Request(model, given, profile), task)
        for warning in preview.launch.plan.warnings:
            task.tell(warning)
    text = write_command(preview.argv, shell)
    if as_json:
        print_json({"command": text, "argv": preview.argv})
    else:
        click.echo(printable(text))
