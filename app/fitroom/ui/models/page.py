"""The Models page: a machine, a model, the user's wishes, and what each quant would do."""

from functools import partial
from typing import TYPE_CHECKING

from PySide6.QtCore import QEvent, QTimer, QUrl
from PySide6.QtGui import QDesktopServices, QShowEvent
from PySide6.QtWidgets import QWidget

from fitroom.domain import units
from fitroom.domain.errors import FitroomError
from fitroom.domain.feed import Feed
from fitroom.domain.measurement import Measurement
from fitroom.domain.task import Progress, Task
from fitroom.domain.wishes import Wishes
from fitroom.ui.kit.job import Job
from fitroom.ui.kit.notices import Banner, ProgressPanel
from fitroom.ui.kit.theme import GAP, MARGIN, WIDE
from fitroom.ui.kit.watch import watch
from fitroom.ui.kit.widgets import button, column, label, row
from fitroom.ui.models.details import Details
from fitroom.ui.models.hardware_bar import HardwareBar
from fitroom.ui.models.quant_table import QuantTable
from fitroom.ui.models.source_bar import SourceBar
from fitroom.ui.models.wish_bar import WishBar
from fitroom.ui.shell import Shell

if TYPE_CHECKING:
    from fitroom.workflows.fitting.browse import Opening, View
    from fitroom.workflows.fitting.fit import Fitting

_STARTER = (
    "New here? Check the whole chain in about a minute with a tiny model, before a big download."
)


class ModelsPage(QWidget):
    def __init__(self, shell: Shell) -> None:
        super().__init__()
        self._shell = shell
        self.source = ""
        self.view: View | None = None
        self._picked = ""  # by the user; until then the selection follows the recommendation
        self._trying = ""
        self._online = False
        self._fitting: Feed[Fitting | None] = Feed(None)
        self.banner, self._advice, self._starter = Banner(), Banner(), Banner()
        self._opener, self._reader = Job(self, self.banner.fail), Job(self, self._fail)
        self._planner, self._trial = Job(self, self.banner.fail), Job(self, self._misfit)
        self.hardware, self.wish_bar = HardwareBar(), WishBar()
        self.sources = SourceBar(shell.runtime.workspace)
        self.table = QuantTable()
        self.details = Details(lambda: self._run(self._shown), lambda: self._try_on(self._shown))
        self._about = label(role="caption", wrap=True)
        self._card = button("Model card ↗", self._open_card, "link")
        self._status = label(role="caption")
        self._lay_out()
        self._connect()

    def _lay_out(self) -> None:
        trying = ProgressPanel(self._trial.cancel)
        self._trial.progressed.connect(trying.show_progress)
        about = row(self._about, self._status, self._card)
        about.setStretch(0, 1)
        left = column(self.wish_bar, self.table, about)
        middle = row(left, self.details, spacing=WIDE)
        middle.setStretch(0, 1)
        top = row(label("Models", "title"), self.hardware, spacing=MARGIN + GAP)
        top.setStretch(1, 1)
        layout = column(top, self._starter, self.sources, self.banner, self._advice, middle, trying)
        layout.setStretchFactor(middle, 1)
        layout.setSpacing(WIDE - 2)
        layout.setContentsMargins(MARGIN, WIDE, MARGIN, GAP)
        self.setLayout(layout)
        for hidden in (self.details, self._card):
            hidden.hide()

    def _connect(self) -> None:
        self.hardware.changed.connect(self._refresh)
        self._trial.told.connect(self._shell.show_notice)
        self.sources.chosen.connect(self.open_source)
        self.sources.failed.connect(self.banner.fail)
        self.wish_bar.changed.connect(self._replan)
        self.table.picked.connect(self._pick)
        self.table.run.connect(self._run)
        self.table.try_on.connect(self._try_on)
        self._reader.progressed.connect(self._show_reading)
        watch(self._fitting, self, lambda _: self._replan())

    def showEvent(self, event: QShowEvent) -> None:
        # Free memory, downloads and profiles change while another page is open.
        if self.sources.choice.count() == 0:
            QTimer.singleShot(0, self, lambda: self._opener.start(self._first_look, self._begin))
        elif not self._reader.busy:
            self._refresh()

    def event(self, event: QEvent) -> bool:
        # The user may have been away closing whatever held the memory.
        if event.type() == QEvent.Type.WindowActivate and self.view and not self._reader.busy:
            self._refresh()
        return super().event(event)

    def _refresh(self) -> None:
        """Scan and plan again, without abandoning headers that are still on their way."""
        if self.source:
            self._read(online=self._online and self._reader.busy)

    def open_source(self, source: str) -> None:
        self.source, self._picked = source, ""
        self.banner.hide()
        self.wish_bar.forget_context()
        self._read(online=True)

    def _first_look(self, _: Task) -> "Opening":
        from fitroom.workflows.fitting.browse import opening

        return opening(self._shell.runtime.workspace)

    def _begin(self, opening: "Opening") -> None:
        if self.hardware.choice.count() <= 2:
            self.hardware.offer(opening.presets)
        self.sources.offer(opening.catalogue)
        if opening.newcomer:
            self._starter.say(_STARTER, {"Run the starter model": self._run_starter})
        if not self.source:
            self.open_source(opening.source)

    def _read(self, online: bool) -> None:
        source, what_if, self._online = self.source, self.hardware.what_if, online

        def work(task: Task) -> None:
            from fitroom.workflows.fitting.browse import browse

            def publish(fitting: "Fitting") -> None:
                task.cancel.check()
                self._fitting.publish(fitting)

            task.report(Progress("Looking"))
            browse(self._shell.runtime, source, what_if, online, publish, task)

        self._reader.start(work)

    def _fail(self, error: FitroomError) -> None:
        self.banner.fail(error, {"Try again": partial(self.open_source, self.source)})
        self.table.say_while_empty("Choose a model above.")
        if self.view:
            self.source = self.view.fitting.repository.ref
            self.sources.show_repository(self.view.fitting.repository)

    def _show_reading(self, progress: Progress | None) -> None:
        count = (
            f" ({progress.done:.0f} of {progress.total:.0f})" if progress and progress.total else ""
        )
        self._status.setText(f"{progress.step}{count}…" if progress else "")

    def _pick(self, ref: str) -> None:
        self._picked = ref
        self._replan()

    def _replan(self) -> None:
        fitting, wishes, picked = self._fitting.value, self.wish_bar.wishes, self._picked
        if fitting is not None:
            from fitroom.workflows.fitting.browse import (
                view_of,  # loaded by the job that made the fitting
            )

            self._planner.start(lambda _: view_of(fitting, wishes, picked), self._show)

    def _show(self, view: "View") -> None:
        before, self.view = self.view, view
        fitting, real = view.fitting, self.hardware.what_if is None
        if before is None or before.fitting is not fitting:
            self._show_surroundings(fitting)
        self.table.show_table(view, self._shown, real)
        self.details.setVisible(view.row is not None)
        if (fit := view.row) is not None:
            self.details.show_row(fit, view.details, fitting.machine, view.why, real)
            if fit.plan and fit.shape:
                can_see = fit.model.projector is not None
                self.wish_bar.show_model(fit.plan.context, fit.shape.context_length, can_see)
        self._advice.hide()
        if smaller := view.table.smaller:
            title = smaller.repository.title
            actions = {
                f"Show {title}": partial(self.open_source, smaller.repository.ref),
                "Use a remote server": partial(self._shell.show_page, "engines", "remote"),
            }
            self._advice.say(f"No quant of this model fits in memory here. {title} does.", actions)

    def _show_surroundings(self, fitting: "Fitting") -> None:
        repository, machine = fitting.repository, fitting.machine
        self.hardware.show_machine(machine)
        self.sources.show_repository(repository)
        licence = f"Licence: {repository.licence}." if repository.licence else ""
        notes = (repository.summary, licence, *fitting.notes, *machine.notes)
        self._about.setText(" ".join(filter(None, notes)))
        self._card.setVisible(bool(repository.card_url))

    @property
    def _shown(self) -> str:
        return self.view.row.model.ref if self.view and self.view.row else ""

    def _open_card(self) -> None:
        url = QUrl((self.view and self.view.fitting.repository.card_url) or "")
        if url.scheme() in ("http", "https"):
            QDesktopServices.openUrl(url)

    def _run(self, ref: str) -> None:
        self._starter.hide()
        self._pick(ref)
        self._shell.run(ref, self.wish_bar.wishes)

    def _run_starter(self) -> None:
        self._starter.hide()
        self._shell.run("starter", Wishes())

    def _try_on(self, ref: str) -> None:
        wishes = self.wish_bar.wishes

        def work(task: Task) -> Measurement:
            task.report(Progress("Getting ready to try it on"))
            from fitroom.workflows.fitting.try_on import try_on

            return try_on(self._shell.runtime, ref, wishes, task)

        if not self._trial.busy:
            self._trying = ref
            self._pick(ref)
            self.banner.hide()
            self._trial.start(work, self._tried)

    def _misfit(self, error: FitroomError) -> None:
        self.banner.fail(error, {"Try again": partial(self._try_on, self._trying)})

    def _tried(self, result: Measurement) -> None:
        words = [f"Measured on this computer: {units.speed(result.decode_tps)}"]
        if result.prefill_tps:
            words.append(f"prompts at {units.speed(result.prefill_tps)}")
        words += [f"{units.memory(held.used_mib)} on {held.id}" for held in result.devices]
        self.banner.say(" ".join([", ".join(words) + ".", *result.notes]))
        self._refresh()
