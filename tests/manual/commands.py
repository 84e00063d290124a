"""`python -m tests.manual.commands` writes each command's help into docs/command-line.md."""

from pathlib import Path

import click

from fitroom.cli.main import commands

PAGE = Path(__file__).parents[2] / "docs" / "command-line.md"
MARK = "<!-- Generated from here on by: python -m tests.manual.commands -->\n"


def sections(command, name, parent=None, depth=2):
    settings = {"terminal_width": 96, "max_content_width": 96, **command.context_settings}
    context = command.context_class(command, parent, name, **settings)
    yield f"\n{'#' * depth} {context.command_path}\n\n```\n{command.get_help(context)}\n```\n"
    if isinstance(command, click.Group):
        for child in command.list_commands(context):
            yield from sections(command.get_command(context, child), child, context, depth + 1)


def page():
    written = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    return written + MARK + "".join(sections(commands, "fitroom"))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
