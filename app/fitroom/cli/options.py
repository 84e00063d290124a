"""The options that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from fitroom.domain.options import KV_TYPES, Aim, LaunchOptions

MAX_CONTEXT = 16_777_216
MAX_DRAFT_TOKENS = 16
_COMMAND_LINE = click.core.ParameterSource.COMMANDLINE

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
    "--depth", type=click.IntRange(0, MAX_CONTEXT), default=0, help="Tokens already in the context."
)
engine_option = click.option("--engine", metavar="X", help="An engine's name, a program or a URL.")
profile_option = click.option("--profile", metavar="NAME", help="Start from this profile.")


def _draft_tokens(_: click.Context, __: click.Parameter, text: str | None) -> int | None:
    words = {"auto": None, "off": 0} | {str(n): n for n in range(MAX_DRAFT_TOKENS + 1)}
    if (word := (text or "auto").lower()) not in words:
        raise click.BadParameter(f"use auto, off or 1 to {MAX_DRAFT_TOKENS}, not {text!r}.")
    return words[word]


_WISH_OPTIONS = (
    engine_option,
    click.option(
        "--aim",
        type=click.Choice(Aim, case_sensitive=False),
        help="chat: 32K of context and fast answers. agent: 128K and fast prompts.",
    ),
    click.option(
        "--ctx", "context", type=click.IntRange(1, MAX_CONTEXT), help="Tokens for each request."
    ),
    click.option("--slots", type=click.IntRange(1, 256), help="Requests at once."),
    click.option("--kv", type=click.Choice(KV_TYPES, case_sensitive=False), help="KV cache type."),
    click.option("--mtp", metavar="auto|off|N", callback=_draft_tokens, help="Tokens to draft."),
    click.option("--n-cpu-moe", type=click.IntRange(0), help="Layers whose experts stay in RAM."),
    click.option("--vision", is_flag=True, help="Load the projector, so that it can see images."),
    click.option(
        "--reserve", "reserve_mib", type=click.IntRange(0), help="MiB to leave free on each GPU."
    ),
    click.option("--rpc", metavar="HOST:PORT", multiple=True, help="Use this worker's memory too."),
    click.argument("raw_flags", nargs=-1, metavar="[-- FLAGS]"),
)


def launch_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gather the planning options into `wishes`. Put it below the command's own arguments."""

    @functools.wraps(command)
    def with_options(*arguments: Any, **options: Any) -> None:
        given = {name: options.pop(name, None) for name in LaunchOptions.__dataclass_fields__}
        if given["raw_flags"] and not given["raw_flags"][0].startswith("-"):
            extra = given["raw_flags"][0]
            raise click.UsageError(f"Unexpected argument {extra!r}. Quote text that has spaces.")
        # Typing a default is a wish too: it overrides a profile.
        typed = click.get_current_context().get_parameter_source
        at_default = {"mtp": given["mtp"] is None, "aim": given["aim"] is Aim.CHAT}
        given["reset"] = tuple(
            name for name, it_is in at_default.items() if it_is and typed(name) is _COMMAND_LINE
        )
        given = LaunchOptions(**{name: value for name, value in given.items() if value is not None})
        command(*arguments, given=given, **options)

    return functools.reduce(lambda inner, add: add(inner), reversed(_WISH_OPTIONS), with_options)
