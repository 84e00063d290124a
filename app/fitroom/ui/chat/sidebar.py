"""The left of the Chat page: New, search, the list, and the menu that acts on a chat."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6.QtCore import QPoint, Qt, Signal
from PySide6.QtGui import QKeyEvent
from PySide6.QtWidgets import QLineEdit, QMenu, QWidget

from fitroom.chat.conversation import Summary
from fitroom.chat.wording import counted
from fitroom.ui.chat.chat_list import ChatList
from fitroom.ui.kit.dialogs import pick_path
from fitroom.ui.kit.job import Job
from fitroom.ui.kit.notices import ProgressPanel
from fitroom.ui.kit.theme import GAP, WIDE
from fitroom.ui.kit.watch import watch
from fitroom.ui.kit.widgets import (
    STRETCH,
    ElidedLabel,
    button,
    column,
    label,
    page_header,
    panel,
    row,
)
from fitroom.ui.shell import Shell
from fitroom.workflows.chatting.chat_files import export_chats, import_chats
from fitroom.workflows.chatting.chats import ChatListing

_WIDTH_PX = 232
_KINDS = {".md": "Markdown (*.md)", ".json": "JSON (*.json)"}


class ChatSidebar(QWidget):
    listed = Signal(str)  # the query whose chats are now shown

    def __init__(self, shell: Shell, new_chat: Callable[[], object]) -> None:
        super().__init__()
        self._shell, self._answers = shell, shell.runtime.answers
        self._controller = controller = self._answers.controller
        self._files = Job(self, shell.show_error)
        self.progress = ProgressPanel(self._files.cancel)  # the page has the room for it
        self._files.progressed.connect(self.progress.show_progress)
        self.search = QLineEdit(placeholderText="Search chats (Ctrl+K)", clearButtonEnabled=True)
        self.search.setAccessibleName("Search chats")
        self.search.setMaxLength(200)
        self.search.textChanged.connect(controller.search)
        self.search.returnPressed.connect(self._enter_list)
        self.list = ChatList(controller.rename)
        self.list.chosen.connect(lambda chat: controller.open(chat.id, chat.message_id))
        self.list.deleting.connect(self._answers.delete)
        self.list.undoing.connect(controller.undo_delete)
        self.list.menu_wanted.connect(self.show_menu)
        self._nothing = label(role="muted", wrap=True)
        self._nothing.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self._nothing.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self.list.viewport().setLayout(column(self._nothing, margin=GAP))
        self._deleted = ElidedLabel()
        words = column(label("Deleted", "caption"), self._deleted, spacing=0)
        undo = row(words, button("Undo", controller.undo_delete), margin=GAP)
        undo.setStretch(0, 1)
        self._undo = panel(undo, "info")
        top = page_header("Chat", STRETCH, button("New chat", new_chat, tip="Ctrl+N"))
        self.setLayout(column(top, column(self.search, self.list, self._undo), spacing=WIDE))
        self._undo.hide()
        self.setFixedWidth(_WIDTH_PX)
        watch(controller.listing, self, self._show_listing)

    def begin_search(self) -> None:
        self.search.setFocus()
        self.search.selectAll()

    def show_menu(self, chat: Summary | None, at: QPoint) -> None:
        menu = QMenu(self)
        menu.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        if chat is not None:
            menu.addAction("Rename\tF2", partial(self._rename, chat.id))
            pin = partial(self._controller.pin, chat.id, not chat.pinned)
            menu.addAction("Unpin" if chat.pinned else "Pin", pin)
            menu.addAction("Export as Markdown…", partial(self._export, chat, ".md"))
            menu.addAction("Export as JSON…", partial(self._export, chat, ".json"))
            menu.addAction("Delete\tDel", partial(self._answers.delete, chat.id))
            menu.addSeparator()
        menu.addAction("Export all chats…", partial(self._export, None, ".json"))
        pick = partial(pick_path, self, "Import chats", "file", self._import, kinds=_KINDS[".json"])
        menu.addAction("Import chats…", pick)
        menu.popup(at)

    def _rename(self, chat_id: int) -> None:
        """A search may be hiding the chat, and then it is renamed once the list is whole again."""
        if any(chat.id == chat_id for chat in self.list.chats):
            self.list.rename(chat_id)
        elif self.search.text():
            once = Qt.ConnectionType.SingleShotConnection
            self.listed.connect(lambda _: self.list.rename(chat_id), once)
            self.search.clear()

    def _export(self, chat: Summary | None, suffix: str) -> None:
        def save(path: Path) -> None:
            # The dialog asked about overwriting only the name as it was typed.
            named = path if path.suffix.lower() == suffix else path.with_name(path.name + suffix)
            target = path if named.exists() else named
            chat_id, as_markdown = chat.id if chat else None, suffix == ".md"
            work = partial(export_chats, self._shell.runtime.answers, chat_id, target, as_markdown)
            self._files.start(work, lambda _: self._shell.show_notice(f"Exported to {target}."))

        name = " ".join(re.findall(r"[\w-]+", chat.title))[:60] if chat else "Fitroom chats"
        pick_path(self, "Export", "new file", save, (name or "Chat") + suffix, _KINDS[suffix])

    def _import(self, path: Path) -> None:
        self._files.start(
            partial(import_chats, self._shell.runtime.answers, path),
            lambda count: self._shell.show_notice(f"Imported {counted(count, 'chat')}."),
        )

    def _show_listing(self, listing: ChatListing) -> None:
        self.list.show_chats(listing.chats)
        empty = "No chat holds those words." if listing.query else "Your chats will be listed here."
        self._nothing.setText(empty)
        self._nothing.setVisible(not listing.chats)
        self.listed.emit(listing.query)
        self._undo.setVisible(bool(listing.deleted))
        if listing.deleted:
            self._deleted.setText(listing.deleted[-1].title)

    def _enter_list(self) -> None:
        if self.list.chats:
            self.list.setFocus()
            self.list.show_open(self.list.chats[0].id)
            self.list.chosen.emit(self.list.chats[0])

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if self.search.hasFocus() and event.key() == Qt.Key.Key_Down:
            self._enter_list()
        elif event.key() == Qt.Key.Key_Escape:
            self.search.clear()
        else:
            super().keyPressEvent(event)
