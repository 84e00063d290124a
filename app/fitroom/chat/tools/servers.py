"""Reads the definitions of MCP servers from the usual `mcpServers` JSON, and saves them."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar
from urllib.parse import urlsplit

import msgspec

from fitroom.core.errors import FitroomError
from fitroom.launch.shell import join_flags
from fitroom.storage.files import strict_json
from fitroom.storage.workspace import Workspace

MAX_SERVERS = 50
MAX_JSON_CHARS = 200_000
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)\}")
_LIKELY_KEY = re.compile(r"(?<![\w-])(?=(?:[A-Za-z_-]*\d){3})[\w-]{20,}", re.ASCII)
_NAMED_SECRET = re.compile(
    r"""(?:(?:key|token|secret|password)["']?[ =:]+["']?|Bearer |://[^/\s:@]*:(?=[^/\s]*@))"""
    r"""([^\s&@"']+)""",
    re.IGNORECASE,
)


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

    def with_variables_filled(self) -> "ToolServer":
        """Return a copy in which ${NAME} and ${env:NAME} are replaced from the environment."""

        def filled(text: str) -> str:
            return _VARIABLE.sub(lambda name: os.environ.get(name[1], name[0]), text)

        return replace(
            self,
            args=tuple(map(filled, self.args)),
            env={name: filled(value) for name, value in self.variables.items()},
            headers={name: filled(value) for name, value in self.headers.items()},
        )

    def without_secrets(self, text: str) -> str:
        """Hide this server's keys in `text`.

        A server's errors quote its address and arguments, and those errors are stored and exported.
        """
        headers = (value.rpartition(" ")[2] for value in self.headers.values())
        words = " ".join([self.url, *self.args])
        keys = (*_LIKELY_KEY.findall(words), *_NAMED_SECRET.findall(words))
        for value in sorted((*self.variables.values(), *headers, *keys), key=len, reverse=True):
            if len(value) >= 8:
                text = text.replace(value, "…")
        return text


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
        named = {**fields, "name": " ".join(name.split())[:64], "url": url}
        server = msgspec.convert(named, ToolServer, strict=False)
        server = replace(server, command=server.command.strip(), url=server.url.strip())
        address = urlsplit(server.url)
    except ValueError as error:
        raise _refused(f"in “{name}”: {str(error).replace('`$.', '`')}") from error
    if not server.name or bool(server.command) == bool(server.url):
        raise _refused(f"“{name}” needs a name, and either a command or a url")
    if server.url and not (address.scheme in ("http", "https") and address.hostname):
        raise _refused(f"the url of “{name}” must begin with http:// or https://")
    return server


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
