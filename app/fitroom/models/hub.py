"""Which hub to use, with which token, and the address of a file on it."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar
from urllib.parse import quote, urlsplit

from fitroom.domain.errors import FitroomError, Fix
from fitroom.domain.model import ModelFile
from fitroom.models.catalogue import HUB_URL
from fitroom.models.stores import hugging_face_home
from fitroom.storage.files import read_text
from fitroom.storage.workspace import Workspace
from fitroom.transfer.download import Source

TOKEN_SECRET = "hub_token"


@dataclass(frozen=True)
class HubSettings:
    SECTION: ClassVar[str] = "hub"
    endpoint: str | None = None  # a mirror; HF_ENDPOINT wins
    speed_cap_mb_s: float | None = None


@dataclass(frozen=True)
class Hub:
    endpoint: str
    token: str | None = field(default=None, repr=False)

    def headers_for(self, url: str) -> dict[str, str]:
        """The token goes to the hub alone. requests drops it when a redirect leaves the hub."""
        ours = urlsplit(url)[:2] == urlsplit(self.endpoint)[:2]
        return {"Authorization": f"Bearer {self.token}"} if self.token and ours else {}

    def source(self, file: ModelFile) -> Source:
        revision = quote(file.revision or file.branch or "main", safe="")
        url = f"{self.endpoint}/{file.repo}/resolve/{revision}/{quote(file.name)}"
        size_bytes = file.size_bytes if file.revision else None  # the catalogue's may be rounded
        label = file.name.rpartition("/")[2]
        return Source(url, size_bytes, file.sha256, self.headers_for(url), label)


def hub_endpoint(workspace: Workspace) -> str:
    chosen = os.environ.get("HF_ENDPOINT") or workspace.settings.read(HubSettings).endpoint
    endpoint = (chosen or "").strip().rstrip("/") or HUB_URL
    endpoint = endpoint if "://" in endpoint else f"https://{endpoint}"
    with suppress(ValueError):
        url = urlsplit(endpoint)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url.geturl()
    message = f"The mirror {chosen!r} is not a web address. Correct it in Settings or HF_ENDPOINT."
    raise FitroomError("bad_settings", message, Fix.OPEN_SETTINGS)


def open_hub(workspace: Workspace) -> Hub:
    endpoint = hub_endpoint(workspace)
    token = os.environ.get("HF_TOKEN") or workspace.secrets.get(TOKEN_SECRET)
    # Choosing a mirror in our settings must not hand it another program's login.
    if not token and (endpoint == HUB_URL or os.environ.get("HF_ENDPOINT")):
        with suppress(FitroomError):
            token = read_text(
                Path(os.environ.get("HF_TOKEN_PATH") or hugging_face_home() / "token")
            )
    token = (token or "").strip()
    if not re.fullmatch(r"[!-~]*", token):
        message = "The access token has characters that no token has. Enter it again."
        raise FitroomError("bad_token", message, Fix.OPEN_SETTINGS)
    return Hub(endpoint, token or None)
