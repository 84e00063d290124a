"""Attaches files to a chat, and exports and imports chats."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from fitroom.chat import exchange
from fitroom.chat.answers import Answers
from fitroom.chat.attachments import MAX_ATTACHMENTS, document_attachments
from fitroom.chat.conversation import Attachment
from fitroom.chat.documents.document import Document
from fitroom.chat.documents.files import refused
from fitroom.chat.target import ChatTarget, with_counted_tokens
from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.task import Progress, Task
from fitroom.storage.files import write_atomically

Source = Callable[[Task], Attachment | Document]


def attach(answers: Answers, sources: Sequence[Source], task: Task) -> list[FitroomError]:
    """Add the files that can be read to the open chat's draft, however long they are.

    Return why each of the other files was refused.
    """
    controller = answers.controller
    target = answers.target
    chat = controller.opened.value.chat
    if len(chat.draft_attachments) + len(sources) > MAX_ATTACHMENTS:
        raise FitroomError("bad_attachment", f"A message takes at most {MAX_ATTACHMENTS} files.")
    taken: list[Attachment] = []
    refusals = []
    for done, source in enumerate(sources):
        task.report(Progress("Reading the attachments", done, len(sources)))
        try:
            later = len(sources) - done - 1
            places = MAX_ATTACHMENTS - len(chat.draft_attachments) - len(taken) - later
            files = _attachments(source(task), target, places)
            taken += [_checked_and_counted(target, file, task) for file in files]
        except Cancelled:
            raise
        except FitroomError as error:
            refusals.append(error)
    task.cancel.check()
    controller.attach(chat.id, taken)
    return refusals


def _attachments(
    read: Attachment | Document, target: ChatTarget | None, places: int
) -> Sequence[Attachment]:
    if isinstance(read, Attachment):
        return [read]
    if target is None:
        return document_attachments(read, sees=True, places=places)
    return document_attachments(read, target.sees or target.could_see, target.context, places)


def _checked_and_counted(target: ChatTarget | None, file: Attachment, task: Task) -> Attachment:
    if target is None:
        return file
    if file.is_image and not (target.sees or target.could_see):
        raise refused(file.name, f"{target.model} cannot see images")
    return with_counted_tokens(target, file, task.cancel)


def export_chats(
    answers: Answers, chat_ids: Sequence[int], path: Path, as_markdown: bool, task: Task
) -> None:
    """Export the given chats, or every chat if none is given. Markdown holds only the first."""
    store = answers.controller.store
    ids = chat_ids or [chat.id for chat in store.summaries()]
    chats = []
    for done, each in enumerate(ids):
        task.cancel.check()
        task.report(Progress("Exporting", done, len(ids)))
        chats.append(store.load(each))
    content = exchange.to_markdown(chats[0]).encode() if as_markdown else exchange.to_json(chats)
    write_atomically(path, content)


def import_chats(answers: Answers, path: Path, task: Task) -> tuple[int, list[str]]:
    """Import an export or a folder of exports, and open the first chat.

    Return the number of chats, and a sentence for each file or chat that was left out.
    """
    task.report(Progress(f"Importing {path.name}"))
    controller = answers.controller
    left_out: list[str] = []
    chats = exchange.read_export(path, replace(task, tell=left_out.append))
    task.cancel.check()
    dated = (replace(chat, updated_at=chat.updated_at or time.time()) for chat in chats)
    ids = controller.store.add_chats(dated)
    controller.open(ids[0])
    controller.do(controller.refresh)
    return len(ids), left_out
