"""`python -m tests.manual.commands` writes each command's help into docs/command-line.md."""

from pathlib import Path

import click

from fitroom.cli.main import commands
from fitroom.cli.options import LaunchOption, launch_options_help

PAGE = Path(__file__).parents[2] / "docs" / "command-line.md"
MARK = "<!-- Generated from here on by: python -m tests.manual.commands -->\n"
WIDTH = {"terminal_width": 96, "max_content_width": 96}
SHARED = "It also takes the [launch options](#launch-options).\n"


def sections(command, name, parent=None, depth=2):
    """The launch options stand once, and not under every command that takes them."""
    context = command.context_class(command, parent, name, **WIDTH, **command.context_settings)
    every = command.params
    command.params = [parameter for parameter in every if not isinstance(parameter, LaunchOption)]
    try:
        text, launches = command.get_help(context), len(command.params) < len(every)
    finally:
        command.params = every
    yield f"\n{'#' * depth} {context.command_path}\n\n{SHARED * launches}```\n{text}\n```\n"
    if isinstance(command, click.Group):
        for child in command.list_commands(context):
            yield from sections(command.get_command(context, child), child, context, depth + 1)


def page():
    written = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    options = launch_options_help(click.Context(commands.get_command(None, "plan"), **WIDTH))
    table = options.partition("\n")[2]
    launch = f"\n## Launch options\n\n```\n{table}\n```\n"
    return written + MARK + launch + "".join(sections(commands, "fitroom"))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
