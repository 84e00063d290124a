"""Reads the definitions of MCP servers from the usual `mcpServers` JSON, and saves them."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, ClassVar
from urllib.parse import urlsplit

import msgspec

from fitroom.chat.tools.masking import Mask, is_secret_name, secrets_in_arguments, secrets_in_value
from fitroom.chat.tools.variables import Variables
from fitroom.core.errors import FitroomError
from fitroom.launch.shell import join_flags
from fitroom.storage.files import strict_json
from fitroom.storage.workspace import Workspace

MAX_SERVERS = 50
MAX_JSON_CHARS = 200_000


@dataclass(frozen=True)
class ToolServer:
    name: str
    command: str = ""
    args: tuple[str, ...] = ()
    env: dict[str, str | int | float | bool] = field(default_factory=dict, repr=False)
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    type: str = ""
    disabled: bool = False
    entered: dict[str, str] = field(default_factory=dict, repr=False)  # for its variables

    @property
    def description(self) -> str:
        """How the server is started, without the values of its variables and headers."""
        if self.url:
            sent = f", with the headers {', '.join(self.headers)}" if self.headers else ""
            return f"Connects to {self.url}{sent}"
        words = [*(f"{name}=…" for name in self.env), join_flags([self.command, *self.args])]
        folder = f" in {self.cwd}" if self.cwd else ""
        return f"Runs {' '.join(words)}{folder}"

    @property
    def variables(self) -> dict[str, str]:
        return {k: v if isinstance(v, str) else str(v).lower() for k, v in self.env.items()}

    @property
    def missing_variables(self) -> list[str]:
        """The variables that have no value, and that the user must be asked for."""
        _, variables = self._filled()
        return variables.missing

    @property
    def mask(self) -> Mask:
        """What hides this server's secrets, including those that its variables bring in."""
        filled, variables = self._filled()
        secrets = [*secrets_in_arguments([filled.url, *filled.args])]
        for values in (filled.variables, filled.headers, variables.used):
            for name, value in values.items():
                secrets += secrets_in_value(name, value)
        return Mask(secrets)

    @property
    def warning(self) -> str:
        """A sentence about a secret in its arguments, or nothing if there is none."""
        filled, variables = self._filled()
        words = " ".join(filled.args)
        awaits_secret = any(name in words and is_secret_name(name) for name in variables.missing)
        if self.mask.text(words) == words and not awaits_secret:
            return ""
        return (
            f"The arguments of “{self.name}” seem to hold a key. Other programs and users of this "
            "computer can read a command line, so put it under “env” if the server takes it there."
        )

    def with_entered(self, values: Mapping[str, str]) -> "ToolServer":
        """Return a copy that keeps the user's values for its missing variables."""
        missing = self.missing_variables
        entered = {name: value.strip() for name, value in values.items() if name in missing}
        return replace(self, entered=self.entered | entered)

    def with_variables_filled(self) -> "ToolServer":
        """Return a copy that is ready to start. Raise FitroomError if a variable has no value."""
        filled, variables = self._filled()
        if variables.missing:
            names = ", ".join(f"${{{name}}}" for name in variables.missing)
            message = (
                f"The tool server “{self.name}” has no value for {names}. Set it in the "
                "environment, write it in the JSON, or add the server again to be asked for it."
            )
            raise FitroomError("bad_tools", message)
        _check_address(filled)
        return filled

    def _filled(self) -> tuple["ToolServer", Variables]:
        variables = Variables(self.entered)
        fill = variables.fill
        env = {fill(name): fill(value) for name, value in self.variables.items()}
        variables.known |= env
        # mcp-remote fills in its headers itself, which keeps a key off its command line.
        fills_headers = any("mcp-remote" in word for word in (self.command, *self.args))
        args = [
            fill(word, env if fills_headers and before == "--header" else None)
            for before, word in pairwise(("", *self.args))
        ]
        filled = replace(
            self,
            command=fill(self.command),
            args=tuple(args),
            env=dict(env),
            cwd=self.cwd and os.path.expanduser(fill(self.cwd)),  # noqa: PTH111 (never raises)
            url=fill(self.url),
            headers={fill(name): fill(value) for name, value in self.headers.items()},
        )
        return filled, variables


def read_servers(text: str) -> list[ToolServer]:
    """Parse the enabled servers from a whole file, or from the fragment that a README shows."""
    if len(text) > MAX_JSON_CHARS:
        raise _refused(f"it is longer than {MAX_JSON_CHARS:,} characters")
    text = re.sub(r"(?m)^\ufeff?[ \t]*```.*", "", text)  # copied with its Markdown fence
    text = strict_json(text).strip("\ufeff \t\r\n,")
    if text.startswith('"'):  # a fragment without its outer braces
        text = f"{{{text}}}"
    try:
        found = msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise _refused(str(error) if text else "it is empty") from error
    for wrapper in ("mcp", "mcpservers", "servers"):
        inner = _lowered(found).get(wrapper)
        if isinstance(inner, dict) and not {"command", "url"} & _lowered(inner).keys():
            found = inner
    if len(found) > MAX_SERVERS:
        raise _refused(f"it has more than {MAX_SERVERS} servers")
    servers = [_server(name, entry) for name, entry in found.items()]
    servers = [server for server in servers if not server.disabled]
    if not servers:
        raise _refused("it has no server under “mcpServers” that is not disabled")
    return servers


def _server(name: str, entry: object) -> ToolServer:
    if not isinstance(entry, dict):
        raise _refused(f"“{name}” is not a server. Each needs a name, and a command or a url")
    fields = _lowered(entry)
    url = fields.get("url") or fields.get("serverurl") or fields.get("httpurl") or ""
    try:
        named = {**fields, "name": " ".join(name.split())[:64], "url": url, "entered": {}}
        server = msgspec.convert(named, ToolServer, strict=False)
        server = replace(server, command=server.command.strip(), url=server.url.strip())
    except ValueError as error:
        raise _refused(f"in “{name}”: {str(error).replace('`$.', '`')}") from error
    if not server.name or bool(server.command) == bool(server.url):
        raise _refused(f"“{name}” needs a name, and either a command or a url")
    if fields.get("envfile"):
        raise _refused(f"the envFile of “{name}” is not read. Put its variables under “env”")
    if "${" not in server.url:  # otherwise it is checked when it has been filled in
        _check_address(server)
    return server


def _check_address(server: ToolServer) -> None:
    try:
        address = urlsplit(server.url)
    except ValueError as error:
        raise _refused(f"the url of “{server.name}” is not a valid address") from error
    if server.url and not (address.scheme in ("http", "https") and address.hostname):
        raise _refused(f"the url of “{server.name}” must begin with http:// or https://")


def _lowered(entry: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in entry.items() if value is not None}


def _refused(cause: str) -> FitroomError:
    return FitroomError("bad_tools", f"The tool servers cannot be read: {cause.rstrip('.')}.")


@dataclass(frozen=True)
class _ServerNames:
    SECTION: ClassVar[str] = "tools"
    servers: tuple[str, ...] = ()


class SavedServers:
    """The saved tool servers. The settings hold only their names.

    A key may be in a variable, a header, an argument or the address, so the whole definition is
    stored as a secret.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    def names(self) -> tuple[str, ...]:
        return self._workspace.settings.read(_ServerNames).servers

    def get(self, name: str) -> ToolServer:
        stored = self._workspace.secrets.get(f"mcp:{name}")
        if not stored:
            message = f"The tool server “{name}” is not in the keyring. Unlock that or add it."
            raise FitroomError("no_tool_server", message)
        return msgspec.json.decode(stored, type=ToolServer)

    def is_in_plain_file(self, name: str) -> bool:
        return self._workspace.secrets.is_in_file(f"mcp:{name}")

    def add(self, servers: Sequence[ToolServer]) -> None:
        def added(now: _ServerNames) -> dict[str, object]:
            names = tuple(dict.fromkeys([*now.servers, *(server.name for server in servers)]))
            if len(names) > MAX_SERVERS:
                raise FitroomError("bad_tools", f"The limit is {MAX_SERVERS} tool servers.")
            return {"servers": names}

        # Check the limit first, so that no secret is stored for a server that is refused.
        added(self._workspace.settings.read(_ServerNames))
        for server in servers:
            self._workspace.secrets.set(f"mcp:{server.name}", msgspec.json.encode(server).decode())
        self._workspace.settings.change(_ServerNames, added)

    def remove(self, name: str) -> None:
        self._workspace.settings.change(
            _ServerNames, lambda now: {"servers": tuple(n for n in now.servers if n != name)}
        )
        self._workspace.secrets.set(f"mcp:{name}", None)
