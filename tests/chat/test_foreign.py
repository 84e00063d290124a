"""The shapes here follow llama.cpp's `database.d.ts`, and programs that read LM Studio's files."""

import json
import zipfile

import pytest

from fitroom.chat.exchange import read_export
from fitroom.core.errors import FitroomError

CALL = {"id": "c", "type": "function", "function": {"name": "time", "arguments": "{}"}}
NOTE = {"type": "TEXT", "name": "a.txt", "content": "note"}
CONV = {"id": "x", "name": "Trip", "currNode": "a2", "lastModified": 1_760_000_000_000}
ENTRIES = [
    {"id": name, "parent": parent, "role": role, "content": text, "timestamp": at, **more}
    for at, (name, parent, role, text, more) in enumerate(
        [
            ("root", None, "system", "", {"type": "root"}),
            ("s", "root", "system", "Be brief.", {}),
            ("u", "s", "user", "When?", {"extra": [NOTE]}),
            ("a", "u", "assistant", "", {"toolCalls": json.dumps([CALL])}),
            ("t", "a", "tool", "12:00", {"toolCallId": "c"}),
            ("a2", "t", "assistant", "Noon.", {"reasoningContent": "Hmm."}),
            ("b", "u", "assistant", "<think>So.</think>Later.", {}),
        ]
    )
]
LINES = [{"type": "session", **CONV}, *({"type": "message", "message": e} for e in ENTRIES)]


def block(*parts, **more):
    return {"type": "contentBlock", "content": list(parts), **more}


def text(words):
    return {"type": "text", "text": words}


STEPS = [
    block({"type": "toolCallRequest", "callId": 7, "name": "time", "parameters": {}}),
    {"type": "toolStatus"},
    block({"type": "toolCallResult", "callId": 7, "content": "12:00"}),
    block(text("Hmm."), style={"type": "thinking"}),
    block(text("Noon."), genInfo={"identifier": "qwen", "stats": {"tokensPerSecond": 40.5}}),
]
LM_STUDIO = {
    "name": "Trip",
    "createdAt": 1_760_000_000_000,
    "systemPrompt": "",
    "perChatPredictionConfig": {
        "fields": [{"key": "llm.prediction.systemPrompt", "value": "Be brief."}]
    },
    "messages": [
        {"versions": [{"role": "user", "content": [text("When?"), {"type": "file"}]}]},
        {
            "currentlySelected": 0,
            "versions": [
                {"role": "assistant", "steps": STEPS},
                {"role": "assistant", "steps": [block(text("<think>So.</think>Later."))]},
            ],
        },
    ],
}
FILES = {
    "one.json": json.dumps({"conv": CONV, "messages": ENTRIES[::-1]}),
    "all.json": json.dumps([{"conv": CONV, "messages": ENTRIES}]),
    "one.jsonl": "\r\n".join(map(json.dumps, LINES)),
    "1.conversation.json": json.dumps(LM_STUDIO),
}


@pytest.mark.parametrize("name", [*FILES, "all.zip"])
def test_every_branch_and_call_comes_over(chats, tmp_path, name):
    if name in FILES:
        (tmp_path / name).write_text(FILES[name], "utf-8-sig", newline="")
    else:
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("one.jsonl", FILES["one.jsonl"])
    chat = chats.load(*chats.add_chats(read_export(tmp_path / name)))
    question, answer, other = chat.messages
    assert (chat.title, chat.options.system_prompt, chat.last) == ("Trip", "Be brief.", answer)
    assert (question.content, len(question.attachments), chat.updated_at) == ("When?", 1, 1.76e9)
    assert (answer.content, answer.reasoning, answer.calls[0].result) == ("Noon.", "Hmm.", "12:00")
    assert (other.content, other.reasoning, other.parent_id) == ("Later.", "So.", question.id)


@pytest.mark.parametrize("broken", [{"conv": CONV}, LM_STUDIO | {"name": 5}, {"createdAt": 1}])
def test_a_broken_one_is_refused(tmp_path, broken):
    (tmp_path / "a.json").write_text(json.dumps(broken))
    with pytest.raises(FitroomError, match="cannot be imported"):
        read_export(tmp_path / "a.json")


def test_an_import_never_chooses_a_program(tmp_path):
    options = {"tool_servers": ["shell"], "model": {"ref": "a", "engine": "/tmp/program"}}
    message = {"id": 1, "parent_id": None, "role": "user", "content": "Hi"}
    chats = [{"options": options, "messages": [message]}]
    (tmp_path / "a.json").write_text(json.dumps({"format": "fitroom-chats", "chats": chats}))
    [chat] = read_export(tmp_path / "a.json")
    assert (chat.options.model, chat.options.tool_servers) == (None, ())
