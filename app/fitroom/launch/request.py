"""What the user asked to run, before any planning, and the last one that ran."""

import logging
import os
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any, ClassVar

import msgspec

from fitroom.core.options import OPTIONS, GivenOptions, LaunchOptions, chosen
from fitroom.engines.flags import without_server_flags
from fitroom.launch.server_settings import ServerSettings
from fitroom.storage.files import full_path
from fitroom.storage.workspace import Workspace

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    ref: str
    options: GivenOptions = field(default_factory=dict)
    profile: str | None = None  # None is the model's default profile
    amendments: GivenOptions = field(default_factory=dict)  # later changes; these beat raw flags

    @property
    def name(self) -> str:
        """Without its folder or its owner."""
        return PurePath(self.ref).name.removesuffix(".gguf")

    @property
    def engine(self) -> str | None:
        """The one that it names itself. Its profile may name another."""
        return {**self.options, **self.amendments}.get("engine")

    def from_anywhere(self, ref: str) -> "Request":
        """For a process whose working folder is another."""
        options = dict(self.options)
        for key in options.keys() & {"engine", "projector", "draft_model"}:
            if options[key] and os.path.exists(options[key]):  # noqa: PTH110  (it never raises)
                options[key] = str(full_path(options[key]))
        return replace(self, ref=ref, options=options)

    def amended(self, **changes: Any) -> "Request":
        return replace(self, amendments={**self.amendments, **changes})


@dataclass(frozen=True)
class _LastRun:
    SECTION: ClassVar[str] = "last_run"
    ref: str = ""
    profile: str | None = None
    options: dict[str, Any] | None = None
    amendments: dict[str, Any] = field(default_factory=dict)
    # The first release stored every option here, and under `reset` those given at their default.
    wishes: dict[str, Any] = field(default_factory=dict)


def last_request(workspace: Workspace) -> Request | None:
    last = workspace.settings.read(_LastRun)
    if not last.ref:
        return None
    try:
        if last.options is not None:
            return Request(last.ref, _typed(last.options), last.profile, _typed(last.amendments))
        stored = msgspec.convert(last.wishes, LaunchOptions)
    except msgspec.ValidationError as error:
        _log.warning("The last model's options cannot be read: %s", error)
        return Request(last.ref, profile=last.profile)
    given = (*chosen(stored), *(OPTIONS.keys() & last.wishes.get("reset", ())))
    return Request(last.ref, {key: getattr(stored, key) for key in given}, last.profile)


def request_at_start(workspace: Workspace) -> Request | None:
    """What the window runs when it opens."""
    wanted = workspace.settings.read(ServerSettings).start_last_model
    return last_request(workspace) if wanted else None


def remember_run(workspace: Workspace, request: Request) -> None:
    options = {key: value for key, value in request.options.items() if key in OPTIONS}
    if "raw_flags" in options:
        options["raw_flags"] = without_server_flags(options["raw_flags"])[0]  # no key in a file
    last = _LastRun(request.ref, request.profile, options, dict(request.amendments))
    try:
        workspace.settings.update(_LastRun, **vars(last))
    except OSError as error:  # a full disk is no reason to fail a server that is running
        _log.warning("The last model was not saved: %s", error)


def with_typed_options(request: Request) -> Request:
    """For one that has come through JSON."""
    return replace(request, options=_typed(request.options), amendments=_typed(request.amendments))


def _typed(stored: GivenOptions) -> GivenOptions:
    options = msgspec.convert(stored, LaunchOptions)
    return {key: getattr(options, key) for key in stored.keys() & OPTIONS.keys()}
