"""Which hub to use, with which token, and the address of a file on it."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import ClassVar, TypeVar
from urllib.parse import quote, urlsplit

from fitroom.core.errors import FitroomError, Fix
from fitroom.core.model import ModelFile
from fitroom.core.task import Task
from fitroom.models.catalogue import HUB_URL
from fitroom.net.download import Source
from fitroom.storage.workspace import Workspace

T = TypeVar("T")
TOKEN_SECRET = "hub_token"
_NEEDS_A_TOKEN = ("gated", "forbidden", "unknown_repository")
_refused: set["Hub"] = set()  # so that a bad token is sent, and reported, only once


@dataclass(frozen=True)
class HubSettings:
    SECTION: ClassVar[str] = "hub"
    endpoint: str | None = None  # a mirror; HF_ENDPOINT wins
    speed_cap_mb_s: float | None = None


@dataclass(frozen=True)
class Hub:
    endpoint: str
    token: str | None = field(default=None, repr=False)
    token_place: str = ""  # where the user can replace it

    def call(self, work: Callable[["Hub"], T], task: Task) -> T:
        """Run `work` with the token, and again without it if the hub refuses the token.

        The hub refuses even a public file to an expired token.
        """
        refusal = (
            f"{urlsplit(self.endpoint).hostname} refused the access token in {self.token_place}: "
            "it has expired or is wrong."
        )
        if self not in _refused:
            try:
                return work(self)
            except FitroomError as error:
                if error.code != "bad_token":
                    raise
            _refused.add(self)
            task.tell(f"{refusal} Fitroom goes on without it, which is enough for public models.")
        try:
            return work(replace(self, token=None))
        except FitroomError as error:
            if error.code not in _NEEDS_A_TOKEN:
                raise
            _refused.discard(self)
            message = f"{refusal} Without it: {error.message}"
            raise FitroomError("bad_token", message, Fix.OPEN_SETTINGS) from error

    @property
    def usable_token(self) -> str | None:
        return None if self in _refused else self.token

    def headers_for(self, url: str) -> dict[str, str]:
        """Return the Authorization header if `url` is on the hub, and no headers otherwise.

        requests drops the header when a redirect leaves the hub.
        """
        ours = urlsplit(url)[:2] == urlsplit(self.endpoint)[:2]
        return {"Authorization": f"Bearer {self.token}"} if self.token and ours else {}

    def source(self, file: ModelFile) -> Source:
        """Return the URL, size, checksum and headers with which to download a file."""
        revision = quote(file.revision or file.branch or "main", safe="")
        url = f"{self.endpoint}/{file.repo}/resolve/{revision}/{quote(file.name)}"
        size_bytes = file.size_bytes if file.revision else None  # the catalogue's may be rounded
        label = file.name.rpartition("/")[2]
        return Source(url, size_bytes, file.sha256, self.headers_for(url), label)


def hub_endpoint(workspace: Workspace) -> str:
    """Return the hub's URL: HF_ENDPOINT, the mirror in the settings, or Hugging Face."""
    chosen = os.environ.get("HF_ENDPOINT") or workspace.settings.read(HubSettings).endpoint
    endpoint = (chosen or "").strip().rstrip("/") or HUB_URL
    if "://" not in endpoint:
        endpoint = f"https://{endpoint}"
    with suppress(ValueError):
        url = urlsplit(endpoint)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url.geturl()
    message = f"The mirror {chosen!r} is not a web address. Correct it in Settings or HF_ENDPOINT."
    raise FitroomError("bad_settings", message, Fix.OPEN_SETTINGS)


def open_hub(workspace: Workspace) -> Hub:
    """Return the hub, with the token from HF_TOKEN, the settings, or the hf program's login."""
    endpoint = hub_endpoint(workspace)
    token = os.environ.get("HF_TOKEN", "").strip()
    place = "HF_TOKEN"
    if not token:
        token = (workspace.secrets.get(TOKEN_SECRET) or "").strip()
        place = "Settings"
    # Choosing a mirror in our settings must not hand it another program's login.
    if not token and (endpoint == HUB_URL or os.environ.get("HF_ENDPOINT")):
        from fitroom.models.hub.session import stored_login

        token, path = stored_login()
        place = f"{path} (`hf auth login` replaces it)"
        if os.environ.get("HUGGING_FACE_HUB_TOKEN"):  # the library's older name for HF_TOKEN
            place = "HUGGING_FACE_HUB_TOKEN"
    if not re.fullmatch(r"[!-~]*", token):
        message = f"The access token in {place} has characters that no token has. Enter it again."
        raise FitroomError("bad_token", message, Fix.OPEN_SETTINGS)
    return Hub(endpoint, token or None, place)
