"""HTTP sessions that a cancel token can interrupt."""

import ipaddress
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import requests
import truststore

from fitroom import __version__
from fitroom.core.cancel import Cancel
from fitroom.core.errors import FitroomError
from fitroom.net.sockets import InterruptibleAdapter

truststore.inject_into_ssl()  # a company's own root certificates live in the system's store
# GNOME writes socks://, and Python calls the SOCKS proxy of Windows socks4://, whatever it speaks.
_PROXY_SCHEMES = {"": "http", "socks": "socks5h", "socks4": "socks5"} | {
    scheme: scheme for scheme in ("http", "https", "socks5", "socks5h")
}


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def proxy_for(url: str) -> str | None:
    """The proxy that the environment or the system names for this address."""
    proxy = requests.utils.select_proxy(url, requests.utils.get_environ_proxies(url))
    if not proxy:
        return None
    scheme, _, place = proxy.rpartition("://")
    scheme = _PROXY_SCHEMES.get(scheme.lower(), "")
    with suppress(ValueError):
        if scheme and (parts := urlsplit(f"{scheme}://{place}")).hostname and parts.port != 0:
            return parts.geturl()
    message = (
        "The proxy that is set is not an http://, https:// or socks5:// address. "
        "Correct HTTPS_PROXY, ALL_PROXY or the system's setting."
    )
    raise FitroomError("bad_proxy", message)


def certificate_bundle() -> str:
    """What is trusted besides the system's store. A removed program often leaves its variable."""
    named = (os.environ.get(name, "") for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"))
    return next(filter(os.path.exists, named), requests.utils.DEFAULT_CA_BUNDLE_PATH)


class _Session(requests.Session):
    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        if self.trust_env:
            proxy = proxy_for(request.url or "")
            options["proxies"] = {"all": proxy} if proxy else {}
            options["verify"] = certificate_bundle()
        return super().send(request, **options)

    def rebuild_auth(
        self, prepared_request: requests.PreparedRequest, response: requests.Response
    ) -> None:
        """Follow a redirect to the letter: requests respells escapes, which breaks a signature."""
        location = response.headers["Location"]
        if re.fullmatch(r"https?://[!-~]+", location):
            prepared_request.url = location
        super().rebuild_auth(prepared_request, response)  # type: ignore[no-untyped-call]


@contextmanager
def session(cancel: Cancel, direct: bool = False) -> Iterator[requests.Session]:
    """A session whose requests end with Cancelled as soon as that is requested.

    Ask for `direct` to reach an engine on this computer, which a configured proxy would capture.
    """
    adapter = InterruptibleAdapter(cancel, nearby=direct)
    with _Session() as client, cancel.calling(adapter.interrupt):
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
