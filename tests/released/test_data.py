"""`data` is a data folder that the release, commit 2637126, wrote. It must open whole."""

import shutil
from pathlib import Path

import pytest

from fitroom.chat.store import ChatStore
from fitroom.core.options import Aim
from fitroom.launch.request import Request, last_request
from fitroom.ui.settings.values import read_preferences

HERE = Path(__file__).parent
MODEL = "/srv/models/tiny-Q4_K_M.gguf"  # where it was then


@pytest.fixture(autouse=True)
def released(workspace):
    shutil.copytree(HERE / "data", workspace.home, dirs_exist_ok=True)


def test_chats_keep_their_text_branches_and_attachments(workspace):
    chats = ChatStore(workspace.database)
    by_title = {chat.title: chats.load(chat.id) for chat in chats.summaries()}
    assert [message.content for message in by_title["北京"].messages] == [
        "我明天去北京。",
        "好的。",
    ]
    question, answer, other_branch = by_title["Travel"].messages
    assert (answer.content, answer.parent_id) == ("Paris.", question.id)
    assert [(file.name, file.data) for file in other_branch.attachments] == [("note.txt", b"Rome")]
    assert [chat.title for chat in chats.summaries("capital")] == ["Travel"]


def test_profiles_keep_every_setting(fitroom):
    long, pasted = fitroom("profile", "list", "--json").json["profiles"]
    assert (long["name"], long["model"], long["default"]) == ("Long", MODEL, True)
    assert long["settings"] == {
        "aim": "agent",
        "context": 8192,
        "vision": True,
        "kv": "q8_0",
        "mtp": 0,
        "tensor_split": [3, 1],
        "raw_flags": ["--temp", "0.6", "-ctk", "f16"],
    }
    assert pasted["settings"] == {"context": 4096, "gpu_layers": 99, "raw_flags": ["--top-k", "20"]}


def test_a_profile_still_makes_its_launch(fitroom, tiny):
    plan = fitroom("plan", tiny, "--profile", "Long", "--json").json
    assert (plan["context"], plan["mtp_draft"], plan["vision"]) == (8192, 0, True)
    assert plan["argv"][-2:] == ["--temp", "0.6"]


def test_results_keep_their_figures_and_settings(fitroom):
    (result,) = fitroom("bench", "--history", "--json").json["results"]
    assert (result["model"], result["settings"]["context"]) == (MODEL, 2048)
    assert result["decode_tps"] > 0
    assert "context 2K" in fitroom("bench", "--history", "--format", "csv").stdout


def test_settings_and_the_key_are_unchanged(workspace, fitroom):
    preferences = read_preferences(workspace)
    assert (preferences["port"], preferences["reserve"]) == ("8471", "700")
    assert fitroom("serve", "--print-key").stdout.strip() == "released-key-0123"


def test_the_last_run_still_asks_for_what_was_typed_at_its_default(workspace):
    given = {"context": 2048, "engine": "/srv/llama/llama-server", "raw_flags": ("--top-p", "0.9")}
    assert last_request(workspace) == Request(MODEL, given | {"mtp": None, "aim": Aim.CHAT})


def test_a_partial_download_carries_on_where_it_stopped(fitroom, hub):
    whole = HERE / "Pebble-Q4_0.gguf"
    hub.add("Maker/Pebble-GGUF", whole.name, whole)
    pulled = fitroom("pull", "Maker/Pebble-GGUF:Q4_0", "--json").json
    assert Path(pulled["path"]).read_bytes() == whole.read_bytes()
    ranges = [asked.headers.get("Range") for asked in hub.requests if asked.server == "storage"]
    assert any(text and text.startswith("bytes=20000-") for text in ranges), ranges
