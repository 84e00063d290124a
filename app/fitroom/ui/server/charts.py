"""The last minutes of speed, drafts, context and hardware."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QFrame, QGridLayout, QWidget

from fitroom.domain import units
from fitroom.domain.gauges import GaugeState, Sample
from fitroom.domain.readings import GpuReading
from fitroom.ui.kit.sparkline import Sparkline
from fitroom.ui.kit.theme import GAP, SMALL, WIDE
from fitroom.ui.kit.watch import watch
from fitroom.ui.kit.widgets import STRETCH, clear, column, label, row, tooltip
from fitroom.workflows.runtime import Runtime

_COLUMNS = 3
_SOURCES = {"engine": " (the engine's share)", "planned": " (planned)"}


@dataclass(frozen=True)
class Meter:
    title: str
    tip: str
    read: Callable[[Sample], float | None]
    words: Callable[[float], str]
    ceiling: float | None = None


def _percent(share: float) -> str:
    return f"{share:.0%}"


def _of_cards(
    name: str, join: Callable[[Iterable[float]], float]
) -> Callable[[Sample], float | None]:
    def read(sample: Sample) -> float | None:
        known = [value for gpu in sample.readings.gpus if (value := getattr(gpu, name)) is not None]
        return join(known) if known else None

    return read


def _memory(title: str, tip: str, read: Callable[[Sample], float | None], total_mib: int) -> Meter:
    return Meter(
        title, tip, read, lambda mib: f"{units.memory(mib)} of {units.memory(total_mib)}", total_mib
    )


def _vram(gpu: GpuReading, source: str) -> Meter:
    def read(sample: Sample) -> float | None:
        return next((g.used_mib for g in sample.readings.gpus if g.id == gpu.id), None)

    name = gpu.name.removeprefix("NVIDIA ").removeprefix("GeForce ")[:24]
    tip = f"The memory of the {gpu.name}" + ("." if source else ", as used by every program.")
    return _memory(f"VRAM · {name}{_SOURCES.get(source, '')}", tip, read, gpu.total_mib)


_SPEEDS = (
    Meter("Writing speed", "Tokens of an answer each second.", lambda s: s.decode_tps, units.speed),
    Meter(
        "Prompt speed", "Tokens of a prompt read each second.", lambda s: s.prefill_tps, units.speed
    ),
    Meter(
        "MTP drafts accepted",
        "With multi-token prediction the model drafts tokens ahead. Each accepted saves a step.",
        lambda s: s.acceptance,
        _percent,
        1,
    ),
)
_CARDS = (
    Meter(
        "GPU load", "Of the busiest card.", _of_cards("load_percent", max), "{:.0f}%".format, 100
    ),
    Meter(
        "Temperature", "Of the hottest card.", _of_cards("celsius", max), "{:.0f} °C".format, 100
    ),
    Meter("Power", "Of all the cards together.", _of_cards("watts", sum), "{:.0f} W".format),
)


def _meters(state: GaugeState, context: int) -> list[Meter]:
    assert state.readings
    of = f" of {units.tokens(context)}" if context else ""
    sources = dict(state.memory_sources)
    return [
        *_SPEEDS,
        Meter(
            "Context in use",
            "The tokens of the latest conversation that the model holds.",
            lambda s: s.context_tokens,
            lambda tokens: f"{tokens:,.0f}{of}",
            context or None,
        ),
        *(_vram(gpu, sources.get(gpu.id, "")) for gpu in state.readings.gpus),
        _memory(
            "RAM",
            "As used by every program.",
            lambda s: s.readings.ram_used_mib,
            state.readings.ram_mib,
        ),
        *(_CARDS if state.readings.gpus else ()),
    ]


class Chart(QFrame):
    def __init__(self, meter: Meter) -> None:
        super().__init__()
        self.meter = meter
        self.value, self.line = label("–", "strong"), Sparkline(meter.title)
        self.setProperty("role", "card")
        self.setToolTip(tooltip(meter.tip))
        self.setMinimumHeight(84)
        title = row(label(meter.title, "muted"), STRETCH, self.value)
        self.setLayout(column(title, self.line, spacing=SMALL, margin=WIDE))
        self.layout().setStretch(1, 1)  # type: ignore[union-attr]

    def show_history(self, history: tuple[Sample, ...]) -> None:
        series = [(sample.at_s, self.meter.read(sample)) for sample in history]
        latest = next((value for _, value in reversed(series) if value is not None), None)
        unknown = "not reported" if self.meter in _CARDS else "–"
        self.value.setText(unknown if latest is None else self.meter.words(latest))
        self.line.show_series(series, self.meter.ceiling)


class Charts(QWidget):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self.charts: list[Chart] = []
        self._runtime = runtime
        self._layout_for: object = None
        self._grid = QGridLayout()
        self._grid.setSpacing(GAP)
        for number in range(_COLUMNS):
            self._grid.setColumnStretch(number, 1)
        caption = label(
            "Up to the last 5 minutes, with requests from other programs too.", "caption"
        )
        layout = column(caption, self._grid)
        layout.setStretch(1, 1)
        self.setLayout(layout)
        watch(runtime.gauges.state, self, self._show)

    def showEvent(self, event: QShowEvent) -> None:
        self._show(self._runtime.gauges.state.value)

    def _show(self, state: GaugeState) -> None:
        if state.readings is None or not self.isVisible():
            return
        launch = self._runtime.server.state.value.launch
        context = launch.plan.context if launch else 0
        layout_for = (context, [gpu.id for gpu in state.readings.gpus], state.memory_sources)
        if layout_for != self._layout_for:
            self._layout_for = layout_for
            clear(self._grid)
            self.charts = [Chart(meter) for meter in _meters(state, context)]
            for number, chart in enumerate(self.charts):
                self._grid.addWidget(chart, *divmod(number, _COLUMNS))
        for chart in self.charts:
            chart.show_history(state.history)
