"""Exports chats as Markdown or JSON, and reads exports back."""

import re
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from fitroom.chat.calling import shown_arguments
from fitroom.chat.conversation import (
    MAX_TITLE_CHARS,
    Conversation,
    Message,
    Role,
    automatic_title,
)
from fitroom.chat.foreign import foreign_chats
from fitroom.chat.prompt import code_fence
from fitroom.chat.wording import call_title, stats_line
from fitroom.core.errors import FitroomError
from fitroom.storage.files import decode_text, read_text

FORMAT = "fitroom-chats"
VERSION = 1
MAX_IMPORT_BYTES = 500_000_000
_MAX_COUNT = 2**31
_MAX_TIME = 32_503_680_000  # the year 3000; Windows formats no later date
_MEDIA_TYPES = ("text/plain", "image/png", "image/jpeg")


class _Export(msgspec.Struct):
    format: str = ""
    version: int = 0
    chats: msgspec.Raw = msgspec.Raw(b"[]")


def to_json(chats: Sequence[Conversation]) -> bytes:
    """Export every branch of the chats, with attachments in base64. Drafts are left out."""
    sent = [msgspec.to_builtins(_portable(chat)) for chat in chats]
    for chat in sent:
        del chat["draft"], chat["draft_attachments"]
    document = {"format": FORMAT, "version": VERSION, "chats": sent}
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"


def _portable(chat: Conversation) -> Conversation:
    """Remove the model, the tool servers and the draft's attachments.

    An imported file must never choose a program to run.
    """
    options = replace(chat.options, model=None, tool_servers=())
    return replace(chat, options=options, draft_attachments=())


def to_markdown(chat: Conversation) -> str:
    """Export the branch that is shown as Markdown."""
    parts = [f"# {chat.title}"]
    if chat.options.system_prompt:
        parts += ["## System prompt", chat.options.system_prompt]
    for turn in chat.turns:
        parts += _markdown_of(turn.message)
    return "\n\n".join(filter(None, parts)) + "\n"


def _markdown_of(message: Message) -> list[str]:
    parts = ["## You" if message.role is Role.USER else "## Assistant"]
    parts += [f"*Attached: {file.name}*" for file in message.attachments]
    thinking = message.reasoning.strip()
    if thinking:
        parts.append("\n".join(f"> {line}" for line in ["**Thinking**", "", *thinking.split("\n")]))
    for call in message.calls:
        text = f"{shown_arguments(call)}\n\n{call.result}".strip()
        fence = code_fence(text)
        parts += [f"*{call_title(call)}*", f"{fence}\n{text}\n{fence}"]
    content = message.content.strip()
    # An answer that was cut inside a code block would swallow the rest of the file.
    fences = sum(line.lstrip().startswith("```") for line in content.split("\n"))
    if fences % 2:
        content += "\n```"
    parts.append(content)
    figures = stats_line(message.stats)
    if figures:
        parts.append(f"*{figures}*")
    return parts


def read_export(path: Path) -> list[Conversation]:
    """Read the chats in an export from Fitroom, LM Studio or llama.cpp's web page."""
    try:
        chats = [chat for text in _texts_of(path) for chat in _chats_in(text.strip())]
        return [_checked(chat) for chat in chats if chat.messages]
    except (ValueError, RecursionError, zipfile.BadZipFile, RuntimeError) as error:
        cause = str(error).replace("`$[", "`chats[")
        raise FitroomError("bad_import", f"{path.name} cannot be imported: {cause}.") from error


def _texts_of(path: Path) -> list[str]:
    if not zipfile.is_zipfile(path):
        return [read_text(path, MAX_IMPORT_BYTES)]
    with zipfile.ZipFile(path) as archive:
        files = [f for f in archive.infolist() if f.filename.lower().endswith((".json", ".jsonl"))]
        if not files or sum(file.file_size for file in files) > MAX_IMPORT_BYTES:
            raise ValueError(f"it holds no chats, or more than {MAX_IMPORT_BYTES // 10**6} MB")
        return [decode_text(archive.read(file)) for file in files]


def _chats_in(text: str) -> list[Conversation]:
    if not text:
        raise ValueError("it is empty")
    is_lines = re.match(r"\{.*\}\s*\n\s*\{", text)
    records: Any = msgspec.json.Decoder().decode_lines(text) if is_lines else None
    if records is None and text.startswith("{"):
        export = msgspec.json.decode(text, type=_Export, strict=False)
        if export.format.lower() == FORMAT:
            if export.version > VERSION:
                raise ValueError("it comes from a newer Fitroom. Update this one first")
            return msgspec.json.decode(export.chats, type=list[Conversation], strict=False)
    records = records or msgspec.json.decode(text)
    try:
        chats = foreign_chats(records if isinstance(records, list) else [records])
    except (LookupError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"a chat in it has a missing or wrong part ({error})") from error
    if not chats:
        raise ValueError("it is not a JSON export of Fitroom, LM Studio or llama.cpp's web page")
    return chats


def _checked(chat: Conversation) -> Conversation:
    """Validate an imported chat, and return it with a clean title and folder."""
    seen: set[int | None] = {None}
    for message in chat.messages:
        if message.id in seen:
            raise ValueError(f"two messages have the id {message.id}")
        if message.parent_id not in seen:
            raise ValueError(f"message {message.id} replies to one that does not come before it")
        seen.add(message.id)
        for file in message.attachments:
            if file.media_type not in _MEDIA_TYPES or not 0 <= file.tokens < _MAX_COUNT:
                raise ValueError(f"message {message.id} has an attachment of an unknown kind")
    times = (chat.created_at, chat.updated_at, *(message.created_at for message in chat.messages))
    if not all(0 <= time < _MAX_TIME for time in times):
        raise ValueError("created_at and updated_at must be seconds since 1970")
    if not 0 <= chat.left_out < _MAX_COUNT:
        raise ValueError("a chat's left_out is out of range")
    first = chat.messages[0]
    title = " ".join(chat.title.split()) or automatic_title(first.content, first.attachments)
    folder = " ".join(chat.folder.split())[:MAX_TITLE_CHARS]
    return replace(_portable(chat), title=title[:MAX_TITLE_CHARS], folder=folder)
