"""What a server's failure means: its wording, whether to try again, and how long to wait."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Literal, TypeVar
from urllib.parse import urlsplit

from fitroom.core import units
from fitroom.core.errors import FitroomError, Fix
from fitroom.core.task import Task

if TYPE_CHECKING:
    import httpx2
    import requests

T = TypeVar("T")

_CAUSES = {
    401: "refused the API key",
    403: "does not allow that with this API key",
    404: "has no such model or address",
    408: "waited too long for the request",
    413: "does not accept a message this large",
    429: "is limiting requests",
    503: "is loading or busy",
}


@dataclass(frozen=True)
class RetryPolicy:
    waits_s: tuple[float, ...] = (0.5, 1, 2, 4, 8, 15, 30, 60)  # between tries that gain nothing
    tries_unanswered: int = 3  # a server that never answered is likelier offline than busy
    longest_wait_s: float = 900  # the longest wait that a 429 may ask for
    connect_s: float = 10
    stall_s: float = 30

    @property
    def timeout(self) -> tuple[float, float]:
        return self.connect_s, self.stall_s


class RetryableError(Exception):
    """A failure that another try may cure. `cause` is a sentence without its full stop."""

    def __init__(self, code: str, cause: str, wait_s: float = 0) -> None:
        super().__init__(cause)
        self.code = code
        self.cause = cause
        self.wait_s = wait_s


def host_of(url: str) -> str:
    """Return the URL's host and port, without any user name or password."""
    return urlsplit(url).netloc.rpartition("@")[2]


def check_not_busy(response: "requests.Response | httpx2.Response") -> None:
    """Raise a RetryableError for a status that means "later"."""
    host = host_of(str(response.url))
    status = response.status_code
    if status == 429:
        raise RetryableError("rate_limited", status_words(host, status), asked_wait_s(response))
    if status >= 500 or status == 408:
        raise RetryableError("server_error", status_words(host, status), asked_wait_s(response))


def asked_wait_s(response: "requests.Response | httpx2.Response") -> float:
    """Return how long the server asks us to wait before trying again, or 0."""
    asked = response.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", asked):
        return float(asked)
    try:
        return max(parsedate_to_datetime(asked).timestamp() - time.time(), 0)
    except (ValueError, OverflowError):
        # Hugging Face puts this on every answer, so it is a wait only under a 429.
        window = re.search(r"\bt=([0-9]{1,9})", response.headers.get("RateLimit", ""))
        return float(window[1]) if window and response.status_code == 429 else 0


def untrusted(host: str) -> FitroomError:
    """Return the error for a host whose certificate is not trusted."""
    message = (
        f"The certificate of {host} is not trusted. Check this computer's clock; behind a "
        "company proxy, add its root certificate to the system's store."
    )
    return FitroomError("bad_certificate", message)


def network_failure(
    kind: Literal["proxy", "stalled", "offline", "lost"], host: str
) -> RetryableError:
    code, cause = {
        "proxy": ("offline", f"Cannot reach {host} through the proxy that is set"),
        "stalled": ("stalled", f"{host} stopped answering"),
        "offline": ("offline", f"Cannot reach {host}. Check the network connection"),
        "lost": ("connection_lost", f"The connection to {host} broke"),
    }[kind]
    return RetryableError(code, cause)


def _as_retryable(error: Exception, host: str) -> RetryableError:
    import requests
    import urllib3

    if isinstance(error, RetryableError):
        return error
    # Windows words this in the user's language, but the text also names SSLCertVerificationError.
    if isinstance(error, requests.exceptions.SSLError) and "cert" in str(error).lower():
        raise untrusted(host) from error
    if isinstance(error, requests.exceptions.ReadTimeout | urllib3.exceptions.ReadTimeoutError):
        return network_failure("stalled", host)
    if isinstance(error, requests.exceptions.ConnectionError):
        proxied = isinstance(error, requests.exceptions.ProxyError) or "SOCKS" in str(error)
        return network_failure("proxy" if proxied else "offline", host)
    if isinstance(error, requests.RequestException | urllib3.exceptions.HTTPError):
        return network_failure("lost", host)
    raise error


def retry(
    attempt: Callable[[], T],
    url: str,
    task: Task,
    policy: RetryPolicy,
    waiting: Callable[[str], None],
    gained: Callable[[], int] = lambda: 0,
) -> T:
    """Call `attempt` until it returns, waiting longer after each network failure.

    The count of failures restarts whenever `gained` reaches a new high. `waiting` is given a
    sentence to show during each wait.
    """
    failures = 0
    best = gained()
    answered = False
    while True:
        try:
            return attempt()
        except Exception as error:
            task.cancel.check()
            failure = _as_retryable(error, host_of(url))
        if gained() > best:
            failures = 0
            best = gained()
            answered = True
        answered = answered or failure.code != "offline"
        limit = len(policy.waits_s)
        if not answered:
            limit = min(limit, policy.tries_unanswered - 1)
        if failure.wait_s > policy.longest_wait_s:
            message = f"{failure.cause}. Try again in {units.duration(failure.wait_s)}."
            raise FitroomError(failure.code, message, Fix.RETRY)
        if failures >= limit:
            raise FitroomError(failure.code, f"{failure.cause}.", Fix.RETRY)
        _wait(max(failure.wait_s, policy.waits_s[failures]), failure.cause, task, waiting)
        failures += 1


def _wait(seconds: float, cause: str, task: Task, waiting: Callable[[str], None]) -> None:
    deadline = time.monotonic() + seconds
    while True:
        left_s = deadline - time.monotonic()
        if left_s <= 0:
            return
        waiting(f"{cause}. Trying again in {units.duration(max(left_s, 1))}")
        task.cancel.sleep(min(left_s, 1))


def status_words(who: str, status: int, has_key: bool = True, wait_s: float | None = None) -> str:
    """Describe an HTTP status in a sentence without its last full stop.

    With `wait_s`, it also says when to try again.
    """
    if status in (401, 403) and not has_key:
        cause = "needs an API key"
    elif status in _CAUSES:
        cause = _CAUSES[status]
    elif status >= 500:
        cause = "failed"
    else:
        cause = "refused the request"
    words = f"{who} {cause} ({status})"
    if wait_s is None or status not in (429, 503):
        return words
    when = f"in {units.duration(wait_s)}" if wait_s else "soon"
    return f"{words}. Try again {when}"
