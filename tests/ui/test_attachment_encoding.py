from PySide6.QtCore import Qt
from PySide6.QtWidgets import QMenu

from fitroom.chat.attachments import document_attachment, encoding_name
from fitroom.chat.documents.reading import parse_document
from fitroom.core.task import Task

LOG = "服务器已启动，正在加载模型。\n" * 5


def test_a_guessed_encoding_is_shown_and_another_can_be_chosen(scripted_chatter, user):
    page = scripted_chatter.page
    file = document_attachment(
        parse_document("a.log", LOG.encode() + b"\xff" + LOG.encode(), Task())
    )
    scripted_chatter.runtime.answers.controller.attach(page.chat.id, [file])
    user.waits(lambda: page.chat.draft_attachments)
    guess = page.chat.draft_attachments[0].encoding
    user.presses(f"Read as {encoding_name(guess)}…")
    [menu] = [menu for menu in page.composer.findChildren(QMenu) if menu.isVisible()]
    menu.setActiveAction(menu.actions()[0])
    user.qtbot.keyClick(menu, Qt.Key.Key_Return)
    user.waits(lambda: user.buttons("Read as UTF-8…"))
    scripted_chatter.asks("What is this?")
    [sent] = page.chat.messages[0].attachments
    assert (sent.data.decode(), sent.encoding) == (f"{LOG}\ufffd{LOG}", "utf-8")
