"""The Chat page: joins the list, the transcript and the composer to the runtime's feeds."""

import time

from PySide6.QtCore import QPoint, QRect, Qt, Signal
from PySide6.QtGui import QDragEnterEvent, QDropEvent, QKeySequence, QShortcut, QShowEvent
from PySide6.QtWidgets import QLayout, QStackedLayout, QWidget

from fitroom.chat.answering import Live
from fitroom.chat.conversation import Conversation, Summary
from fitroom.chat.prompt import context_used
from fitroom.chat.target import ChatTarget, can_switch_thinking, target_of
from fitroom.chat.wording import model_title
from fitroom.domain.server import Phase, ServerState
from fitroom.ui.chat.advice import Advice
from fitroom.ui.chat.attaching import Attaching
from fitroom.ui.chat.composer import Composer
from fitroom.ui.chat.frames import Frames
from fitroom.ui.chat.message_box import sources_in
from fitroom.ui.chat.options import ChatOptionsPanel
from fitroom.ui.chat.sidebar import ChatSidebar
from fitroom.ui.chat.store_notice import StoreNotice
from fitroom.ui.chat.tab_order import order_tabs
from fitroom.ui.chat.transcript import COLUMN_PX, GUTTER_PX, Transcript
from fitroom.ui.chat.welcome import Welcome
from fitroom.ui.kit.icons import icon_button
from fitroom.ui.kit.job import Job
from fitroom.ui.kit.theme import MARGIN
from fitroom.ui.kit.watch import watch
from fitroom.ui.kit.widgets import (
    STRETCH,
    ElidedLabel,
    button,
    column,
    label,
    panel,
    row,
    rule,
    show_text,
)
from fitroom.ui.shell import Shell
from fitroom.workflows.chatting.chats import Opened
from fitroom.workflows.chatting.privacy import privacy_notice

_METER_EVERY_S = 2.0
_REVEALED_PX = 40


class ChatPage(QWidget):
    painted = Signal(int)  # the new value of `painted_tokens`

    def __init__(self, shell: Shell) -> None:
        super().__init__(acceptDrops=True)
        self.painted_tokens = 0  # of the latest answer, as of the last paint
        self._shell, self._answers = shell, shell.runtime.answers
        self._controller = self._answers.controller
        self._opened = Opened()
        self._target: ChatTarget | None = None
        self._looping = self._was_busy = False
        self._meter_at, self._privacy = 0.0, ""
        self._unsent_count = 0
        self.sidebar = ChatSidebar(shell, self.new_chat)
        self.transcript = Transcript(self._answers)
        self.composer = Composer(self._controller)
        self._advice, self._attaching = Advice(shell), Attaching(shell)
        self._welcome, self._notice = Welcome(shell), StoreNotice(self._answers)
        self._asking = Job(self, shell.show_error)  # whether the model can think
        self._asked_of: ChatTarget | None = None
        self._options = ChatOptionsPanel(self._controller)
        self._frames = Frames(self, self._show_live)
        self._escape = QShortcut(QKeySequence("Esc"), self, self._stop)
        self._lay_out()
        self._frames.painted.connect(self._note_painted)
        self.composer.sent.connect(self._send)
        self.composer.stopped.connect(self._stop)
        self.composer.box.offered.connect(self._attaching.attach)
        self.composer.box.paged.connect(self.transcript.turn_page)
        watch(shell.runtime.server.state, self, lambda _: self._show_server())
        watch(shell.runtime.pool.pending, self, lambda _: self._show_server())
        watch(self._controller.unsent, self, self._give_back)
        watch(self._controller.news, self, self._notice.show_news)
        watch(self._controller.opened, self, lambda _: self._refresh())
        watch(self._answers.live, self, lambda _: self._refresh())
        self._controller.start()

    @property
    def chat(self) -> Conversation:
        return self._opened.chat

    def _lay_out(self) -> None:
        self._title, self._model = ElidedLabel("heading"), ElidedLabel("caption")
        options = button("Options", self._toggle_options, tip="System prompt and sampling")
        options.setCheckable(True)
        self._more = icon_button("more", "More", self._show_menu, "Rename, pin, export, import")
        header = row(column(self._title, self._model, spacing=0), options, self._more)
        header.setStretch(0, 1)
        self._stack = QStackedLayout()
        self._stack.addWidget(self._welcome)
        self._stack.addWidget(self.transcript)
        self._rule = rule()
        self._caution = label(role="warning", wrap=True)
        parts = (self.sidebar.progress, self._attaching, self._advice, self._caution, self.composer)
        top = panel(column(header, self._notice, self._rule))
        middle = column(_centred(top), self._stack, _centred(panel(column(*parts))), spacing=0)
        middle.setStretch(1, 1)
        self._middle = panel(middle)
        layout = row(self.sidebar, self._middle, self._options, spacing=MARGIN)
        layout.setContentsMargins(MARGIN, MARGIN, MARGIN, 0)
        self.setLayout(layout)
        self._options.hide()

    def _refresh(self) -> None:
        # An answer leaves the live feed after its chat and its problem are published.
        live = self._answers.live.value
        before, opened = self._opened, self._controller.opened.value
        self._opened, chat = opened, opened.chat
        another = opened.visit != before.visit
        if another:
            self._enter(before)
        feed = live.get(chat.id)
        busy = feed is not None
        self._looping &= busy
        self._title.setText(chat.title or "New chat")
        self._rule.setVisible(bool(chat.turns))
        self._stack.setCurrentWidget(self.transcript if chat.turns else self._welcome)
        self.transcript.show_turns(chat.turns, busy)
        if another and opened.found_id:
            self.transcript.go_to(opened.found_id)
        self.composer.show_chat(chat)
        self.composer.show_answering(busy)
        self._escape.setEnabled(busy)
        self._frames.follow(feed)
        self.sidebar.list.show_answering(live)
        self._show_around(busy, another)
        if self._was_busy and not busy and chat.last and chat.last.stats:
            self._frames.paint_now(chat.last.stats.timings.tokens)
        self._was_busy = busy

    def _enter(self, before: Opened) -> None:
        self.transcript.start_over()
        self.sidebar.list.show_open(self.chat.id)
        self._was_busy = self._looping = False
        self._attaching.dismiss()
        # A restored store reuses ids.
        if (self.chat.id, self.chat.created_at) != (before.chat.id, before.chat.created_at):
            self.composer.open_draft(self.chat)

    def _show_around(self, busy: bool, another_chat: bool = False) -> None:
        chat, target = self.chat, self._target
        self._advice.show_state(chat, target, busy, self._looping)
        self._options.show_options(chat.options, target.advice if target else (), another_chat)
        self.composer.show_context(context_used(chat), target.context if target else None)
        caution = f"{self._privacy} {_blindness(chat, target)}".strip()
        show_text(self._caution, caution and f"⚠ {caution}")

    def _show_live(self, live: Live) -> bool:
        if live.looping != self._looping:
            self._looping = live.looping
            self._advice.show_state(self.chat, self._target, True, live.looping)
        stats, now = live.message.stats, time.monotonic()
        if stats and stats.timings.prompt_tokens and now > self._meter_at:
            self._meter_at = now + _METER_EVERY_S
            used = stats.timings.prompt_tokens + stats.timings.tokens
            self.composer.show_context(used, self._target.context if self._target else None)
        return self.transcript.show_live(live)

    def _show_server(self) -> None:
        pool = self._shell.runtime.pool
        state = pool.server.state.value
        self._target = target = target_of(state)
        self._privacy = privacy_notice(state)
        thrifty = target is not None and target.fills_processor
        self._frames.sharing_processor = self.transcript.thrifty = thrifty
        coming = bool(pool.pending.value) or state.phase in (Phase.STARTING, Phase.PAUSED)
        self._model.setText(_model_line(state, coming))
        self._welcome.show_target(target, coming, stays_here=not self._privacy)
        self._show_around(self._was_busy)
        if (
            target and target != self._asked_of and state.phase is Phase.READY
        ):  # asking would wake it
            self._asked_of, endpoint = target, target.endpoint
            self._asking.start(
                lambda task: can_switch_thinking(endpoint, task.cancel),
                self.composer.thinking.setVisible,
            )

    def _give_back(self, unsent: tuple[str, ...]) -> None:
        if texts := unsent[self._unsent_count :]:
            self._unsent_count = len(unsent)
            self._refresh()
            self.composer.put_first("\n".join(texts))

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
        self._controller.open_new()
        self.composer.box.setFocus()

    def _toggle_options(self) -> None:
        self._options.setVisible(self._options.isHidden())

    def _show_menu(self) -> None:
        chat = self.chat
        summary = Summary(chat.id, chat.title, chat.pinned, chat.updated_at) if chat.turns else None
        self.sidebar.show_menu(summary, self._more.mapToGlobal(QPoint(0, self._more.height())))

    def showEvent(self, event: QShowEvent) -> None:
        if not event.spontaneous():
            self.composer.box.setFocus()

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        event.setAccepted(bool(sources_in(event.mimeData())))

    def dropEvent(self, event: QDropEvent) -> None:
        self._attaching.attach(sources_in(event.mimeData()))
        event.setDropAction(Qt.DropAction.CopyAction)  # a file manager removes what was "moved"
        event.accept()

    def focusNextPrevChild(self, forwards: bool) -> bool:
        """Messages come and go, so the order of the Tab key is worked out when it is pressed."""
        self.transcript.reach_further()
        order_tabs(self, (self.sidebar, self._middle, self._options), self.transcript)
        moved = super().focusNextPrevChild(forwards)
        focus = self.window().focusWidget()
        if focus is not None and self.transcript.viewport().isAncestorOf(focus):
            first_lines = QRect(0, 0, focus.width(), min(focus.height(), _REVEALED_PX))
            self.transcript.reveal(focus, first_lines)
        return moved


def _centred(part: QWidget) -> QLayout:
    """In line with the transcript's column."""
    part.setMaximumWidth(COLUMN_PX)
    line = row(STRETCH, part, STRETCH, spacing=0)
    line.setStretch(1, 1000)
    line.setContentsMargins(0, 0, GUTTER_PX, 0)
    return line


def _model_line(state: ServerState, coming: bool) -> str:
    if state.launch and (state.endpoint or state.phase is Phase.STARTING):
        name = model_title(state.launch.model.name, state.launch.model.quant)
        return name if state.endpoint else f"Starting {name}…"
    return "Waiting for the model…" if coming else "No model is running"


def _blindness(chat: Conversation, target: ChatTarget | None) -> str:
    sent = (turn.message for turn in chat.turns[:-1] if not turn.left_out)
    if target and not target.sees and any(message.has_image for message in sent):
        return "The model cannot see the images in this chat."
    return ""
