"""Who may use the server: the key, and the checks of Host and Origin that keep web pages out."""

import hmac
import ipaddress
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from urllib.parse import urlsplit

from fitroom.core.errors import FitroomError

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_CONTAINER_NAMES = ("host.docker.internal", "host.containers.internal", "host.lima.internal")
_CURE = "To allow it, add its address to browser_origins, under server in settings.json."


class OriginRefused(FitroomError):
    def __init__(self, origin: str) -> None:
        self.origin = "".join(filter(str.isprintable, origin[:200]))
        super().__init__("forbidden", f"Pages from {self.origin} are not allowed. {_CURE}")


@dataclass(frozen=True)
class Access:
    api_key: str = field(repr=False)
    origins: tuple[str, ...] = ("localhost",)
    is_shared: bool = False  # Others then know this computer by names that we cannot list.

    def has_key(self, headers: Mapping[str, str]) -> bool:
        given = (given_key(headers), headers.get("X-Api-Key", ""))
        key = self.api_key.encode()
        return bool(key) and any(
            hmac.compare_digest(each.encode(errors="replace"), key) for each in given
        )

    def check_sender(self, headers: Mapping[str, str], is_preflight: bool) -> None:
        host = _host_name(f"//{headers.get('Host', 'localhost')}")
        origin = headers.get("Origin", "")
        if not (self.is_shared or "*" in self.origins or self._is_our_name(host)):
            raise FitroomError("forbidden", f"This server is not called “{host[:80]}”. {_CURE}")
        # Editors and desktop apps send schemes of their own, which no web page can. One that
        # sends a preflight obeys the browser's rules, and would fail without saying why.
        is_page = origin.lower().startswith(("http:", "https:", "null"))
        if origin and (is_page or is_preflight) and not self.may_read(headers):
            raise OriginRefused(origin)

    def may_read(self, headers: Mapping[str, str]) -> bool:
        """Return whether a browser may show the answer to the page that asked."""
        origin = headers.get("Origin", "").lower()
        listed = {each.lower().rstrip("/") for each in self.origins}
        return bool(origin) and (
            not listed.isdisjoint(("*", origin))
            or origin.partition("://")[2] == headers.get("Host", "").lower()
            or ("localhost" in listed and _host_name(origin) in _LOOPBACK_NAMES)
        )

    def _is_our_name(self, host: str) -> bool:
        with suppress(ValueError):
            return bool(ipaddress.ip_address(host))  # Others can point only a name at us.
        listed = (_host_name(each if "://" in each else f"//{each}") for each in self.origins)
        return host.endswith(".localhost") or host in (*_own_names(), *listed)


@cache
def _own_names() -> tuple[str, ...]:
    name = socket.gethostname().lower()
    return ("localhost", name, f"{name}.local", *_CONTAINER_NAMES)


def _host_name(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "?").rstrip(".")
    except ValueError:
        return "?"


def given_key(headers: Mapping[str, str]) -> str:
    return headers.get("Authorization", "").rpartition(" ")[2]
