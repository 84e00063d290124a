"""The Chat page: joins the list, the transcript and the composer to the runtime's feeds."""

import time
from itertools import pairwise

from PySide6.QtCore import QPoint, Qt, Signal
from PySide6.QtGui import QDragEnterEvent, QDropEvent, QKeySequence, QShortcut, QShowEvent
from PySide6.QtWidgets import QLayout, QStackedLayout, QWidget

from fitroom.chat.answering import Live
from fitroom.chat.conversation import Conversation, Summary
from fitroom.chat.prompt import context_used
from fitroom.chat.seat import Seat, seat_of
from fitroom.chat.wording import model_title
from fitroom.domain.server import Phase, ServerState
from fitroom.ui.chat.advice import Advice
from fitroom.ui.chat.composer import Composer
from fitroom.ui.chat.controls import icon_button, shrinking_label
from fitroom.ui.chat.frames import Frames
from fitroom.ui.chat.message_box import sources_in
from fitroom.ui.chat.options import OptionsPanel
from fitroom.ui.chat.sidebar import Sidebar
from fitroom.ui.chat.store_notice import StoreNotice
from fitroom.ui.chat.transcript import COLUMN_PX, GUTTER_PX, Transcript
from fitroom.ui.kit.theme import MARGIN, SMALL, WIDE
from fitroom.ui.kit.watch import watch
from fitroom.ui.kit.widgets import STRETCH, button, column, label, panel, row
from fitroom.ui.shell import Shell
from fitroom.workflows.chatting.chats import Opened, StoreNews
from fitroom.workflows.chatting.privacy import privacy_notice

_METER_EVERY_S = 2.0


class ChatPage(QWidget):
    painted = Signal(int)  # the new value of `painted_tokens`

    def __init__(self, shell: Shell) -> None:
        super().__init__(acceptDrops=True)
        self.painted_tokens = 0  # of the latest answer, as of the last paint
        self._shell, self._answers = shell, shell.runtime.answers
        self._desk = self._answers.desk
        self._opened, self._seat = Opened(), seat_of(ServerState())
        self._looping = self._was_busy = False
        self._meter_at, self._privacy = 0.0, ""
        self.sidebar = Sidebar(shell, self.new_chat)
        self.transcript = Transcript(self._answers)
        self.composer = Composer(self._desk)
        self._advice, self._notice = Advice(shell), StoreNotice(self._answers)
        self._options = OptionsPanel(self._desk)
        self._frames = Frames(self, self._show_live)
        self._escape = QShortcut(QKeySequence("Esc"), self, self._stop)
        self._lay_out()
        self._frames.painted.connect(self._note_painted)
        self.composer.sent.connect(self._send)
        self.composer.stopped.connect(self._stop)
        self.composer.box.offered.connect(self._advice.attach)
        watch(shell.runtime.server.state, self, self._show_server)
        watch(self._desk.news, self, self._show_news)
        watch(self._desk.opened, self, lambda _: self._refresh())
        watch(self._answers.live, self, lambda _: self._refresh())
        self._desk.start()

    @property
    def chat(self) -> Conversation:
        return self._opened.chat

    def _lay_out(self) -> None:
        self._title, self._model = shrinking_label("heading"), shrinking_label("caption")
        options = button("Options", self._toggle_options, tip="System prompt and sampling")
        options.setCheckable(True)
        self._more = icon_button("more", "More", self._show_menu, "Rename, pin, export, import")
        header = row(column(self._title, self._model, spacing=0), options, self._more)
        header.setStretch(0, 1)
        self._greeting, self._hint = label(role="title"), label(role="muted", wrap=True)
        self._choose = button("Choose a model", lambda: self._shell.show_page("models"), "primary")
        for words in (self._greeting, self._hint):
            words.setAlignment(Qt.AlignmentFlag.AlignCenter)
        choose = row(STRETCH, self._choose, STRETCH)
        self._welcome = panel(column(STRETCH, self._greeting, self._hint, choose, STRETCH))
        self._stack = QStackedLayout()
        self._stack.addWidget(self._welcome)
        self._stack.addWidget(self.transcript)
        self._caution = label(role="warning", wrap=True)
        parts = (self.sidebar.progress, self._advice, self._caution, self.composer)
        bottom = panel(column(*parts, spacing=SMALL + 2))
        middle = column(
            _centred(panel(column(header, self._notice))), self._stack, _centred(bottom)
        )
        middle.setStretch(1, 1)
        self._middle = panel(middle)
        self.setLayout(
            row(self.sidebar, self._middle, self._options, spacing=WIDE + SMALL, margin=MARGIN)
        )
        self._options.hide()

    def _refresh(self) -> None:
        # An answer leaves the live feed after its chat and its problem are published.
        live, problems = self._answers.live.value, self._answers.problems.value
        before, opened = self._opened, self._desk.opened.value
        self._opened, chat = opened, opened.chat
        another = opened.visit != before.visit
        if another:
            self._enter(before)
        feed = live.get(chat.id)
        busy = feed is not None
        self._looping &= busy
        self._title.setText(chat.title or "New chat")
        self._stack.setCurrentWidget(self.transcript if chat.turns else self._welcome)
        self.transcript.show_turns(chat.turns, busy)
        if another and opened.found_id:
            self.transcript.go_to(opened.found_id)
        self.composer.show_chat(chat)
        self.composer.show_answering(busy)
        self._escape.setEnabled(busy)
        self._frames.follow(feed)
        self.sidebar.list.show_answering(live)
        self._advice.start_model_for(problems)
        self._show_around(busy, another)
        if self._was_busy and not busy and chat.last and chat.last.stats:
            self._frames.paint_now(chat.last.stats.timings.tokens)
        self._was_busy = busy

    def _enter(self, before: Opened) -> None:
        self.transcript.start_over()
        self.sidebar.list.show_open(self.chat.id)
        self._was_busy = self._looping = False
        typed_early = not before.visit and self.composer.box.toPlainText()
        if not typed_early and (self.chat.id, self.chat.created_at) != (
            before.chat.id,
            before.chat.created_at,
        ):
            self.composer.show_draft(self.chat.draft)

    def _show_around(self, busy: bool, another_chat: bool = False) -> None:
        chat, seat = self.chat, self._seat
        self._advice.show_state(chat, seat, busy, self._looping)
        self._options.show_options(chat.options, seat.advice if seat else (), another_chat)
        self.composer.show_context(context_used(chat), seat.context if seat else None)
        caution = f"{self._privacy} {_blindness(chat, seat)}".strip()
        self._caution.setText(f"⚠ {caution}")
        self._caution.setVisible(bool(caution))

    def _show_live(self, live: Live) -> bool:
        if live.looping != self._looping:
            self._looping = live.looping
            self._advice.show_state(self.chat, self._seat, True, live.looping)
        stats, now = live.message.stats, time.monotonic()
        if stats and stats.timings.prompt_tokens and now > self._meter_at:
            self._meter_at = now + _METER_EVERY_S
            used = stats.timings.prompt_tokens + stats.timings.tokens
            self.composer.show_context(used, self._seat.context if self._seat else None)
        return self.transcript.show_live(live)

    def _show_server(self, state: ServerState) -> None:
        self._seat = seat = seat_of(state)
        self._privacy = privacy_notice(state)
        thrifty = seat is not None and seat.fills_processor
        self._frames.sharing_processor = self.transcript.thrifty = thrifty
        starting = state.phase is Phase.STARTING
        name = (
            model_title(state.launch.model.name, state.launch.model.quant) if state.launch else ""
        )
        self._model.setText(
            name if seat else f"Starting {name}…" if starting else "No model is running"
        )
        self._greeting.setText("What shall we try?" if seat or starting else "No model is running")
        if seat is None:
            hint = (
                "You can send a message already."
                if starting
                else "Choose one, or just send a message to start the last one again."
            )
        else:
            hint = f"You are talking to {name}." + " Nothing leaves this computer." * (
                not self._privacy
            )
        self._hint.setText(hint)
        self._choose.setVisible(seat is None and not starting)
        self._show_around(self._was_busy)

    def _show_news(self, news: StoreNews) -> None:
        self._notice.show_news(news)
        if news.unsent:
            self._refresh()
            self.composer.show_draft(f"{news.unsent}\n{self.composer.box.toPlainText()}".strip())

    def _note_painted(self, tokens: int) -> None:
        self.painted_tokens = tokens
        self.painted.emit(tokens)

    def _send(self, text: str) -> None:
        self.painted_tokens = 0
        self._answers.send(text)
        self.composer.show_answering(True)
        self.transcript.follow()

    def _stop(self) -> None:
        self._answers.stop(self.chat.id)

    def new_chat(self) -> None:
        self.sidebar.search.clear()
        self._desk.open_new()
        self.composer.setFocus()

    def _toggle_options(self) -> None:
        self._options.setVisible(self._options.isHidden())

    def _show_menu(self) -> None:
        chat = self.chat
        summary = Summary(chat.id, chat.title, chat.pinned, chat.updated_at) if chat.turns else None
        self.sidebar.show_menu(summary, self._more.mapToGlobal(QPoint(0, self._more.height())))

    def showEvent(self, event: QShowEvent) -> None:
        if not event.spontaneous():
            self.composer.setFocus()

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        event.setAccepted(bool(sources_in(event.mimeData())))

    def dropEvent(self, event: QDropEvent) -> None:
        self._advice.attach(sources_in(event.mimeData()))
        event.setDropAction(Qt.DropAction.CopyAction)  # a file manager removes what was "moved"
        event.accept()

    def focusNextPrevChild(self, forwards: bool) -> bool:
        """Messages come and go, so the order of the Tab key is worked out when it is pressed."""
        self.transcript.reach_further()
        for first, second in pairwise(self._tab_stops()):
            QWidget.setTabOrder(first, second)
        moved = super().focusNextPrevChild(forwards)
        focus = self.window().focusWidget()
        if focus is not None and self.transcript.viewport().isAncestorOf(focus):
            self.transcript.reveal(
                focus, focus.rect().adjusted(0, 0, 0, min(40 - focus.height(), 0))
            )
        return moved

    def _tab_stops(self) -> list[QWidget]:
        def place(widget: QWidget) -> tuple[int, int]:
            at = widget.mapTo(self, QPoint())
            if self.transcript.isAncestorOf(widget):  # it may be scrolled beyond its neighbours
                return (self.transcript.mapTo(self, QPoint()).y() // 16 + 1, at.y() * 4096 + at.x())
            return ((at.y() + min(widget.height(), 32) // 2) // 16, at.x())

        return [
            widget
            for part in (self.sidebar, self._middle, self._options)
            for widget in sorted(part.findChildren(QWidget), key=place)
            if widget.isVisible() and not widget.focusProxy()
            if widget.focusPolicy() & Qt.FocusPolicy.TabFocus
        ]


def _centred(part: QWidget) -> QLayout:
    """In line with the transcript's column."""
    part.setMaximumWidth(COLUMN_PX)
    line = row(STRETCH, part, STRETCH, spacing=0)
    line.setStretch(1, 1000)
    line.setContentsMargins(0, 0, GUTTER_PX, 0)
    return line


def _blindness(chat: Conversation, seat: Seat | None) -> str:
    sent = (turn.message for turn in chat.turns[:-1] if not turn.left_out)
    if seat and not seat.sees and any(file.is_image for each in sent for file in each.attachments):
        return "The model cannot see the images in this chat."
    return ""
