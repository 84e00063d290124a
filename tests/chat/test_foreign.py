"""The shapes here follow llama.cpp's `database.d.ts`, and programs that read LM Studio's files."""

import io
import json
import zipfile

import pytest

from fitroom.chat.exchange import read_export
from fitroom.core.errors import FitroomError
from fitroom.core.task import Task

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


def studio(name):
    return json.dumps(LM_STUDIO | {"name": name})


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def imported(path):
    """Return each chat's folder by its title, and what was said about the rest."""
    told = []
    return {chat.title: chat.folder for chat in read_export(path, Task(tell=told.append))}, told


@pytest.mark.parametrize("is_zip", [False, True])
def test_every_chat_in_a_folder_is_imported_or_named(tmp_path, is_zip):
    files = {
        "chats/1.conversation.json": studio("Top"),
        "chats/Work/2026/May/2.conversation.JSON": studio("Deep"),
        "chats/Work/._2.conversation.json": "\0\5\26\7",
        "chats/.DS_Store": "\0",
        "__MACOSX/chats/._1.conversation.json": "\0\5\26\7",
        "chats/cut.json": studio("Cut")[:99],
        "chats/empty.json": json.dumps(LM_STUDIO | {"messages": []}),
        "chats/old.json.bak": studio("Old"),
    }
    (tmp_path / "chats.zip").write_bytes(zipped(files))
    with zipfile.ZipFile(tmp_path / "chats.zip") as archive:
        archive.extractall(tmp_path)
    chats, told = imported(tmp_path / ("chats.zip" if is_zip else "chats"))
    assert chats == {"Top": "", "Deep": "Work / 2026 / May"}
    causes = {"cut.json": "truncated", "empty.json": "no messages", "old.json.bak": "its name"}
    for line, (name, cause) in zip(told, causes.items(), strict=True):
        assert name in line and cause in line


def test_a_broken_chat_or_line_costs_none_of_the_others(tmp_path):
    ring = [entry | {"parent": entry["id"]} for entry in ENTRIES]
    records = [{"conv": CONV, "messages": ring}, {"conv": CONV, "messages": ENTRIES}, {"a": 1}]
    (tmp_path / "all.json").write_text(json.dumps(records))
    chats, told = imported(tmp_path / "all.json")
    assert chats == {"Trip": ""}
    assert [line.partition(" of all.json")[0] for line in told] == ["Chat 1", "Chat 3"]
    (tmp_path / "cut.jsonl").write_text(FILES["one.jsonl"][:-9], newline="")
    chats, [line] = imported(tmp_path / "cut.jsonl")
    assert chats == {"Trip": ""}
    assert line.startswith("Line 8 of cut.jsonl cannot be imported")


@pytest.mark.parametrize("is_escaped", [True, False])
def test_half_an_emoji_is_replaced_and_the_rest_is_kept(tmp_path, is_escaped):
    text = json.dumps(LM_STUDIO | {"name": "é😀\ud83d \ude00 \\ud83d"}, ensure_ascii=is_escaped)
    (tmp_path / "a.zip").write_bytes(zipped({"a.json": text.encode(errors="surrogatepass")}))
    assert imported(tmp_path / "a.zip") == ({"é😀\ufffd \ufffd \\ud83d": ""}, [])


def test_a_zip_that_is_damaged_anywhere_is_imported_or_refused(tmp_path):
    whole = zipped({"a.json": studio("Trip")})
    flipped = [whole[:at] + bytes([whole[at] ^ 255]) + whole[at + 1 :] for at in range(len(whole))]
    outcomes = []
    for content in (whole[:-30], flipped[60], *flipped[2:40], *flipped[-75:]):
        (tmp_path / "a.zip").write_bytes(content)
        try:
            outcomes.append(read_export(tmp_path / "a.zip")[0].title)
        except FitroomError as error:
            outcomes.append(error.message)
    assert all("the zip is damaged" in outcome for outcome in outcomes[:2])
    assert all(each == "Trip" or "a.zip cannot be imported" in each for each in outcomes)
