"""HTTP sessions that a cancel token can interrupt."""

import ipaddress
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import requests
import truststore

from fitroom import __version__
from fitroom.domain.cancel import Cancel
from fitroom.transfer.sockets import InterruptibleAdapter

truststore.inject_into_ssl()  # a company's own root certificates live in the system's store


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@contextmanager
def session(cancel: Cancel, direct: bool = False) -> Iterator[requests.Session]:
    """A session whose requests end with Cancelled as soon as that is requested.

    Ask for `direct` to reach an engine on this computer, which a configured proxy would capture.
    """
    adapter = InterruptibleAdapter(cancel, nearby=direct)
    with requests.Session() as client, cancel.calling(adapter.interrupt):
        client.trust_env = not direct
        client.headers["User-Agent"] = f"fitroom/{__version__}"
        client.mount("http://", adapter)
        client.mount("https://", adapter)
        try:
            yield client
        except Exception:
            cancel.check()
            raise
        cancel.check()  # a socket that was shut down can look like the end of the body


def leaves_computer(address: str) -> str | None:
    """What the user must be told before any text is sent there."""
    if is_loopback(address):
        return None
    parts = urlsplit(address)
    how = "" if parts.scheme == "https" else ", without encryption"
    return f"What you send leaves this computer: it goes to {parts.hostname}{how}."
