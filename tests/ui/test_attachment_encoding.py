from PySide6.QtWidgets import QLabel, QMenu, QPushButton

from fitroom.chat.attachments import document
from fitroom.domain.task import Task
from fitroom.ui.chat.chips import Chips

LOG = "服务器已启动，正在加载模型。\n" * 20


def test_a_guessed_encoding_is_shown_and_another_can_be_chosen(qtbot, runtime):
    controller = runtime.answers.controller
    controller.attach(0, [document("a.log", LOG.encode() + b"\xff" + LOG.encode(), Task())])

    def draft():
        return controller.opened.value.chat.draft_attachments

    qtbot.waitUntil(lambda: bool(draft()))
    for chips in (
        sent := Chips(),
        editable := Chips(controller.detach, controller.read_attachment_as),
    ):
        qtbot.addWidget(chips)
        chips.show_files(draft())
    assert any(label.text().startswith("Read as") for label in sent.findChildren(QLabel))
    assert any(button.text().startswith("Read as") for button in editable.findChildren(QPushButton))
    editable.findChild(QMenu).actions()[0].trigger()
    qtbot.waitUntil(lambda: draft()[0].encoding == "utf-8")
    assert draft()[0].data.decode() == f"{LOG}\ufffd{LOG}"
