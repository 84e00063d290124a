"""The command lines that the user has added, and how one is filled in for a start."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from fitroom.core.errors import FitroomError
from fitroom.storage.workspace import Workspace

PLACEHOLDERS = ("model", "port", "context", "key", "repo", "quant")
PLACEHOLDER = re.compile(r"\{(\w+)\}")
# The variables from which these programs take their keys. Every command gets them all, since it
# may be a script that starts one of these.
KEY_VARIABLES = {
    "llama-server": "LLAMA_API_KEY",
    "splash": "SPLASH_API_KEY",
    "strata": "STRATA_API_KEY",
    "vllm": "VLLM_API_KEY",
}
# Windows runs a batch file through cmd, which acts on these characters even inside an argument.
_SPECIAL_TO_CMD = re.compile(r'["%!^&|<>\r\n]')


@dataclass(frozen=True)
class SavedCommand:
    program: str
    arguments: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)
    folder: str | None = None  # Where it runs, which gives its relative paths their meaning.
    model: str | None = None  # The ref of the only model that it may run, if there is one.

    def takes(self, placeholder: str) -> bool:
        """Return whether this placeholder stands in an argument or a variable."""
        texts = (*self.arguments, *self.variables.values())
        return any(f"{{{placeholder}}}" in text for text in texts)

    @property
    def shows_key(self) -> bool:
        """Whether the key is in an argument, where other users of the computer can read it."""
        return any("{key}" in argument for argument in self.arguments)

    def argv(self, values: Mapping[str, str]) -> tuple[str, ...]:
        """Return the program and its arguments. A placeholder without a value stays as it is."""
        if self.program.lower().endswith((".bat", ".cmd")):
            for name, value in values.items():
                if self.takes(name):
                    _check_for_batch_file(value)
        return (self.program, *(_filled(argument, values) for argument in self.arguments))

    def environment(self, values: Mapping[str, str]) -> dict[str, str]:
        """Return the variables to add for a start."""
        keys = dict.fromkeys(KEY_VARIABLES.values(), values["key"])
        return keys | {name: _filled(text, values) for name, text in self.variables.items()}


@dataclass(frozen=True)
class CommandSettings:
    SECTION: ClassVar[str] = "commands"
    engines: dict[str, SavedCommand] = field(default_factory=dict)  # By name.


def saved_commands(workspace: Workspace) -> dict[str, SavedCommand]:
    """Return the command engines by their names."""
    return workspace.settings.read(CommandSettings).engines


def _filled(text: str, values: Mapping[str, str]) -> str:
    """There is one pass, so braces in a model's path are never taken for a placeholder."""
    return PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), text)


def _check_for_batch_file(value: str) -> None:
    special = _SPECIAL_TO_CMD.search(value)
    if special:
        message = (
            f"A batch file would take the {special[0]!r} in {value} for a command. Rename the "
            "file or its folder, or have the engine's command start the program itself."
        )
        raise FitroomError("bad_command", message)
