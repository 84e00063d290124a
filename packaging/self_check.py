"""Runs inside the frozen app, and uses each thing that freezing could have left out unnoticed."""

import importlib
import io
import pkgutil
import sqlite3
import ssl
import sys
from contextlib import suppress
from importlib import metadata

import fitroom
from fitroom.storage.files import encoding_of
from fitroom.storage.resources import resource


def check_modules() -> None:
    for module in pkgutil.walk_packages(fitroom.__path__, "fitroom."):
        with suppress(AssertionError):  # how a module says that it is for another system
            importlib.import_module(module.name)
    assert "fitroom.ui.chat.page" in sys.modules


def check_libraries() -> None:
    import gguf
    import keyring
    import pypdf
    import rattler
    import socks
    import socksio
    import ziamath
    from huggingface_hub import HfApi
    from pygments.lexers import get_lexer_by_name

    assert ssl.create_default_context()
    sqlite3.connect(":memory:").execute("CREATE VIRTUAL TABLE words USING fts5(text)")
    assert "<svg" in ziamath.Latex(r"\frac{\alpha}{2}").svg()
    assert get_lexer_by_name("rust")
    assert encoding_of("Привет, как дела? Это обычный текст.".encode("cp1251")) == "cp1251"
    assert len(metadata.entry_points(group="keyring.backends")) > 2 and keyring.get_keyring()
    assert rattler.VirtualPackage.detect()
    assert socks.SOCKS5 and socksio.SOCKS5Connection()
    assert HfApi() and gguf.GGUFWriter(None, "llama")
    writer, document = pypdf.PdfWriter(), io.BytesIO()
    writer.add_blank_page(10, 10)
    writer.write(document)
    assert len(pypdf.PdfReader(document).pages) == 1


def check_chat_libraries() -> None:
    import docx
    import jsonschema
    import mcp

    from fitroom.chat.attachments import document as attach
    from fitroom.core.task import Task

    document, file = docx.Document(), io.BytesIO()
    document.add_paragraph("Words")
    document.save(file)
    assert attach("a.docx", file.getvalue(), Task()).data == b"Words"
    assert jsonschema.Draft202012Validator({"type": "string"}).is_valid("text")
    assert mcp.Client("http://127.0.0.1/mcp")  # it connects only when it is entered


def check_qt() -> None:
    from PySide6.QtGui import QGuiApplication, QIcon, QImageReader

    application = QGuiApplication(["fitroom", "-platform", "offscreen"])
    formats = {name.toStdString() for name in QImageReader.supportedImageFormats()}
    assert formats >= {"png", "jpeg", "gif", "webp", "svg"}, formats
    assert not QIcon(str(resource("icons", "fitroom.svg"))).pixmap(32).isNull()
    application.shutdown()


def main() -> int:
    check_modules()
    check_libraries()
    check_chat_libraries()
    check_qt()
    return 0
