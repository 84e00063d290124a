"""Checks for a newer Fitroom or stable engine: on request, or weekly if the user agreed."""

import re
import time
import tomllib
from contextlib import suppress
from dataclasses import dataclass

from fitroom import __version__
from fitroom.core.errors import FitroomError
from fitroom.core.task import Task
from fitroom.engine_setup.update_settings import UpdateSettings
from fitroom.engines.llama_cpp.releases import read_release
from fitroom.engines.llama_cpp.updates import UpdateCheck, check_for_update
from fitroom.storage.resources import resource
from fitroom.storage.workspace import Workspace


@dataclass(frozen=True)
class FitroomRelease:
    """The field names are keys of `fitroom engine update --json`."""

    current: str
    latest: str
    available: bool
    page: str | None  # where it can be downloaded

    @property
    def sentence(self) -> str:
        if not self.available:
            return f"Fitroom {self.current} is up to date."
        return f"Fitroom {self.latest} is available. You have {self.current}."


@dataclass(frozen=True)
class Updates:
    engine: UpdateCheck
    fitroom: FitroomRelease | None  # None where this build has no address for its releases

    @property
    def text(self) -> str:
        return " ".join(found.sentence for found in (self.fitroom, self.engine) if found)


def own_releases_url() -> str:
    settings = tomllib.loads(resource("build.toml").read_text(encoding="utf-8-sig"))
    return str(settings["releases_url"]).rstrip("/")


def check_updates(workspace: Workspace, task: Task) -> Updates:
    return Updates(check_for_update(workspace, task), _check_fitroom(task))


def weekly_updates(workspace: Workspace, task: Task) -> Updates | None:
    """Run the weekly check if it is due, and return its result if there is an update.

    A check that fails, as when offline, returns None and stays due.
    """
    with suppress(FitroomError, OSError):
        if workspace.settings.read(UpdateSettings).due:
            found = check_updates(workspace, task)
            workspace.settings.update(UpdateSettings, checked_at=int(time.time()))
            has_older_engine = found.engine.available and found.engine.current
            if has_older_engine or (found.fitroom and found.fitroom.available):
                return found
    return None


def _check_fitroom(task: Task) -> FitroomRelease | None:
    url = own_releases_url()
    if not url:
        return None
    try:
        release = read_release(f"{url}/latest", task.cancel)
    except FitroomError:
        task.cancel.check()
        task.tell("The list of Fitroom's own releases could not be read.")
        return None
    if release is None:
        return None
    latest = release.tag_name.removeprefix("v")[:40]
    page = release.html_url if release.html_url.startswith("https://") else None
    return FitroomRelease(__version__, latest, _numbers(latest) > _numbers(__version__), page)


def _numbers(version: str) -> tuple[int, ...]:
    found = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, found[0].split("."))) if found else ()
