"""The options that several commands share."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from fitroom.core.option_types import Count, FilePath, OneOf, Switch, Words
from fitroom.core.options import OPTIONS, WHOLE_CONTEXT, Option

_Command = Callable[..., None]
_COMMAND_LINE = click.core.ParameterSource.COMMANDLINE
_METAVARS = {Count: "N", FilePath: "FILE", Words: "A,B"}

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
yes_option = click.option(
    "--yes", "-y", is_flag=True, help="Take the first choice of any question."
)
machine_option = click.option(
    "--machine",
    "machine_file",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Plan for the machine in this file, or for a preset such as rtx-3060.",
)
depth_option = click.option(
    "--depth",
    type=click.IntRange(0, WHOLE_CONTEXT),
    default=0,
    help="Tokens already in the context.",
)
engine_option = click.option("--engine", metavar="X", help=OPTIONS["engine"].help)
profile_option = click.option("--profile", metavar="NAME", help="Start from this profile.")


class FiniteRange(click.FloatRange):
    """Click's own lets nan pass every range."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


class LaunchOption(click.Option):
    """An entry of the option table. The help of a command lists only the common ones."""

    def __init__(self, names: list[str], entry: Option, **more: Any) -> None:
        super().__init__(names, help=entry.help, hidden=entry.advanced, **more)
        self.entry = entry


def _from_table(entry: Option) -> Callable[[_Command], _Command]:
    names = [f"--{word.replace('_', '-')}" for word in (*entry.aliases, entry.key)]
    if isinstance(entry.type, Switch):
        switch = f"{names[0]}/--no-{names[0][2:]}"
        return click.option(switch, entry.key, cls=LaunchOption, entry=entry, default=None)

    def read(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> Any:
        try:
            values = [entry.parse(text) for text in texts] or [entry.default]
        except ValueError as error:
            raise click.BadParameter(f"{error}.") from error
        return sum(values, ()) if isinstance(entry.type, Words) else values[-1]

    choices = "|".join(entry.type.choices) if isinstance(entry.type, OneOf) else "X"
    metavar = _METAVARS.get(type(entry.type), choices if len(choices) < 30 else "TYPE")
    more: dict[str, Any] = {"multiple": True, "callback": read, "metavar": metavar}
    return click.option(*names, entry.key, cls=LaunchOption, entry=entry, **more)


def _show_every_option(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        click.echo(launch_options_help(context))
        context.exit()


def launch_options_help(context: click.Context) -> str:
    rows = [
        (" / ".join(filter(None, (", ".join(o.opts), *o.secondary_opts))) + value, o.entry.help)
        for o in context.command.params
        if isinstance(o, LaunchOption)
        for value in ["" if o.is_flag else f" {o.metavar}"]
    ]
    formatter = context.make_formatter()
    with formatter.section("Launch options"):
        formatter.write_dl(rows)
    return formatter.getvalue().rstrip()


_LAUNCH_OPTIONS: tuple[Callable[[_Command], _Command], ...] = (
    *(_from_table(entry) for key, entry in OPTIONS.items() if key != "raw_flags"),
    click.option(
        "--help-options",
        is_flag=True,
        is_eager=True,
        expose_value=False,
        callback=_show_every_option,
        help="List every launch option, the rare ones too, and exit.",
    ),
    click.argument("raw_flags", nargs=-1, metavar="[-- FLAGS]"),
)


def launch_options(command: _Command, takes_flags: bool = True) -> _Command:
    """Gather those that were typed into `given`. Put it below the command's own arguments."""

    @functools.wraps(command)
    def with_given(*arguments: Any, **parameters: Any) -> None:
        source = click.get_current_context().get_parameter_source
        values = {key: parameters.pop(key, None) for key in (*OPTIONS, "depth")}
        words = values["raw_flags"]
        if words and not words[0].startswith("-"):
            raise click.UsageError(f"Unexpected argument {words[0]!r}. Quote text that has spaces.")
        given = {key: value for key, value in values.items() if source(key) is _COMMAND_LINE}
        command(*arguments, given=given, **parameters)

    decorated: _Command = with_given
    for add in reversed(_LAUNCH_OPTIONS if takes_flags else _LAUNCH_OPTIONS[:-1]):
        decorated = add(decorated)
    return decorated
