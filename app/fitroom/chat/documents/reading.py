"""Reads a file or a folder into a document."""

import io
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fitroom.chat.documents.code_folder import read_folder
from fitroom.chat.documents.document import Document, Part
from fitroom.chat.documents.files import (
    MAX_TEXT_BYTES,
    display_name,
    looks_like_text,
    read_file,
    refused,
    too_large,
)
from fitroom.core.errors import FitroomError
from fitroom.core.task import Progress, Task
from fitroom.storage.files import UTF_8_NAMES, decode_text, encoding_of

MAX_UNPACKED_BYTES = 200_000_000  # of a Word document, which is a zip archive
MAX_PDF_PAGES = 2000


def read_document(path: Path, task: Task) -> Document:
    """Read a file or a folder. One that cannot be read is refused with the cause."""
    if os.path.isdir(path):  # noqa: PTH112 (it raises nothing)
        return read_folder(path, task)
    return parse_document(path.name, read_file(path), task)


def parse_document(name: str, raw: bytes, task: Task) -> Document:
    """Read the bytes of a file, whose kind is known by its content."""
    name = display_name(name)
    if raw[:1024].lstrip().startswith(b"%PDF-"):
        pages = enumerate(_pdf_text(name, raw, task), 1)
        return Document(name, tuple(Part(text, name, page) for page, text in pages if text), "page")
    if _is_word_document(raw):
        return Document(name, (Part(_word_text(name, raw), name),))
    return _text_document(name, raw)


def _text_document(name: str, raw: bytes) -> Document:
    if not looks_like_text(raw):
        raise refused(name, "it is not text, a PDF, a .docx or an image. Save it as one of those")
    if len(raw) > MAX_TEXT_BYTES:
        raise too_large(name, MAX_TEXT_BYTES)
    encoding = encoding_of(raw)
    text = decode_text(raw, encoding).replace("\0", "")
    if not text.strip():
        raise refused(name, "it is empty")
    parts = (Part(text, name),)
    if encoding in UTF_8_NAMES:
        return Document(name, parts)
    return Document(name, parts, encoding=encoding, original=raw)


def _word_text(name: str, raw: bytes) -> str:
    try:
        return _read_docx(raw)
    except Exception as error:
        raise refused(name, f"the Word document cannot be read ({str(error)[:200]})") from error


def _pdf_text(name: str, raw: bytes, task: Task) -> list[str]:
    from pypdf import PdfReader

    pages: list[str] = []
    try:
        reader = PdfReader(io.BytesIO(raw))
        if reader.is_encrypted and not reader.decrypt(""):
            raise refused(name, "it needs a password. Save a copy without one")
        if len(reader.pages) > MAX_PDF_PAGES:
            raise refused(name, f"it has more than {MAX_PDF_PAGES:,} pages")
        for page in reader.pages:
            task.cancel.check()
            task.report(Progress(f"Reading {name}", len(pages), len(reader.pages)))
            pages.append(page.extract_text().strip())
            if sum(map(len, pages)) > MAX_TEXT_BYTES:
                raise too_large(name, MAX_TEXT_BYTES)
    except FitroomError:
        raise
    except Exception as error:  # pypdf raises many kinds on a broken file
        raise refused(name, f"the PDF cannot be read ({str(error)[:200]})") from error
    if not any(pages):
        raise refused(name, "it holds no text. If it is a scan, attach its pages as images")
    return pages


def _is_word_document(raw: bytes) -> bool:
    return raw.startswith(b"PK") and b"word/document" in raw


def _read_docx(raw: bytes) -> str:
    """Return the text of a Word document. A broken file can raise many kinds of error."""
    import docx

    with zipfile.ZipFile(io.BytesIO(raw)) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_UNPACKED_BYTES // 10**6} MB")
    body = docx.Document(io.BytesIO(raw)).element.body
    return "\n\n".join(filter(str.strip, _docx_blocks(body)))


def _docx_blocks(container: Any) -> Iterator[str]:
    """Yield the text of each paragraph and table.

    This reads the XML, because python-docx's own text lacks tracked insertions and form fields.
    """
    for element in container:
        kind = str(element.tag).rpartition("}")[2]
        if kind == "p":
            yield _markdown_prefix(element) + "".join(run.text for run in element.xpath(".//w:r"))
        elif kind == "tbl":
            rows = ((" ".join(_docx_blocks(cell)) for cell in row.tc_lst) for row in element.tr_lst)
            yield "\n".join(f"| {' | '.join(cells)} |" for cells in rows)
        elif kind in ("sdt", "sdtContent"):
            yield from _docx_blocks(element)


def _markdown_prefix(paragraph: Any) -> str:
    style = paragraph.style or ""
    if style.startswith("Heading") and style[-1].isdigit():
        return "#" * int(style[-1]) + " "
    return "- " if style.startswith("List") or paragraph.xpath("w:pPr/w:numPr") else ""
