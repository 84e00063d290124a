"""Shows an attachment as the model is given it, with its cost."""

from PySide6.QtCore import QSize, Qt
from PySide6.QtGui import QPixmap
from PySide6.QtWidgets import QDialog, QWidget

from fitroom.chat.conversation import Attachment
from fitroom.chat.wording import attachment_cost
from fitroom.ui.chat.images import thumbnail
from fitroom.ui.kit.job import Job
from fitroom.ui.kit.theme import MARGIN
from fitroom.ui.kit.widgets import STRETCH, button, code_view, column, label, row

_SHOWN_BYTES = 200_000
_SIZE = QSize(720, 480)


def show_preview(parent: QWidget, file: Attachment) -> None:
    dialog = QDialog(parent.window())
    dialog.setWindowTitle(file.name)
    dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    content: QWidget
    words = f"It takes {attachment_cost(file)}."
    if file.is_image:
        content = picture = label()
        picture.setAlignment(Qt.AlignmentFlag.AlignCenter)
        Job(dialog, lambda error: None).start(
            lambda _: thumbnail(file, _SIZE), lambda image: picture.setPixmap(QPixmap(image))
        )
    else:
        content = text = code_view("Preview")
        text.setPlainText(file.data[:_SHOWN_BYTES].decode(errors="ignore"))
        words += " Only its start is shown here." * (len(file.data) > _SHOWN_BYTES)
    content.setMinimumSize(_SIZE)
    foot = row(label(words, "muted"), STRETCH, button("Close", dialog.accept))
    dialog.setLayout(column(content, foot, margin=MARGIN))
    dialog.open()
