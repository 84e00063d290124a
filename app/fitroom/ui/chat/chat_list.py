"""The list of chats, with search, rename, pin and delete."""

import time
from collections.abc import Callable, Collection
from datetime import date
from functools import partial

from PySide6.QtCore import (
    QAbstractListModel,
    QItemSelectionModel,
    QModelIndex,
    QPersistentModelIndex,
    QPoint,
    QRect,
    QRectF,
    QSize,
    Qt,
    Signal,
)
from PySide6.QtGui import (
    QColor,
    QFont,
    QFontMetrics,
    QKeyEvent,
    QKeySequence,
    QMouseEvent,
    QPainter,
)
from PySide6.QtWidgets import (
    QAbstractItemView,
    QLineEdit,
    QListView,
    QStyle,
    QStyledItemDelegate,
    QStyleOptionViewItem,
    QWidget,
)

from fitroom.chat.conversation import Summary
from fitroom.chat.markdown.direction import isolated
from fitroom.ui.kit.icons import icon
from fitroom.ui.kit.theme import GAP, SMALL, colours, px
from fitroom.ui.kit.widgets import tooltip

Index = QModelIndex | QPersistentModelIndex
_ROW_PX = 48


def _when(seconds: float) -> str:
    day = date.fromtimestamp(seconds)
    today = date.today()
    if (today - day).days in (0, 1):
        clock = time.strftime("%H:%M", time.localtime(seconds))
        return clock if day == today else f"Yesterday {clock}"
    return f"{day.day} {day:%b}" if day.year == today.year else f"{day.day} {day:%b %Y}"


class _Chats(QAbstractListModel):
    def __init__(self, parent: QWidget, rename: Callable[[int, str], object]) -> None:
        super().__init__(parent)
        self.chats: tuple[Summary, ...] = ()
        self.answering: Collection[int] = ()
        self.asking: Collection[int] = ()
        self._rename = rename

    def second_line(self, chat: Summary) -> str:
        if chat.id in self.answering:
            return "Waiting for your approval" if chat.id in self.asking else "Answering…"
        return chat.excerpt or " · ".join(filter(None, (_when(chat.updated_at), chat.folder)))

    def rowCount(self, parent: Index = QModelIndex()) -> int:  # noqa: B008
        return 0 if parent.isValid() else len(self.chats)

    def data(self, index: Index, role: int = Qt.ItemDataRole.DisplayRole) -> str | None:
        chat = self.chats[index.row()]
        if role == Qt.ItemDataRole.AccessibleDescriptionRole:
            return f"Pinned. {self.second_line(chat)}" if chat.pinned else self.second_line(chat)
        if role == Qt.ItemDataRole.ToolTipRole:
            return tooltip(f"{chat.title}\n{chat.excerpt}".strip())
        shown = (Qt.ItemDataRole.DisplayRole, Qt.ItemDataRole.EditRole)
        return chat.title if role in shown else None

    def flags(self, index: Index) -> Qt.ItemFlag:
        return super().flags(index) | Qt.ItemFlag.ItemIsEditable

    def setData(self, index: Index, value: str, role: int = Qt.ItemDataRole.EditRole) -> bool:
        self._rename(self.chats[index.row()].id, value)
        return True


class _Rows(QStyledItemDelegate):
    def __init__(self, parent: QWidget, model: _Chats) -> None:
        super().__init__(parent)
        self._model = model

    def sizeHint(self, option: QStyleOptionViewItem, index: Index) -> QSize:
        return QSize(0, _ROW_PX)

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: Index) -> None:
        chat = self._model.chats[index.row()]
        theme = colours()
        box: QRect = option.rect.adjusted(SMALL, 2, -SMALL, 0)
        selected = bool(option.state & QStyle.StateFlag.State_Selected)
        painter.save()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        if selected or option.state & QStyle.StateFlag.State_MouseOver:
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(QColor(theme.selected if selected else theme.raised))
            painter.drawRoundedRect(QRectF(box), 6, 6)
        if chat.pinned:
            icon("pin").paint(painter, QRect(box.right() - 20, box.top() + 7, 14, 14))
        width = box.width() - 2 * GAP - (16 if chat.pinned else 0)
        title = QFont(option.font)
        small = QFont(option.font)
        title.setWeight(QFont.Weight.DemiBold if selected else QFont.Weight.Normal)
        small.setPixelSize(px(12))
        second = self._model.second_line(chat)
        for text, font, colour, y in (
            (chat.title, title, theme.text, 19),
            (second, small, theme.muted, 37),
        ):
            painter.setFont(font)
            painter.setPen(QColor(colour))
            fitted = QFontMetrics(font).elidedText(text, Qt.TextElideMode.ElideRight, width)
            painter.drawText(QPoint(box.left() + GAP, box.top() + y), isolated(fitted))
        painter.restore()


class ChatList(QListView):
    chosen = Signal(object)  # a Summary
    left = Signal()  # a click has opened a chat, so the keyboard is free
    deleting = Signal(list)  # ids
    typed = Signal(str)
    undoing = Signal()
    menu_wanted = Signal(list, QPoint)  # Summaries

    def __init__(self, rename: Callable[[int, str], object]) -> None:
        super().__init__(uniformItemSizes=True)
        self.setMouseTracking(True)
        self.setSelectionMode(QAbstractItemView.SelectionMode.ExtendedSelection)
        self.setAccessibleName("Chats")
        self._chats = _Chats(self, rename)
        self._waiting: Callable[[], None] | None = None
        self._open_id = 0
        self._quiet = False
        self.setModel(self._chats)
        self.setItemDelegate(_Rows(self, self._chats))
        self.setVerticalScrollMode(QAbstractItemView.ScrollMode.ScrollPerPixel)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setContextMenuPolicy(Qt.ContextMenuPolicy.CustomContextMenu)
        self.customContextMenuRequested.connect(self._ask_for_menu)
        self.selectionModel().selectionChanged.connect(self._selected)
        self.itemDelegate().closeEditor.connect(self._edited, Qt.ConnectionType.QueuedConnection)

    @property
    def chats(self) -> tuple[Summary, ...]:
        return self._chats.chats

    @property
    def selected(self) -> list[Summary]:
        return [self.chats[row] for row in sorted(index.row() for index in self.selectedIndexes())]

    def show_chats(self, chats: tuple[Summary, ...]) -> None:
        self._waiting = None
        if self.state() == QAbstractItemView.State.EditingState:  # a reset would end the renaming
            self._waiting = partial(self.show_chats, chats)
        elif chats != self.chats:
            self._chats.beginResetModel()
            self._chats.chats = chats
            self._chats.endResetModel()
            self.show_open(self._open_id)

    def show_answering(self, chat_ids: Collection[int], asking: Collection[int]) -> None:
        self._chats.answering = chat_ids
        self._chats.asking = asking
        self.viewport().update()

    def show_open(self, chat_id: int) -> None:
        self._open_id = chat_id
        self._quiet = True
        if len(self.selected) < 2 or all(chat.id != chat_id for chat in self.selected):
            only = QItemSelectionModel.SelectionFlag.ClearAndSelect
            self.selectionModel().setCurrentIndex(self._index_of(chat_id), only)
        self._quiet = False

    def rename(self, chat_id: int) -> None:
        index = self._index_of(chat_id)
        if index.isValid():
            self.edit(index)
            editor = self.indexWidget(index)
            if isinstance(editor, QLineEdit):
                editor.setAccessibleName("Chat title")

    def _index_of(self, chat_id: int) -> QModelIndex:
        ids = [chat.id for chat in self.chats]
        return self._chats.index(ids.index(chat_id)) if chat_id in ids else QModelIndex()

    def _selected(self) -> None:
        if not self._quiet and len(self.selected) == 1:
            self.chosen.emit(self.selected[0])

    def _edited(self) -> None:
        if self._waiting:
            self._waiting()

    def _ask_for_menu(self, at: QPoint) -> None:
        chats = self.selected if self.indexAt(at).isValid() else []
        self.menu_wanted.emit(chats, self.viewport().mapToGlobal(at))

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        super().mouseReleaseEvent(event)
        if len(self.selected) < 2:
            self._leave()

    def _leave(self) -> None:
        if self.state() != QAbstractItemView.State.EditingState:
            self.left.emit()

    def keyboardSearch(self, search: str) -> None:
        """Typing is for the message box."""
        self.typed.emit(search)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() in (Qt.Key.Key_Delete, Qt.Key.Key_Backspace):
            if self.selected and not event.isAutoRepeat():
                self.deleting.emit([chat.id for chat in self.selected])
        elif event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            self._leave()
        elif event.matches(QKeySequence.StandardKey.Undo):
            self.undoing.emit()
        else:
            super().keyPressEvent(event)
