"""A bar for each GPU and one for RAM: what a plan takes of what the machine has."""

from dataclasses import dataclass

from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPainterPath, QPaintEvent
from PySide6.QtWidgets import QWidget

from fitroom.core import units
from fitroom.core.machine import Machine, short_name
from fitroom.core.plan import Plan
from fitroom.ui.kit.theme import SMALL, colours
from fitroom.ui.kit.widgets import tooltip

BAR_HEIGHT = 8
_ROW_HEIGHT = 34


@dataclass(frozen=True)
class MemoryPool:
    name: str
    total_mib: int
    others_mib: int  # held by other programs
    ours_mib: int
    is_ram: bool = False
    parts_mib: tuple[tuple[str, int], ...] = ()

    @property
    def overfull(self) -> bool:
        return self.others_mib + self.ours_mib > self.total_mib

    @property
    def figures(self) -> str:
        free = units.memory(self.total_mib - self.others_mib)
        return f"{'⚠ ' * self.overfull}takes {units.memory(self.ours_mib)} of {free}"


def pools(plan: Plan, machine: Machine) -> list[MemoryPool]:
    uses = {use.id: use for use in plan.devices}
    found = []
    for gpu in machine.gpus:
        use = uses.get(gpu.id)
        if use or not gpu.unified:
            held, parts = (use.used_mib, use.parts_mib) if use else (0, ())
            others = gpu.vram_mib - gpu.free_mib
            found.append(MemoryPool(short_name(gpu.name), gpu.vram_mib, others, held, False, parts))
    others = machine.ram_mib - machine.ram_free_mib
    return [
        *found,
        MemoryPool("RAM", machine.ram_mib, others, plan.ram_used_mib, True, plan.ram_parts_mib),
    ]


def describe(shown: list[MemoryPool]) -> str:
    return "\n".join(f"{pool.name}: {pool.figures}" for pool in shown)


def paint_pool(painter: QPainter, area: QRectF, pool: MemoryPool) -> None:
    """Other programs' share in grey, and then ours."""
    palette = colours()
    outline = QPainterPath()
    outline.addRoundedRect(area, area.height() / 2, area.height() / 2)
    painter.save()
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    painter.fillPath(outline, QColor(palette.border))
    ours = palette.danger if pool.overfull else palette.ram if pool.is_ram else palette.accent
    for mib, colour in ((pool.others_mib + pool.ours_mib, ours), (pool.others_mib, palette.muted)):
        share = min(mib / max(pool.total_mib, 1), 1)
        painter.setClipRect(QRectF(area.x(), area.y(), area.width() * share, area.height()))
        painter.fillPath(outline, QColor(colour))
    painter.restore()


class MemoryBar(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self._pools: list[MemoryPool] = []
        self.setAccessibleName("Memory")

    def show_plan(self, plan: Plan, machine: Machine) -> None:
        self._pools = pools(plan, machine)
        self.setAccessibleDescription(describe(self._pools))
        self.setToolTip(tooltip("Grey is what other programs hold now. The colour is this model."))
        self.setFixedHeight(_ROW_HEIGHT * len(self._pools))
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            for index, pool in enumerate(self._pools):
                words = QRectF(0, index * _ROW_HEIGHT, self.width(), 17)
                room = self.width() - self.fontMetrics().horizontalAdvance(pool.figures + "  ")
                name = self.fontMetrics().elidedText(pool.name, Qt.TextElideMode.ElideRight, room)
                painter.setPen(QColor(colours().text))
                painter.drawText(words, Qt.AlignmentFlag.AlignLeft, name)
                painter.setPen(QColor(colours().danger if pool.overfull else colours().muted))
                painter.drawText(words, Qt.AlignmentFlag.AlignRight, pool.figures)
                paint_pool(
                    painter, QRectF(0, words.bottom() + SMALL / 2, self.width(), BAR_HEIGHT), pool
                )
