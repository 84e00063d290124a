"""The Models page: a machine, a model, the user's options, and what each quant would do."""

from functools import partial
from typing import TYPE_CHECKING

from PySide6.QtCore import QEvent, Qt, QTimer
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QWidget

from fitroom.domain import units
from fitroom.domain.errors import FitroomError
from fitroom.domain.measurement import Measurement
from fitroom.domain.task import Progress, Task
from fitroom.ui.engines.updates import update_engine
from fitroom.ui.kit.job import Job
from fitroom.ui.kit.notices import Banner, ProgressPanel
from fitroom.ui.kit.theme import MARGIN, WIDE
from fitroom.ui.kit.watch import watch
from fitroom.ui.kit.widgets import ElidedLabel, column, page_header, panel, row
from fitroom.ui.models.about import AboutPanel
from fitroom.ui.models.details import QuantDetails
from fitroom.ui.models.hardware_bar import HardwareBar
from fitroom.ui.models.option_bar import OptionBar
from fitroom.ui.models.quant_table import QuantTable
from fitroom.ui.models.reader import Reader
from fitroom.ui.models.source_bar import SourceBar
from fitroom.ui.shell import Shell

if TYPE_CHECKING:
    from fitroom.workflows.fitting.browse import Opening, View
    from fitroom.workflows.fitting.fit import FitInputs

_STARTER = "New here? Before a big download, a tiny model shows in a minute that everything works."


class ModelsPage(QWidget):
    def __init__(self, shell: Shell) -> None:
        super().__init__()
        self._shell = shell
        self.view: View | None = None
        self._opening: Opening | None = None
        self._picked = ""  # by the user; until then the selection follows the recommendation
        self._trying = ""
        self.banner, self._advice, self._starter = Banner(), Banner(), Banner()
        self.reader = Reader(self, shell.runtime, self._fail)
        self._planner, self._queuer = Job(self, self.banner.fail), Job(self, self.banner.fail)
        self._opener, self._trial = Job(self, self._fail_to_open), Job(self, self._misfit)
        self.hardware, self.option_bar = HardwareBar(), OptionBar()
        self.sources = SourceBar(shell.runtime.workspace)
        self.table, self.details = QuantTable(), QuantDetails()
        self._about, self._status = AboutPanel(self.reader.refresh), ElidedLabel("caption")
        self._lay_out()
        self._connect()

    def _lay_out(self) -> None:
        trying = ProgressPanel(self._trial.cancel)
        self._trial.progressed.connect(trying.show_progress)
        self._status.setAlignment(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
        options = row(self.option_bar, self._status)
        options.setStretch(1, 1)
        left = column(options, self.table, self._about)
        left.setStretch(1, 1)
        both = row(panel(left), self.details, spacing=WIDE)
        both.setStretch(0, 1)
        middle = panel(both)
        layout = column(
            page_header("Models", self.hardware),
            *(self._starter, self.sources, self.banner, self._advice, middle, trying),
            spacing=WIDE,
        )
        layout.setStretchFactor(middle, 1)
        layout.setContentsMargins(MARGIN, MARGIN, MARGIN, 0)
        self.setLayout(layout)
        self.details.hide()

    def _connect(self) -> None:
        self.hardware.changed.connect(self.reader.plan_for)
        self._trial.told.connect(self._shell.show_notice)
        self.reader.job.told.connect(self._shell.show_notice)
        self.sources.chosen.connect(self.open_source)
        self.sources.failed.connect(self.banner.fail)
        self.option_bar.changed.connect(self._replan)
        self.table.picked.connect(self._pick)
        for part in (self.table, self.details):
            part.run_asked.connect(self._run)
            part.try_on_asked.connect(self._try_on)
        self.details.download_asked.connect(self._download)
        self.details.update_asked.connect(partial(update_engine, self._shell, self.reader.refresh))
        for job in (self.reader.job, self._queuer):
            job.progressed.connect(self._show_reading)
        self.reader.finished.connect(self._about.show_notes)
        watch(self.reader.fitting, self, lambda _: self._replan())

    def showEvent(self, event: QShowEvent) -> None:
        # Free memory, downloads and profiles change while another page is open.
        if self._opening is None:
            QTimer.singleShot(0, self, self._open)
        elif not self.reader.job.busy:
            self.reader.refresh()

    def event(self, event: QEvent) -> bool:
        # The user may have been away closing whatever held the memory.
        if event.type() == QEvent.Type.WindowActivate and self.view and not self.reader.job.busy:
            self.reader.refresh()
        return super().event(event)

    def open_source(self, source: str) -> None:
        self._picked = ""
        self.banner.hide()
        self._about.forget_notes()
        self.option_bar.forget_context()
        self.reader.open(source)

    def _open(self) -> None:
        def work(_: Task) -> "Opening":
            from fitroom.workflows.fitting.browse import opening

            return opening(self._shell.runtime.workspace)

        self._opener.start(work, self._begin)

    def _fail_to_open(self, error: FitroomError) -> None:
        self.banner.fail(error, {"Try again": self._open})
        self.table.say_while_empty("Nothing can be planned yet.")

    def _begin(self, opening: "Opening") -> None:
        self._opening = opening
        self.hardware.offer(opening.presets)
        self.sources.offer(opening.catalogue)
        if opening.newcomer:
            self._starter.say(_STARTER, {"Run the starter model": self._run_starter})
        if not self.reader.source:
            self.open_source(opening.source)

    def _fail(self, error: FitroomError) -> None:
        """The page goes back to the model that it showed, or else to the catalogue's first."""
        failed = self.reader.source
        self.banner.fail(error, {"Try again": partial(self.open_source, failed)})
        self.table.say_while_empty("Choose a model above.")
        if self.view:
            self.reader.source = self.view.fitting.repository.ref
            self.sources.show_repository(self.view.fitting.repository)
        elif self._opening and failed != (first := self._opening.catalogue[0].ref):
            self.reader.open(first)

    def _show_reading(self, progress: Progress | None) -> None:
        done = f" {progress.fraction:.0%}" if progress and progress.fraction else ""
        self._status.setText(f"{progress.step}…{done}" if progress else "")

    def _pick(self, ref: str) -> None:
        self._picked = ref
        self._replan()

    def _replan(self) -> None:
        fitting, options, picked = self.reader.fitting.value, self.option_bar.given, self._picked
        if fitting is not None:
            # Loaded already, by the job that made the fitting.
            from fitroom.workflows.fitting.browse import view_of

            self._planner.start(partial(view_of, fitting, options, picked), self._show)

    def _show(self, view: "View") -> None:
        before, self.view = self.view, view
        fitting, real = view.fitting, self.reader.what_if is None
        if before is None or before.fitting is not fitting:
            self._show_surroundings(fitting)
        self.table.show_table(view, real)
        self.details.setVisible(view.row is not None)
        if (fit := view.row) is not None:
            machine = fit.launch.machine if fit.launch else fitting.machine
            self.details.show_row(fit, view.details, machine, view.why, real)
            if fit.plan and fit.shape:
                can_see = fit.model.projector is not None
                self.option_bar.show_model(fit.plan, fit.shape.context_length, can_see)
        self._advice.setVisible(view.table.smaller is not None)
        if smaller := view.table.smaller:
            title = smaller.repository.title
            actions = {
                f"Show {title}": partial(self.open_source, smaller.repository.ref),
                "Use a remote server": partial(self._shell.show_page, "engines", "remote"),
            }
            self._advice.say(f"No quant of this model fits in memory here. {title} does.", actions)

    def _show_surroundings(self, fitting: "FitInputs") -> None:
        self.hardware.show_machine(fitting.machine)
        self.sources.show_repository(fitting.repository)
        self._about.show_repository(fitting.repository)
        if self._shell.runtime.server.state.value.endpoint:
            self._starter.hide()

    def _run(self, ref: str) -> None:
        self._starter.hide()
        self._pick(ref)
        self._shell.run(ref, self.option_bar.given)

    def _run_starter(self) -> None:
        self._starter.hide()
        self._shell.run("starter", {})

    def _download(self, ref: str) -> None:
        runtime, vision = self._shell.runtime, self.option_bar.images.isChecked()

        def work(task: Task) -> str:
            from fitroom.library.find import find_model

            model = find_model(runtime.workspace, ref, task)
            runtime.downloads.add(model, vision, task)
            return f"{model.name} {model.quant} is in the download queue."

        library = {"Open Library": partial(self._shell.show_page, "library")}
        if not self._queuer.busy:
            self.banner.hide()
            self._queuer.start(work, lambda words: self.banner.say(words, library), "Queuing it")

    def _try_on(self, ref: str) -> None:
        options = self.option_bar.given

        def work(task: Task) -> Measurement:
            from fitroom.launch.request import Request
            from fitroom.workflows.fitting.try_on import try_on

            return try_on(self._shell.runtime.pool, Request(ref, options), task).measurement

        if not self._trial.busy:
            self._trying = ref
            self._pick(ref)
            self.banner.hide()
            self._trial.start(work, self._tried, "Getting ready to try it on")

    def _misfit(self, error: FitroomError) -> None:
        self.banner.fail(error, {"Try again": partial(self._try_on, self._trying)})

    def _tried(self, result: Measurement) -> None:
        words = [f"Measured on this computer: {units.speed(result.decode_tps)}"]
        if result.prefill_tps:
            words.append(f"prompts at {units.speed(result.prefill_tps)}")
        words += [f"{units.memory(held.used_mib)} on {held.id}" for held in result.devices]
        self.banner.say(" ".join([", ".join(words) + ".", *result.notes]))
        self.reader.refresh()
