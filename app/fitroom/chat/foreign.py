"""Reads the chats of LM Studio, and those that llama.cpp's web page exports."""

import base64
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec

from fitroom.chat.conversation import Attachment, Conversation, Message, Options, Role, Stats
from fitroom.chat.prompt import estimate_tokens
from fitroom.core.measurement import Timings
from fitroom.net.chat_api.request import CallState, ToolCall
from fitroom.net.chat_api.thinking import TagSplitter

Fields = dict[str, Any]
_PICTURES = ("image/png", "image/jpeg")
_ESCAPE = re.compile(
    r"(\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})|\\ud[89a-f][0-9a-f]{2}|[\ud800-\udfff]",
    re.IGNORECASE,
)


def without_half_characters(json_text: str) -> str:
    """Replace each half of an emoji, which JavaScript writes when it cuts a text, with U+FFFD."""
    return _ESCAPE.sub(lambda found: found[1] or "\ufffd", json_text)


def chat_records(records: list[Any]) -> list[Any]:
    """Return one record for each chat. In a JSONL file, a chat is a session and its messages."""
    chats: list[Any] = []
    messages: list[Any] | None = None
    for record in records:
        kind = record.get("type") if isinstance(record, dict) else None
        if kind == "session":
            messages = []
            chats.append({"conv": record, "messages": messages})
        elif kind == "message" and "message" in record:
            if messages is None:  # the session's own line is lost
                messages = []
                chats.append({"conv": {}, "messages": messages})
            messages.append(record["message"])
        else:
            chats.append(record)
    return chats


def foreign_chat(record: Any) -> Conversation:
    """Convert one of `chat_records`. Raise ValueError if it is broken, or is not a chat."""
    if not isinstance(record, dict) or not {"conv", "createdAt"} & record.keys():
        raise ValueError("it is not a JSON export of Fitroom, LM Studio or llama.cpp's web page")
    try:
        if "conv" in record:
            chat = _from_llama_cpp(record["conv"], record["messages"])
        else:
            chat = _from_lm_studio(record)
    except (LookupError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"it has a missing or wrong part ({error})") from error
    # Nothing above checks types. Encoding and decoding the chat checks every field.
    return msgspec.json.decode(msgspec.json.encode(chat), type=Conversation, strict=False)


def _from_lm_studio(chat: Fields) -> Conversation:
    """Convert a chat from LM Studio.

    Each turn is a list of versions, and the next turn replies to the selected version.
    """
    settings = (chat.get("perChatPredictionConfig") or {}).get("fields", ())
    prompts = [each["value"] for each in settings if each["key"] == "llm.prediction.systemPrompt"]
    system_prompt = next(filter(None, prompts), chat.get("systemPrompt") or "")
    messages: list[Message] = []
    leaf_id = None
    began = _seconds(chat["createdAt"])
    for turn in chat["messages"]:
        ids = []
        for version in turn["versions"]:
            role = Role.USER if version["role"] == "user" else Role.ASSISTANT
            message = Message(len(messages) + 1, leaf_id, role, "", created_at=began)
            for step in version.get("steps", [version]):
                message = _with_step(message, step)
            if version["role"] == "system":
                system_prompt = f"{system_prompt}\n\n{message.content}".strip()
            else:
                messages.append(message)
                ids.append(message.id)
        if ids:
            leaf_id = ids[min(int(turn.get("currentlySelected") or 0), len(ids) - 1)]
    ended = _seconds(chat.get("assistantLastMessagedAt")) or began
    return Conversation(
        title=chat.get("name") or "",
        pinned=bool(chat.get("pinned")),
        options=Options(system_prompt),
        messages=tuple(messages),
        leaf_id=leaf_id,
        created_at=began,
        updated_at=ended,
    )


def _with_step(message: Message, step: Fields) -> Message:
    thinks = (step.get("style") or {}).get("type") == "thinking"
    for part in step.get("content") or ():
        call_id = str(part.get("toolCallRequestId") or part.get("callId"))
        if part["type"] == "text" and thinks:
            message = _with_text(message, "", part["text"])
        elif part["type"] == "text":
            message = _with_text(message, part["text"], "")
        elif part["type"] == "file":  # the file itself is stored elsewhere in LM Studio's folder
            message = _with_file(message, _missing(part.get("name") or "A file"))
        elif part["type"] == "toolCallRequest":
            arguments = msgspec.json.encode(part.get("parameters") or {}).decode()
            message = _with_call(message, ToolCall(call_id, part["name"], arguments))
        elif part["type"] == "toolCallResult":
            message = _with_result(message, call_id, part.get("content") or "")
    about = step.get("genInfo")
    if about:
        figures = about.get("stats") or {}
        tokens = figures.get("predictedTokensCount") or 0
        speed = figures.get("tokensPerSecond")
        stats = Stats(about.get("identifier") or "", timings=Timings(tokens, decode_tps=speed))
        message = replace(message, stats=stats)
    return message


def _from_llama_cpp(chat: Fields, entries: list[Fields]) -> Conversation:
    """Convert a chat from llama.cpp's web page, whose entries form a tree.

    A tool's result, and the text that follows it, become part of the answer that called the tool.
    """
    children: defaultdict[object, list[Fields]] = defaultdict(list)
    known = {entry["id"] for entry in entries}
    before = None
    for entry in sorted(entries, key=lambda entry: _seconds(entry.get("timestamp"))):
        parent_id = entry.get("parent", before)  # a chat without branches may name no parents
        children[parent_id if parent_id in known else None].append(entry)
        before = entry["id"]
    messages: dict[int, Message] = {}
    ids: dict[object, int | None] = {None: None}  # the message that each entry became part of
    system_prompt = ""
    for parent, entry in _parents_first(children):
        above = messages.get(ids[parent.get("id")] or 0)
        ids[entry["id"]] = above.id if above else None
        if entry["role"] == "system":
            system_prompt = entry["content"] or system_prompt
        elif entry["role"] == "tool" and above:
            messages[above.id] = _with_result(above, entry.get("toolCallId"), entry["content"])
        else:
            role = Role.USER if entry["role"] == "user" else Role.ASSISTANT
            goes_on = parent.get("role") == "tool" and entry is children[parent["id"]][0]
            if not (above and goes_on and role is Role.ASSISTANT):
                made_at = _seconds(entry.get("timestamp"))
                above = Message(len(messages) + 1, ids[entry["id"]], role, "", created_at=made_at)
            messages[above.id] = _with_entry(above, entry)
            ids[entry["id"]] = above.id
    return Conversation(
        title=chat.get("name") or "",
        pinned=bool(chat.get("pinned")),
        options=Options(system_prompt),
        messages=tuple(messages.values()),
        leaf_id=ids.get(chat.get("currNode")),
        created_at=min((message.created_at for message in messages.values()), default=0),
        updated_at=_seconds(chat.get("lastModified")),
    )


def _parents_first(children: dict[object, list[Fields]]) -> Iterator[tuple[Fields, Fields]]:
    waiting: list[tuple[Fields, Fields]] = [({}, entry) for entry in children[None]]
    seen = set()
    for parent, entry in waiting:
        if entry["id"] in seen:
            raise ValueError(f"two messages have the id {entry['id']}")
        seen.add(entry["id"])
        yield parent, entry
        waiting += [(entry, child) for child in children[entry["id"]]]
    if len(seen) < sum(map(len, children.values())):
        raise ValueError("some of its messages reply to each other in a ring")


def _with_entry(message: Message, entry: Fields) -> Message:
    thinking = entry.get("reasoningContent") or entry.get("thinking") or ""
    message = _with_text(message, entry["content"] or "", thinking)
    calls = entry.get("toolCalls") or []
    if isinstance(calls, str):
        calls = msgspec.json.decode(without_half_characters(calls))
    for call in calls:
        asked = call["function"]
        message = _with_call(message, ToolCall(call["id"], asked["name"], asked["arguments"]))
    for extra in entry.get("extra") or ():
        message = _with_file(message, _attachment(extra))
    figures = entry.get("timings")
    if message.role is Role.ASSISTANT and figures:
        tokens = figures.get("predicted_n") or 0
        ms = figures.get("predicted_ms")
        timings = Timings(tokens, decode_tps=tokens / ms * 1000 if ms else None)
        message = replace(message, stats=Stats(entry.get("model") or "", timings=timings))
    return message


def _attachment(extra: Fields) -> Attachment:
    name = extra.get("name") or "A file"
    text = extra.get("content")
    if text:
        return Attachment(name, "text/plain", text.encode(), estimate_tokens(text))
    kind, _, data = extra.get("base64Url", "").removeprefix("data:").partition(";base64,")
    return Attachment(name, kind, base64.b64decode(data)) if kind in _PICTURES else _missing(name)


def _seconds(milliseconds: Any) -> float:
    return float(milliseconds or 0) / 1000


def _missing(name: str) -> Attachment:
    return Attachment(f"{name} (not imported)", "text/plain", b"This file was not imported.")


def _with_text(message: Message, content: str, reasoning: str) -> Message:
    if message.role is Role.ASSISTANT and content.lstrip().startswith("<think>"):
        tags = TagSplitter()
        content, tagged, _ = tags.feed(content)
        held = tags.finish()
        content += held[0]
        reasoning += tagged + held[1]
    gap = "\n\n" if message.content and content else ""
    content = message.content + gap + content
    reasoning = message.reasoning + reasoning
    return replace(message, content=content, reasoning=reasoning)


def _with_file(message: Message, file: Attachment) -> Message:
    return replace(message, attachments=(*message.attachments, file))


def _with_call(message: Message, call: ToolCall) -> Message:
    written = len(message.content)
    thought = len(message.reasoning)
    call = replace(call, round=len(message.calls), content_at=written, reasoning_at=thought)
    return replace(message, calls=(*message.calls, call))


def _with_result(message: Message, call_id: str | None, result: str) -> Message:
    calls = (
        replace(call, state=CallState.DONE, result=result) if call.id == call_id else call
        for call in message.calls
    )
    return replace(message, calls=tuple(calls))
