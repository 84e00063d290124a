"""Sets up the HTTP client that huggingface_hub uses, and asks it for the hf program's login.

By default it has no time limit, and sleeps silently through a 429 or a dead network. Here such
failures are raised, so that our retries can show their wait and be cancelled.
"""

import functools
import logging
import re
import ssl
from collections.abc import Callable
from contextlib import closing, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

import httpx2
import socksio
import truststore
from huggingface_hub import constants, get_token, set_client_factory

from fitroom.core.cancel import Cancel
from fitroom.core.errors import FitroomError
from fitroom.net.http import certificate_bundle, is_loopback, proxy_for
from fitroom.net.retry import RetryPolicy, check_not_busy, host_of, network_failure, untrusted
from fitroom.net.sockets import run_in_thread
from fitroom.storage.files import read_text

T = TypeVar("T")
MAX_ANSWER_BYTES = 20_000_000
_call: ContextVar[tuple[str, RetryPolicy, Cancel]] = ContextVar("call")


def on_hub(ask: Callable[[], T], endpoint: str, policy: RetryPolicy, cancel: Cancel) -> T:
    """Run a call to huggingface_hub on a thread, so that a cancel ends the wait at once."""

    def work() -> T:
        _call.set((endpoint, policy, cancel))
        return ask()

    return run_in_thread(work, cancel)


def stored_login() -> tuple[str, str]:
    """Return the hf program's token, or "" if there is none, and the path of its file.

    A token that is about to expire is renewed.
    """
    path = constants.HF_TOKEN_PATH
    token = ""
    if not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN:
        with suppress(OSError, FitroomError):
            try:
                token = get_token() or ""
                token.encode("ascii")
            except UnicodeError:  # the library cannot read a file that PowerShell or Notepad wrote
                token = read_text(Path(path)).strip()
    if not re.fullmatch(r"[!-~]*", token):
        token = ""
    return token, path


def too_large(limit: str) -> FitroomError:
    return FitroomError("too_large", f"The hub's listing is over the limit of {limit}.")


class _Transport(httpx2.BaseTransport):
    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        url = str(request.url)
        endpoint, policy, cancel = _call.get((url, RetryPolicy(stall_s=10), Cancel()))
        cancel.check()
        if request.url.netloc != httpx2.URL(endpoint).netloc:  # a mirror may link to another hub
            request.headers.pop("Authorization", None)
        timeout = httpx2.Timeout(policy.stall_s, connect=policy.connect_s)
        request.extensions["timeout"] = timeout.as_dict()
        # Looked up each time, because people switch a proxy on while the window is open.
        host = host_of(url)
        proxy = None if is_loopback(url) else proxy_for(url)
        trusted = _certificates(certificate_bundle())
        try:
            with httpx2.HTTPTransport(trusted, proxy=proxy) as transport:
                return _read_whole(transport.handle_request(request), request)
        except httpx2.ReadTimeout as error:
            raise network_failure("stalled", host) from error
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            if "cert" in repr(error.__cause__).lower():
                raise untrusted(host) from error
            raise network_failure("proxy" if proxy else "offline", host) from error
        except socksio.SOCKSError as error:  # such as an HTTP proxy that was called a SOCKS one
            raise network_failure("proxy", host) from error
        except httpx2.RequestError as error:
            raise network_failure("lost", host) from error


@functools.cache
def _certificates(bundle: str) -> ssl.SSLContext:
    """Return a TLS context that trusts the same certificates as downloads do.

    httpx2's own default fails if SSL_CERT_FILE names no file.
    """
    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if Path(bundle).is_dir():
        context.load_verify_locations(None, bundle)
    else:
        context.load_verify_locations(bundle, None)
    return context


def _read_whole(response: httpx2.Response, request: httpx2.Request) -> httpx2.Response:
    response.request = request
    body = bytearray()
    with closing(response):
        check_not_busy(response)
        for chunk in response.iter_bytes():
            body += chunk
            if len(body) > MAX_ANSWER_BYTES:
                raise too_large(f"{MAX_ANSWER_BYTES // 10**6} MB")
    response.headers.pop("Content-Encoding", None)
    return httpx2.Response(response.status_code, headers=response.headers, content=bytes(body))


constants.HF_HUB_DISABLE_TELEMETRY = True
logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it prints on the terminal
set_client_factory(lambda: httpx2.Client(transport=_Transport(), follow_redirects=True))
