"""The model that ran last, as the user asked for it."""

import logging
from dataclasses import dataclass
from pathlib import PurePath
from typing import ClassVar

from fitroom.domain.options import LaunchOptions
from fitroom.storage.workspace import Workspace


@dataclass(frozen=True)
class Request:
    """What the user asked to run, before any planning."""

    SECTION: ClassVar[str] = "last_run"
    ref: str = ""
    options: LaunchOptions = LaunchOptions()  # noqa: RUF009 (it is frozen)
    profile: str | None = None

    @property
    def name(self) -> str:
        """Without its folder or its owner."""
        return PurePath(self.ref).name.removesuffix(".gguf")


def last_request(workspace: Workspace) -> Request | None:
    request = workspace.settings.read(Request)
    return request if request.ref else None


def remember_run(workspace: Workspace, request: Request) -> None:
    try:
        workspace.settings.update(Request, **vars(request))
    except OSError as error:  # a full disk is no reason to fail a server that is running
        logging.getLogger(__name__).warning("The last model was not saved: %s", error)
