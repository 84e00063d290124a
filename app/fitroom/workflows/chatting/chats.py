"""The list of chats and the one that is open.

Every request returns at once, and one thread carries them out in order. So "the open chat" is
always the one that the user had opened when they asked.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

from fitroom.chat.attachments import read_as
from fitroom.chat.conversation import Attachment, Conversation, Options, Summary
from fitroom.chat.store import ChatStore
from fitroom.domain.errors import FitroomError, explain
from fitroom.domain.feed import Feed
from fitroom.storage.backups import SetAside
from fitroom.storage.workspace import Workspace
from fitroom.workflows.chatting.serial_worker import SerialWorker, Step

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChatSettings:
    SECTION: ClassVar[str] = "chat"
    system_prompt: str = ""  # of each new chat


@dataclass(frozen=True)
class Opened:
    chat: Conversation = field(default_factory=Conversation)
    visit: int = 0  # counts each opening; 0 before the first
    found_id: int | None = None  # the message that a search led to


@dataclass(frozen=True)
class ChatListing:
    chats: tuple[Summary, ...] = ()
    query: str = ""
    deleted: tuple[Summary, ...] = ()  # those that Undo can bring back, the latest last


@dataclass(frozen=True)
class StoreNews:
    failure: FitroomError | None = None
    damaged: SetAside | None = None


class ChatController:
    def __init__(self, workspace: Workspace) -> None:
        self.store = ChatStore(workspace.database)
        self.opened = Feed(Opened())
        self.listing = Feed(ChatListing())
        self.news = Feed(StoreNews())
        # Each message that could not be saved, to go back into the box. It only grows, so that a
        # reader who skips a snapshot misses none.
        self.unsent: Feed[tuple[str, ...]] = Feed(())
        self._workspace = workspace
        self._worker = SerialWorker(self._begin, self.report)
        self._query = ""

    def start(self) -> None:
        self._worker.start()

    def do(self, step: Step) -> None:
        """Run `step` on the controller's thread, after all that was asked before."""
        self._worker.do(step)

    def open(self, chat_id: int, message_id: int | None = None) -> None:
        self.do(partial(self._open, chat_id, message_id))

    def open_new(self) -> None:
        self.do(self._open_new)

    def search(self, query: str) -> None:
        self._query = query
        self.do(lambda: self._list() if self._query == query else None)  # unless typed on

    def rename(self, chat_id: int, title: str) -> None:
        self._change(lambda: self.store.rename(chat_id, title))

    def pin(self, chat_id: int, pinned: bool) -> None:
        self._change(lambda: self.store.set_pinned(chat_id, pinned))

    def delete(self, chat_id: int) -> None:
        self.do(partial(self._delete, chat_id))

    def undo_delete(self) -> None:
        self.do(self._undo_delete)

    def show_version(self, message_id: int) -> None:
        self._change(lambda: self.store.set_leaf(self.chat_id(), message_id))

    def include_all_turns(self) -> None:
        self._change(lambda: self.store.set_left_out(self.chat_id(), 0))

    def attach(self, chat_id: int, attachments: Sequence[Attachment]) -> None:
        def add() -> None:
            chat = self.store.load(chat_id or self.chat_id())
            self.store.set_draft_attachments(chat.id, [*chat.draft_attachments, *attachments])

        self._change(add)

    def read_attachment_as(self, attachment: Attachment, encoding: str) -> None:
        def read_again() -> None:
            chat = self.store.load(self.chat_id())
            again = read_as(attachment.name, attachment.original or b"", encoding)
            files = [again if file == attachment else file for file in chat.draft_attachments]
            self.store.set_draft_attachments(chat.id, files)

        self._change(read_again)

    def detach(self, attachment: Attachment) -> None:
        def remove() -> None:
            kept = list(self.opened.value.chat.draft_attachments)
            with suppress(ValueError):
                kept.remove(attachment)
            self.store.set_draft_attachments(self.chat_id(), kept)

        self._change(remove)

    def set_draft(self, chat_id: int, text: str) -> None:
        """It names its chat, because another may have been opened that is not yet shown."""
        save = partial(self.store.set_draft, chat_id, text)
        self._worker.do(partial(self._worker.save_soon, ("draft", chat_id), save), typing=True)

    def change_options(self, **changes: Any) -> None:
        def note() -> None:
            chat_id, opened = self.chat_id(), self.opened.value
            options = replace(opened.chat.options, **changes)
            self.opened.publish(replace(opened, chat=replace(opened.chat, options=options)))
            self._worker.save_soon("options", partial(self.store.set_options, chat_id, options))

        self._worker.do(note, typing=True)

    def use_for_new_chats(self, system_prompt: str) -> None:
        def keep() -> None:
            self._workspace.settings.update(ChatSettings, system_prompt=system_prompt)
            blank = self.store.load(self._blank_id())  # the next new chat may exist already
            self.store.set_options(blank.id, replace(blank.options, system_prompt=system_prompt))

        self.do(keep)

    def restore_backup(self) -> None:
        self.do(self._restore)

    def start_afresh(self) -> None:
        def dismiss() -> None:
            if damaged := self.news.value.damaged:
                self._workspace.database.start_afresh(damaged)
            self.news.publish(StoreNews())

        self.do(dismiss)

    def close(self) -> None:
        self._worker.close()

    # The rest is for steps, on the controller's own thread.

    def chat_id(self) -> int:
        if not self.opened.value.chat.id:  # the store could not be opened before
            self._begin()
        return self.opened.value.chat.id

    def refresh(self) -> None:
        chat = self.store.load(self.chat_id())
        self.opened.publish(replace(self.opened.value, chat=chat))
        self._list()

    def report(self, error: Exception) -> None:
        if not isinstance(error, FitroomError):
            _log.error("A chat's step failed", exc_info=error)
        failure: FitroomError | None = explain(error)
        if failure and failure.code in ("store_damaged", "no_chat"):  # a new store has been begun
            with suppress(FitroomError, OSError):
                self._begin()
                failure = None if self.news.value.damaged else failure
        self.news.publish(StoreNews(failure, self.news.value.damaged))

    @contextmanager
    def saving(self, text: str) -> Iterator[None]:
        """If the block fails, the user gets their text back."""
        try:
            yield
        except Exception:
            self.unsent.publish((*self.unsent.value, text))
            raise

    def _change(self, step: Step) -> None:
        def change() -> None:
            step()
            self.refresh()

        self.do(change)

    def _begin(self) -> None:
        self._worker.forget_unsaved()
        self.store.tidy()
        self.listing.publish(ChatListing())
        if chat_id := self.store.last_opened():
            self._open(chat_id)
        else:
            self._open_new()
        self._list()
        self.news.publish(StoreNews(damaged=self._workspace.database.set_aside()))

    def _open(self, chat_id: int, message_id: int | None = None) -> None:
        chat = self.store.load(chat_id)
        if message_id and all(turn.message.id != message_id for turn in chat.turns):
            chat = replace(chat, leaf_id=message_id)
            self.store.set_leaf(chat_id, message_id)
        self.opened.publish(Opened(chat, self.opened.value.visit + 1, message_id))
        self.store.set_opened(chat_id)

    def _open_new(self) -> None:
        self._open(self._blank_id())

    def _blank_id(self) -> int:
        system_prompt = self._workspace.settings.read(ChatSettings).system_prompt
        thinking = self.opened.value.chat.options.thinking
        return self.store.blank(Options(system_prompt, thinking))

    def _list(self) -> None:
        query = self._query
        chats = tuple(self.store.summaries(query))
        self.listing.publish(replace(self.listing.value, chats=chats, query=query))

    def _delete(self, chat_id: int) -> None:
        gone = tuple(chat for chat in self.store.summaries() if chat.id == chat_id)
        self.store.set_deleted(chat_id, True)
        listing = self.listing.value
        self.listing.publish(replace(listing, deleted=listing.deleted + gone))
        self._list()
        if chat_id == self.chat_id():
            self._open_new()

    def _undo_delete(self) -> None:
        if deleted := self.listing.value.deleted:
            self.store.set_deleted(deleted[-1].id, False)
            self.listing.publish(replace(self.listing.value, deleted=deleted[:-1]))
            self._list()
            self._open(deleted[-1].id)

    def _restore(self) -> None:
        if damaged := self.news.value.damaged:
            since = {chat.id: self.store.load(chat.id) for chat in self.store.summaries()}
            if self.opened.value.chat.id not in since:
                draft = self.store.load(self.chat_id())
                if draft.draft or draft.draft_attachments:
                    since[draft.id] = draft
            self._workspace.database.restore(damaged)
            self.store.add_chats(since.values())
            self._begin()
