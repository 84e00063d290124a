import json
import logging
import shutil

import keyring
import pytest
from keyring.backend import KeyringBackend
from keyring.errors import KeyringLocked, NoKeyringError

from fitroom.core.errors import FitroomError
from fitroom.launch.server_settings import api_key
from fitroom.storage.app_log import _Log
from fitroom.storage.files import write_atomically
from fitroom.storage.workspace import Workspace
from fitroom.ui.settings.values import read_preferences
from tests.fixtures.windows import on_every_system

pytestmark = on_every_system


class MemoryKeyring(KeyringBackend):
    priority = 0

    def __init__(self):
        self.stored, self.trouble = {}, None

    def get_password(self, service, name):
        if self.trouble:
            raise self.trouble
        return self.stored.get(name)

    def set_password(self, service, name, value):
        self.get_password(service, name)
        if len(value.encode("utf-16-le")) > 2560:  # as on Windows
            raise OSError(1783, "The stub received bad data")
        self.stored[name] = value

    def delete_password(self, service, name):
        del self.stored[name]


@pytest.fixture
def ring(monkeypatch):
    monkeypatch.setattr(keyring.core, "_keyring_backend", ring := MemoryKeyring())
    return ring


@pytest.fixture
def usual(workspace, ring):
    return Workspace(workspace.home, use_keyring=True)


@pytest.mark.parametrize("trouble", [KeyringLocked, NoKeyringError])
def test_a_keyring_that_is_out_of_reach_once_changes_no_key(usual, ring, trouble):
    key, ring.trouble = api_key(usual), trouble
    assert key not in (usual.home / "secrets.json").read_text()
    for attempt in (api_key, lambda workspace: workspace.secrets.set("api_key", None)):
        with pytest.raises(FitroomError, match="Unlock it"):
            attempt(usual)
    assert read_preferences(usual)["key"] == ""
    ring.trouble = None
    assert api_key(usual) == api_key(Workspace(usual.home)) == key


def test_a_long_secret_stays_in_the_keyring_and_leaves_no_part_behind(usual, ring):
    for secret in ("hush" * 2000, "hush" + "😀" * 700, "hush" * 320, "hush" * 321):
        usual.secrets.set("mcp:long", secret)
        assert usual.secrets.get("mcp:long") == secret
        assert "hush" not in (usual.home / "secrets.json").read_text()
    usual.secrets.set("mcp:long", None)
    assert ring.stored == {}


def test_a_long_secret_that_a_release_left_in_the_file_moves_to_the_keyring(usual, ring):
    secret = "hush" * 400
    write_atomically(usual.home / "secrets.json", json.dumps({"mcp:long": secret}).encode())
    for trouble in (KeyringLocked, None, None):
        ring.trouble = trouble
        assert usual.secrets.get("mcp:long") == secret
        assert usual.secrets.is_in_file("mcp:long") == bool(trouble)


def test_a_copy_of_the_folder_never_changes_the_originals_secrets(usual, tmp_path):
    key = api_key(usual)
    usual.secrets.set("hub_token", "the-token")
    copy = Workspace(shutil.copytree(usual.home, tmp_path / "copy"))
    assert api_key(copy) == key
    copy.secrets.set("api_key", "another-key")
    copy.secrets.set("hub_token", None)
    assert (api_key(copy), copy.secrets.get("hub_token")) == ("another-key", None)
    assert (api_key(usual), usual.secrets.get("hub_token")) == (key, "the-token")


def test_the_first_releases_key_outlasts_a_locked_or_missing_keyring(usual, ring):
    write_atomically(usual.home / "secrets.json", b"{}")
    ring.stored["api_key"], ring.trouble = "the-old-key", KeyringLocked
    with pytest.raises(FitroomError, match="Unlock it"):
        api_key(usual)
    ring.trouble = NoKeyringError
    api_key(usual)
    ring.trouble = None
    assert api_key(usual) == "the-old-key"


@pytest.mark.parametrize("trouble", [KeyringLocked, NoKeyringError])
def test_a_key_made_without_the_keyring_stays(usual, ring, trouble):
    ring.trouble = trouble
    key = api_key(usual)
    assert api_key(usual) == key
    ring.trouble = None
    assert api_key(usual) == usual.secrets.get("api_key") == key


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b'{"api_key": 5}', "'api_key' is not text"), (b"[]", "not a JSON object"), (b"{", "line 1")],
)
def test_a_fault_in_the_file_is_named(workspace, content, cause):
    write_atomically(workspace.home / "secrets.json", content)
    with pytest.raises(FitroomError, match=f"secrets.json.*{cause}"):
        api_key(workspace)


def test_the_file_is_read_as_people_write_it(workspace):
    write_atomically(
        workspace.home / "secrets.json", '{"API_Key": " my-own-key ",}'.encode("utf-16")
    )
    assert api_key(workspace) == "my-own-key"


def test_the_log_masks_secrets(tmp_path):
    said = "['--hf-token', 'hush'] --api-key=hush Bearer hush http://me:hush@host hf_" + "hush" * 9
    line = _Log(tmp_path / "log", delay=True).format(logging.makeLogRecord({"msg": said}))
    assert "hush" not in line and "@host" in line
