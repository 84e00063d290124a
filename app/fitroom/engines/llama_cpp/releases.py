"""llama.cpp's official releases, as GitHub's API lists them."""

import os
import re
import time
from dataclasses import dataclass

import msgspec
import requests

from fitroom.core import units
from fitroom.core.cancel import Cancel
from fitroom.core.errors import FitroomError, Fix
from fitroom.net.http import is_loopback, session

UNREACHABLE = "releases_unreachable"
_API = "https://api.github.com/repos/ggml-org/llama.cpp/releases"
_TAG = re.compile(r"b\d{1,9}")
_TIMEOUTS_S = (4, 15)  # short, because a newcomer behind a firewall waits this out
_MAX_BYTES = 5_000_000
_UNSTATED_WAIT_S = 60  # what GitHub asks for when it gives no time


class GitHubUnavailable(FitroomError):
    """Any further request would fail too, and GitHub bans those who go on past its limit."""


@dataclass(frozen=True)
class Asset:
    name: str
    size: int
    browser_download_url: str
    digest: str | None = None
    state: str = "uploaded"

    @property
    def sha256(self) -> str | None:
        found = re.fullmatch(r"sha256:([0-9a-f]{64})", (self.digest or "").lower())
        return found[1] if found else None


@dataclass(frozen=True)
class Release:
    tag_name: str
    assets: tuple[Asset, ...]  # all of them: only the separate /assets route comes in pages
    html_url: str = ""

    @property
    def files(self) -> dict[str, Asset]:
        """The assets that have finished uploading, by name."""
        return {asset.name: asset for asset in self.assets if asset.state == "uploaded"}


def fetch_release(version: str, cancel: Cancel) -> Release:
    """Return a llama.cpp release. `version` is a build, with or without its b, or `latest`."""
    version = version.strip().lower()
    if version == "latest":
        latest = _release("latest", cancel)
        pointer = latest.files.get("nightly-tag.txt")
        if pointer is None:
            return latest
        # A numbered version has no programs of its own, and names the build that has them.
        version = (_get(pointer.browser_download_url, cancel) or b"").decode(errors="replace")
    tag = f"b{version.strip().removeprefix('b')}"
    if not _TAG.fullmatch(tag):
        message = f"“{version[:40]}” is not a llama.cpp build. Give one such as b11669, or latest."
        raise FitroomError("unknown_release", message)
    return _release(f"tags/{tag}", cancel)


def _release(path: str, cancel: Cancel) -> Release:
    api = (os.environ.get("FITROOM_RELEASES_URL") or _API).rstrip("/")
    release = read_release(f"{api}/{path}", cancel)
    if release is None:
        name = path.removeprefix("tags/")
        raise FitroomError("unknown_release", f"llama.cpp has no release “{name}” on GitHub.")
    return release


def read_release(url: str, cancel: Cancel) -> Release | None:
    """Return one GitHub release of any project, or None if there is no such release."""
    body = _get(url, cancel)
    try:
        return None if body is None else msgspec.json.decode(body, type=Release)
    except (msgspec.DecodeError, RecursionError) as error:
        raise _unreachable("answered with something other than a release") from error


def _get(url: str, cancel: Cancel) -> bytes | None:
    try:
        with (
            session(cancel, direct=is_loopback(url)) as client,
            client.get(url, timeout=_TIMEOUTS_S, stream=True) as response,
        ):
            if response.status_code == 404:
                return None
            if not response.ok:
                raise _refusal(response)
            body = b""
            for piece in response.iter_content(1 << 16):
                body += piece
                if len(body) > _MAX_BYTES:
                    raise _unreachable(f"sent more than {units.file_size(_MAX_BYTES)} for a list")
            return body
    except requests.RequestException as error:
        raise _unreachable("cannot be reached", GitHubUnavailable) from error


def _refusal(response: requests.Response) -> FitroomError:
    seconds = _wait_s(response)
    if seconds is None:
        return _unreachable(f"answered with status {response.status_code}")
    wait = units.duration(max(seconds, 1))
    return _unreachable(f"allows this network no more requests for {wait}", GitHubUnavailable)


def _wait_s(response: requests.Response) -> float | None:
    """Return how long a rate limit lasts, by the headers in GitHub's own order of precedence."""
    headers = response.headers
    seconds = headers.get("Retry-After", "")[:12]
    if seconds.isdecimal():
        return int(seconds)
    reset = headers.get("X-RateLimit-Reset", "")[:12]
    if headers.get("X-RateLimit-Remaining") == "0" and reset.isdecimal():
        return int(reset) - time.time()
    return _UNSTATED_WAIT_S if response.status_code == 429 else None


def _unreachable(what: str, kind: type[FitroomError] = FitroomError) -> FitroomError:
    message = f"GitHub, where llama.cpp's official builds are, {what}."
    return kind(UNREACHABLE, message, Fix.RETRY)
