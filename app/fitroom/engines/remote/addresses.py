"""The remote servers that the user has added, and their keys."""

import re
from dataclasses import dataclass, field
from typing import ClassVar
from urllib.parse import urlsplit

from fitroom.core.caller import variables
from fitroom.core.errors import FitroomError
from fitroom.core.task import Progress, Task
from fitroom.engines.names import is_address
from fitroom.engines.remote.server import RemoteInfo, api_address, connect
from fitroom.storage.workspace import Workspace


@dataclass(frozen=True)
class RemoteSettings:
    SECTION: ClassVar[str] = "remotes"
    addresses: dict[str, str] = field(default_factory=dict)  # by name; the keys are secrets


def saved_addresses(workspace: Workspace) -> dict[str, str]:
    return workspace.settings.read(RemoteSettings).addresses


def address_of(workspace: Workspace, engine: str) -> str:
    named = engine if is_address(engine) else saved_addresses(workspace)[engine.strip().casefold()]
    return api_address(named)


def secret_name(address: str) -> str:
    return f"remote {address}"  # by address, so that a key can follow no name to another server


def key_for(workspace: Workspace, address: str) -> str:
    stored = workspace.secrets.get(secret_name(address))
    return checked_key(stored or variables().get("FITROOM_REMOTE_KEY", ""))


def checked_key(key: str) -> str:
    if not re.fullmatch(r"[!-~]{0,4096}", key := key.strip()):
        raise FitroomError("bad_key", "An API key is one word of plain letters, digits and signs.")
    return key


def connect_to(address: str, key: str, task: Task) -> RemoteInfo:
    task.report(Progress(f"Connecting to {urlsplit(address).netloc}"))
    try:
        return connect(address, key, task.cancel)
    except FitroomError as error:
        if error.code == "unauthorized":
            error.message += (
                " Store its key on the Engines page or with `fitroom engine add URL --key`, "
                "or set FITROOM_REMOTE_KEY."
            )
        raise
