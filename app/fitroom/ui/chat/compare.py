"""Two versions of an answer, side by side, with their models and speeds."""

from collections.abc import Callable, Sequence

from PySide6.QtCore import Qt
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QComboBox, QDialog, QWidget

from fitroom.chat.conversation import Message, Stats
from fitroom.chat.wording import ending_note, figures_line, model_title
from fitroom.ui.chat.text.body import Body
from fitroom.ui.chat.text.typesetter import Typesetter
from fitroom.ui.kit.theme import MARGIN, WIDE
from fitroom.ui.kit.widgets import STRETCH, ElidedLabel, button, column, label, row, rule, scrolling

_WINDOW_SHARE = 0.92


class Comparison(QDialog):
    def __init__(
        self,
        parent: QWidget,
        question: str,
        versions: Sequence[Message],
        shown: Message,
        keep: Callable[[int], object],
        typesetter: Typesetter,
    ) -> None:
        super().__init__(parent.window())
        self.setWindowTitle("Compare answers")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.resize(parent.window().size() * _WINDOW_SHARE)
        right = max([each.id for each in versions].index(shown.id), 1)

        def choose(message_id: int) -> None:
            keep(message_id)
            self.accept()

        self.sides = [_Side(versions, at, choose, typesetter) for at in (right - 1, right)]
        title = ElidedLabel("heading")
        title.setText(" ".join(question[:400].split()))
        sides = row(*self.sides, spacing=MARGIN)
        for index in range(2):
            sides.setStretch(index, 1)
        self.setLayout(column(title, sides, spacing=WIDE, margin=MARGIN))


class _Side(QWidget):
    def __init__(
        self,
        versions: Sequence[Message],
        at: int,
        choose: Callable[[int], object],
        typesetter: Typesetter,
    ) -> None:
        super().__init__()
        self._versions = versions
        self.version = QComboBox(minimumContentsLength=12)
        self.version.setAccessibleName("Version")
        self.version.setSizeAdjustPolicy(
            QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon
        )
        for number, message in enumerate(versions, 1):
            stats = message.stats or Stats("Edited")
            self.version.addItem(f"{number}. {model_title(stats.model, stats.quant)}")
        self.figures = label(role="caption", wrap=True)
        self.body = Body("Answer", typesetter)
        keep = button("Go on from this", lambda: choose(versions[self.version.currentIndex()].id))
        keep.setAutoDefault(False)
        top = row(self.version, keep)
        text = scrolling(column(self.body, STRETCH))
        top.setStretch(0, 1)
        text.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setLayout(column(top, self.figures, rule(), text))
        self.version.setCurrentIndex(at)
        self.version.currentIndexChanged.connect(self._show)
        self._show(at)

    def _show(self, index: int) -> None:
        message = self._versions[index]
        parts = (figures_line(message.stats), ending_note(message))
        self.figures.setText(" · ".join(filter(None, parts)))
        self.body.show_text(message.content)

    def resizeEvent(self, event: QResizeEvent) -> None:
        self.body.set_width(self.width() - WIDE)
