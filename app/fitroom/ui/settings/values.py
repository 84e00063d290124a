"""Reads the settings that a user types in, and checks each one before it is saved."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from fitroom.core.errors import FitroomError
from fitroom.launch.resolve import PlanSettings
from fitroom.launch.server_settings import (
    ServerSettings,
    api_key,
    check_key,
    keep_port,
    new_key,
)
from fitroom.models.hub.endpoint import HubSettings
from fitroom.storage.workspace import FolderSettings, Workspace


def read_preferences(workspace: Workspace) -> dict[str, str]:
    """Return each setting as text, by name. An empty text stands for the default."""
    settings = workspace.settings
    hub = settings.read(HubSettings)
    reserve_mib = settings.read(PlanSettings).reserve_mib
    return {
        "folder": str(workspace.models_folder()),
        "port": str(settings.read(ServerSettings).port),
        "key": _api_key_unless_locked(workspace),
        "token": workspace.secrets.get("hub_token") or "",
        "mirror": hub.endpoint or "",
        "speed_cap": f"{hub.speed_cap_mb_s:g}" if hub.speed_cap_mb_s else "",
        "reserve": "" if reserve_mib is None else str(reserve_mib),
    }


def _api_key_unless_locked(workspace: Workspace) -> str:
    """Return the API key, or "" if the keyring is locked.

    The other settings then still show, and a new key can be entered.
    """
    try:
        return api_key(workspace)
    except FitroomError as error:
        if error.code != "keyring_locked":
            raise
        return ""


def save_preference(workspace: Workspace, name: str, text: str) -> None:
    """Check and save one setting. Raise FitroomError if the text is not valid for it."""
    _SAVERS[name](workspace, text.strip())


def _save_folder(workspace: Workspace, text: str) -> None:
    folder = Path(text.strip('"')) if text else None
    if folder:
        try:
            folder = folder.expanduser()
            if not folder.is_absolute():
                raise _refusal(f"Give the models folder's full path, not {text!r}.")
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except (OSError, RuntimeError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise _refusal(f"Models cannot be saved in {folder}: {cause}.") from error
    workspace.settings.update(FolderSettings, models=str(folder) if folder else None)


def _save_port(workspace: Workspace, text: str) -> None:
    port = _number(text or str(ServerSettings().port), "The port", 1, 65535)
    keep_port(workspace, int(port))


def _save_key(workspace: Workspace, text: str) -> None:
    workspace.secrets.set("api_key", check_key(text) if text else new_key())


def _save_token(workspace: Workspace, text: str) -> None:
    if not (text.isascii() and text.isprintable()) or " " in text:
        raise _refusal("A Hugging Face token is one word, such as hf_…, with no spaces.")
    workspace.secrets.set("hub_token", text or None)


def _save_mirror(workspace: Workspace, text: str) -> None:
    try:
        usable = urlsplit(text).scheme in ("http", "https") and urlsplit(text).hostname
    except ValueError:
        usable = False
    if text and not usable:
        raise _refusal(f"A mirror's address starts with https://, and {text!r} does not name one.")
    workspace.settings.update(HubSettings, endpoint=text.rstrip("/") or None)


def _save_speed_cap(workspace: Workspace, text: str) -> None:
    cap = _number(text.replace(",", "."), "The speed cap", 0, 100_000, float) if text else None
    workspace.settings.update(HubSettings, speed_cap_mb_s=cap or None)


def _save_reserve(workspace: Workspace, text: str) -> None:
    reserve_mib = int(_number(text, "The reserve", 0, 262_144)) if text else None
    workspace.settings.update(PlanSettings, reserve_mib=reserve_mib)


def _number(text: str, what: str, least: int, most: int, kind: type[float] = int) -> float:
    with suppress(ValueError):
        value = kind(text)
        if least <= value <= most:
            return value
    raise _refusal(f"{what} must be a number from {least} to {most}, not {text!r}.")


def _refusal(message: str) -> FitroomError:
    return FitroomError("bad_setting", message)


_SAVERS: dict[str, Callable[[Workspace, str], None]] = {
    "folder": _save_folder,
    "port": _save_port,
    "key": _save_key,
    "token": _save_token,
    "mirror": _save_mirror,
    "speed_cap": _save_speed_cap,
    "reserve": _save_reserve,
}
