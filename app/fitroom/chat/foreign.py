"""Reads the chats of LM Studio, and those that llama.cpp's web page exports."""

import base64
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


def foreign_chats(records: list[Any]) -> list[Conversation]:
    """Convert a file's JSON values to chats. Return none if neither program wrote them."""
    chats = []
    pages = []
    for record in records:
        if not isinstance(record, dict):
            continue
        if "conv" in record:
            pages.append((record["conv"], record["messages"]))
        elif record.get("type") == "session":
            pages.append((record, []))
        elif record.get("type") == "message" and pages:
            pages[-1][1].append(record["message"])
        elif "createdAt" in record and all("versions" in turn for turn in record["messages"]):
            chats.append(_from_lm_studio(record))
    chats += [_from_llama_cpp(*page) for page in pages]
    # Nothing above checks types. Encoding and decoding the chats checks every field.
    return msgspec.json.decode(msgspec.json.encode(chats), type=list[Conversation], strict=False)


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
            leaf_id = ids[min(turn.get("currentlySelected", 0), len(ids) - 1)]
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
    for entry in sorted(entries, key=lambda entry: _seconds(entry.get("timestamp"))):
        parent_id = entry.get("parent") if entry.get("parent") in known else None
        children[parent_id].append(entry)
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


def _with_entry(message: Message, entry: Fields) -> Message:
    thinking = entry.get("reasoningContent") or entry.get("thinking") or ""
    message = _with_text(message, entry["content"] or "", thinking)
    calls = entry.get("toolCalls") or []
    if isinstance(calls, str):
        calls = msgspec.json.decode(calls)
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
