"""Reads files into the draft, with progress, and says what is refused or left out."""

from collections.abc import Sequence
from functools import partial

from PySide6.QtWidgets import QWidget

from fitroom.chat.chat_files import Source, attach
from fitroom.core.errors import FitroomError
from fitroom.ui.kit.job import Job
from fitroom.ui.kit.notices import Banner, ProgressPanel
from fitroom.ui.kit.watch import watch
from fitroom.ui.kit.widgets import column
from fitroom.ui.shell import Shell

_REFUSALS_SHOWN = 5


class Attaching(QWidget):
    def __init__(self, shell: Shell) -> None:
        super().__init__()
        self._shell = shell
        self._refused = Banner()
        self._left_out = Banner()
        self._notices: list[str] = []
        self._reading = Job(self, self._refused.fail)
        self._queued: list[Source] = []
        progress = ProgressPanel(self._cancel)
        self._reading.progressed.connect(progress.show_progress)
        self._reading.failed.connect(lambda _: self._queued.clear())
        self._reading.told.connect(self._show_left_out)
        self.setLayout(column(self._refused, self._left_out, progress))
        watch(shell.runtime.client.pending, self, self._hear_of_start)

    def attach(self, sources: Sequence[Source]) -> None:
        self._queued += sources
        if not self._reading.busy:
            self.dismiss()
            self._read([])

    def dismiss(self) -> None:
        self._refused.hide()
        self._left_out.hide()
        self._notices.clear()

    def _show_left_out(self, notice: str) -> None:
        """Show each folder's summary, with the names of its files in a box that scrolls."""
        self._notices.append(notice)
        parts = [each.partition("\n") for each in self._notices]
        summary = " ".join(first for first, _, _ in parts)
        self._left_out.say(summary, detail="\n\n".join(rest for _, _, rest in parts))

    def _hear_of_start(self, coming: object) -> None:
        if coming:  # what the running model could not see, the next may
            self._refused.hide()

    def _cancel(self) -> None:
        self._queued.clear()
        self._reading.cancel()

    def _read(self, refusals: list[FitroomError]) -> None:
        sources = self._queued
        self._queued = []
        if sources:
            work = partial(attach, self._shell.runtime.answers, sources)
            self._reading.start(work, lambda more: self._read(refusals + more))
        elif refusals:
            self._show_refusals(refusals)

    def _show_refusals(self, refusals: list[FitroomError]) -> None:
        lines = [refusal.message for refusal in refusals[:_REFUSALS_SHOWN]]
        unnamed = len(refusals) - len(lines)
        if unnamed:
            lines.append(f"{unnamed} more cannot be attached either.")
        self._refused.say("\n".join(lines), tone="warning")
