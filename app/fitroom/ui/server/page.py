"""The Server page: what runs, how well, and how to reach it."""

from functools import partial
from pathlib import PurePath

from PySide6.QtWidgets import QTabWidget, QWidget

from fitroom.domain import units
from fitroom.domain.errors import FitroomError, Fix
from fitroom.domain.gauges import Alert, GaugeState
from fitroom.domain.server import Endpoint, Launch, Phase, ServerState
from fitroom.domain.task import Task
from fitroom.profiles.shell import OWN_SHELL, write_command
from fitroom.ui.kit.job import Job
from fitroom.ui.kit.notices import Actions, Banner, ProgressPanel
from fitroom.ui.kit.plan_view import PlanView
from fitroom.ui.kit.theme import GAP, MARGIN, SMALL, WIDE
from fitroom.ui.kit.watch import watch
from fitroom.ui.kit.widgets import (
    STRETCH,
    button,
    card,
    clear,
    column,
    label,
    panel,
    row,
    scrolling,
    set_role,
)
from fitroom.ui.server.charts import Charts
from fitroom.ui.server.connect import ConnectPanel
from fitroom.ui.server.log_view import LogView
from fitroom.ui.server.options import OptionsPanel
from fitroom.ui.shell import Shell
from fitroom.workflows.serving.last_run import Request, last_request
from fitroom.workflows.serving.server_settings import note_address_given

_PHASES = {
    Phase.STOPPED: ("○ Stopped", "muted"),
    Phase.STARTING: ("◌ Starting", "warning"),
    Phase.READY: ("● Ready", "good"),
    Phase.SLEEPING: ("◐ Asleep until the next request", "muted"),
    Phase.STOPPING: ("◌ Stopping", "muted"),
    Phase.FAILED: ("✕ Failed", "danger"),
}


def _summary(launch: Launch, endpoint: Endpoint | None) -> str:
    plan, build = launch.plan, launch.engine.capabilities.build
    parts = (
        endpoint and endpoint.url,
        plan.context and f"{units.tokens(plan.context)} tokens of context",
        f"MTP drafts {plan.mtp_draft} tokens ahead" if plan.mtp_draft else None,
        plan.n_cpu_moe and plan.devices and f"the experts of {plan.n_cpu_moe} layers in RAM",
        f"llama.cpp b{build}" if build else PurePath(launch.engine.name).name,
    )
    return " · ".join(str(part) for part in parts if part)


class ServerPage(QWidget):
    def __init__(self, shell: Shell) -> None:
        super().__init__()
        self._shell, self._runtime = shell, shell.runtime
        self._state = ServerState()
        self._alerts_shown: tuple[Alert, ...] = ()
        self._dismissed: set[str] = set()
        self._last: Request | None = None
        self._phase, self._name = label(), label(role="heading", wrap=True)
        self._summary = label(role="muted", wrap=True)
        self._choose = button("Choose a model", partial(shell.show_page, "models"))
        self._again = button("Start", self._restart)
        self._stop = button("Stop", self._stop_server)
        self._failure, self._notices, self._alerts = Banner(False), Banner(), column()
        self._job, self._errand = Job(self, self._show_failure), Job(self, shell.show_error)
        self._progress = ProgressPanel(self._cancel_start)
        self._job.progressed.connect(self._progress.show_progress)
        self.charts, self.log = Charts(self._runtime), LogView(self._runtime.server.log)
        self.connect_panel = ConnectPanel(self._keep_address, self._restart_for_agents)
        self.options, self._plan = OptionsPanel(shell, self._restart), PlanView()
        self.tabs = self._make_tabs()
        words = column(self._name, self._summary, spacing=SMALL)
        head = row(words, self._phase, self._choose, self._again, self._stop, spacing=WIDE)
        head.setStretch(0, 1)
        news = (self._progress, self._failure, self._notices, self._alerts)
        body = column(label("Server", "title"), card(head), *news, self.tabs, margin=MARGIN)
        body.setStretchFactor(self.tabs, 1)
        self.setLayout(column(scrolling(body)))
        self._show(self._runtime.server.state.value)
        watch(self._runtime.server.state, self, self._show)
        watch(self._runtime.gauges.state, self, self._show_alerts)
        self._runtime.gauges.start()
        self._errand.start(lambda _: last_request(self._runtime.workspace), self._remember)

    def _make_tabs(self) -> QTabWidget:
        tabs = QTabWidget()
        tabs.setAccessibleName("Server")
        self._no_plan = label("Run a model, and the plan that it runs with appears here.", "muted")
        pages = {
            "Activity": self.charts,
            "Connect": self.connect_panel,
            "Plan": scrolling(column(self._no_plan, self._plan, STRETCH)),
            "Log": self.log,
            "Options": self.options,
        }
        for title, page in pages.items():
            frame = panel(column(page))
            frame.setContentsMargins(0, GAP, 0, 0)
            tabs.addTab(frame, title)
        return tabs

    def _remember(self, request: Request | None) -> None:
        self._last = request
        self._show(self._state)

    def _show(self, state: ServerState) -> None:
        before, self._state = self._state, state
        words, role = _PHASES[state.phase]
        self._phase.setText(words)
        set_role(self._phase, role)
        self._show_launch(state, before)
        idle = state.phase in (Phase.STOPPED, Phase.FAILED)
        self._choose.setVisible(idle)
        self._stop.setVisible(not idle and state.phase is not Phase.STARTING)
        self._again.setText("Start" if idle else "Restart")
        self._again.setVisible(bool(self._request()) and (idle or bool(state.endpoint)))
        if not self._job.busy:
            self._progress.show_progress(state.progress)
        if state.failure:
            self._show_failure(state.failure)
        elif state.phase is not before.phase:
            self._failure.hide()
        if state.notices != before.notices or state.told != before.told:
            self._notices.say("\n".join(state.notices))
            self._notices.setVisible(bool(state.notices))
        if (state.endpoint, state.launch) != (before.endpoint, before.launch) or not state.launch:
            self.connect_panel.show_state(state)

    def _show_launch(self, state: ServerState, before: ServerState) -> None:
        launch, request = state.launch, self._request()
        self._no_plan.setVisible(not (launch and launch.machine))
        self._plan.setVisible(bool(launch and launch.machine))
        if launch is None:
            self._name.setText("No model is running")
            serves = "A running model answers the Chat page, your editor and coding agents."
            self._summary.setText(f"Last time: {request.ref}" if request else serves)
            return
        self._name.setText(" · ".join(filter(None, (launch.model.name, launch.model.quant))))
        summary = _summary(launch, state.endpoint)
        self._summary.setText("\n".join((summary, *launch.engine.notes)))
        if state.argv != before.argv or launch is not before.launch:
            self.log.command.setPlainText(
                write_command(state.argv, OWN_SHELL) if state.argv else ""
            )
            if launch.machine:
                self._plan.show_plan(launch.plan, launch.machine)

    def _show_failure(self, failure: FitroomError) -> None:
        self._failure.fail(failure, self._remedy(failure.fix))

    def _show_alerts(self, gauges: GaugeState) -> None:
        self._dismissed &= {alert.code for alert in gauges.warnings}
        alerts = tuple(alert for alert in gauges.warnings if alert.code not in self._dismissed)
        if alerts != self._alerts_shown:
            self._alerts_shown = alerts
            clear(self._alerts)
            for alert in alerts:
                dismiss: Actions = {"Dismiss": partial(self._dismiss, alert)}
                self._alerts.addWidget(banner := Banner(False))
                banner.say(alert.text, {**self._remedy(alert.fix), **dismiss}, "warning")

    def _dismiss(self, alert: Alert) -> None:
        self._dismissed.add(alert.code)
        self._show_alerts(self._runtime.gauges.state.value)

    def _remedy(self, fix: Fix | None) -> Actions:
        if fix is Fix.OPEN_SETTINGS:
            return {fix.label: partial(self._shell.show_page, "settings")}
        return {fix.label: partial(self._apply, fix)} if fix else {}

    def _request(self) -> Request | None:
        return self._runtime.server.request or self._last

    def _apply(self, fix: Fix) -> None:
        def work(task: Task) -> None:
            from fitroom.workflows.serving.fixes import apply_fix

            apply_fix(self._runtime, fix, task)

        self._failure.hide()
        self._job.start(work)

    def _restart(self) -> None:
        self._apply(Fix.RETRY)

    def _restart_for_agents(self) -> None:
        def work(task: Task) -> None:
            from fitroom.workflows.serving.fixes import restart_for_agents

            restart_for_agents(self._runtime, task)

        self._job.start(work)

    def _cancel_start(self) -> None:
        self._job.cancel()  # while its replacement is only being prepared, the server stays up
        if self._state.phase is Phase.STARTING:
            self._stop_server()

    def _stop_server(self) -> None:
        self._job.cancel()
        self._errand.start(lambda _: self._runtime.server.stop())

    def _keep_address(self, endpoint: Endpoint) -> None:
        self._errand.start(lambda _: note_address_given(self._runtime.workspace, endpoint))
