import json
from dataclasses import replace
from pathlib import Path

import pytest

from fitroom.chat.conversation import (
    Attachment,
    Conversation,
    Ending,
    Message,
    Options,
    Role,
    Stats,
)
from fitroom.chat.exchange import read_export, to_json, to_markdown
from fitroom.core.errors import FitroomError
from fitroom.core.measurement import Timings

PICTURE = Attachment("a.png", "image/png", b"\x89PNG\0\xff", 12)
STATS = Stats("Qwen", "Q4", Timings(9, decode_tps=44.8, draft_tokens=4, draft_accepted=3), 1.5)
CHAT = Conversation(
    id=1,
    title="北京",
    options=Options("Be brief."),
    messages=(
        Message(1, None, Role.USER, "Look", attachments=(PICTURE,)),
        Message(2, 1, Role.ASSISTANT, "```py\nx = 1", "Hmm.", Ending.LENGTH, stats=STATS),
        Message(3, 1, Role.ASSISTANT, "The other version"),
    ),
    leaf_id=2,
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_brings_back_every_branch_and_file(chats, tmp_path, encoding):
    path = tmp_path / "chat.json"
    path.write_text(to_json([replace(CHAT, draft="private")]).decode(), encoding, newline="\r\n")
    [chat_id] = chats.add_chats(read_export(path))
    assert chats.load(chat_id) == CHAT


def test_markdown_is_the_branch_that_is_shown():
    assert to_markdown(CHAT) == (
        "# 北京\n\n## System prompt\n\nBe brief.\n\n## You\n\n*Attached: a.png*\n\nLook\n\n"
        "## Assistant\n\n> **Thinking**\n> \n> Hmm.\n\n```py\nx = 1\n```\n\n"
        "*Qwen Q4 · 45 tok/s · 9 tokens · MTP 75%*\n"
    )


def export_of(*messages, version=1):
    base = {"id": 1, "parent_id": None, "role": "user", "content": ""}
    chat = {"messages": [base | message for message in messages]}
    return json.dumps({"format": "fitroom-chats", "version": version, "chats": [chat]})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        ('{"format": ', "truncated"),
        ('{"title": "from another app"}', "not a JSON export"),
        ('[{"title": "from another app"}]', "not a JSON export"),
        pytest.param('{"chats": ' + "[" * 100_000, "recursion", id="nested"),
        (export_of({}, version=2), "newer Fitroom"),
        (export_of({"parent_id": 1}), "does not come before"),
        (export_of({}, {}), "two messages have the id 1"),
        (export_of({"created_at": "nan"}), "seconds since 1970"),
        (export_of({"role": "king"}), r"chats\[0\].messages\[0\].role"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "chat.json").write_text(text)
    with pytest.raises(FitroomError, match=cause):
        read_export(tmp_path / "chat.json")


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], part[key]) for key in part)
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_an_export_of_the_first_release_comes_back_with_every_key():
    path = Path(__file__).parent / "samples" / "export-1.json"
    assert holds(json.loads(to_json(read_export(path))), json.loads(path.read_bytes()))
