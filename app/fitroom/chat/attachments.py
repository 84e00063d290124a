"""Turns a text file, a PDF, a Word document or an image into a message's attachment."""

import io
import math
import stat
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from fitroom.chat.conversation import Attachment
from fitroom.chat.prompt import estimate_tokens
from fitroom.core import units
from fitroom.core.errors import FitroomError
from fitroom.core.task import Progress, Task
from fitroom.storage.files import UTF_8_NAMES, decode_text, encoding_of

MAX_FILE_BYTES = 100_000_000
MAX_TEXT_BYTES = 8_000_000  # two million tokens or so: more than any context
MAX_UNPACKED_BYTES = 200_000_000  # of a Word document, which is a zip archive
MAX_PDF_PAGES = 2000
MAX_ATTACHMENTS = 20
ENCODINGS = {  # the user can choose from these; each has the languages that it is used for
    "utf-8": "Any language",
    "utf-16": "Any language",
    "gb18030": "Simplified Chinese",
    "cp950": "Traditional Chinese",
    "cp932": "Japanese",
    "euc_jp": "Japanese",
    "cp949": "Korean",
    "cp1252": "Western European",
    "cp1250": "Central European",
    "cp1257": "Baltic",
    "cp1251": "Cyrillic",
    "koi8_r": "Cyrillic",
    "cp866": "Cyrillic",
    "cp1253": "Greek",
    "cp1254": "Turkish",
    "cp1255": "Hebrew",
    "cp1256": "Arabic",
    "cp874": "Thai",
    "cp1258": "Vietnamese",
}
_IMAGE_PATCH_PIXELS = 32  # Qwen's projector makes one token of each square of this size
_MAX_CONTROL_SHARE = 0.02  # text has at most this share of control characters, or a single one
_CONTROLS = dict.fromkeys({*range(32)} - {9, 10, 12, 27})


def read_file(path: Path) -> bytes:
    """Return the bytes of a regular file, refusing one that is too large or cannot be read."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise refused(path.name, "it is not a file. Attach the files themselves")
        if status.st_size > MAX_FILE_BYTES:
            raise _too_large(path.name, MAX_FILE_BYTES)
        return path.read_bytes()
    except OSError as error:
        raise refused(path.name, error.strerror or "it cannot be read") from error


def looks_like_text(raw: bytes) -> bool:
    """Return whether the start of the data has few enough control characters to be text."""
    sample = decode_text(raw[:4096])
    controls = len(sample) - len(sample.translate(_CONTROLS))
    return controls <= max(len(sample) * _MAX_CONTROL_SHARE, 1)


def document(name: str, raw: bytes, task: Task) -> Attachment:
    """Return the text of a PDF, a Word document or a text file as an attachment."""
    if raw[:1024].lstrip().startswith(b"%PDF-"):
        return text_attachment(name, _pdf_text(name, raw, task))
    if _is_word_document(raw):
        return text_attachment(name, _word_text(name, raw))
    if not looks_like_text(raw):
        raise refused(name, "it is not text, a PDF, a .docx or an image. Save it as one of those")
    if len(raw) > MAX_TEXT_BYTES:
        raise _too_large(name, MAX_TEXT_BYTES)
    encoding = encoding_of(raw)
    if encoding in UTF_8_NAMES:
        return text_attachment(name, decode_text(raw, encoding))
    return read_as(name, raw, encoding)


def read_as(name: str, raw: bytes, encoding: str) -> Attachment:
    """Decode a text file with the given encoding.

    The encoding is only a guess, so the original bytes are kept until the message is sent.
    """
    file = text_attachment(name, decode_text(raw, encoding))
    return replace(file, encoding=encoding, original=raw)


def encoding_name(encoding: str) -> str:
    """Return the name that users know an encoding by, such as Windows-1252 for cp1252."""
    return encoding.upper().replace("CP12", "Windows-12").replace("_", "-")


def text_attachment(name: str, text: str) -> Attachment:
    """Return text as an attachment, refusing text that is empty or too large."""
    data = text.replace("\0", "").encode(errors="replace")
    if not data.strip():
        raise refused(name, "it is empty")
    if len(data) > MAX_TEXT_BYTES:
        raise _too_large(name, MAX_TEXT_BYTES)
    return Attachment(_display_name(name), "text/plain", data, estimate_tokens(text))


def image_attachment(name: str, media_type: str, data: bytes, size: tuple[int, int]) -> Attachment:
    """Return an image as an attachment, with its tokens estimated from its size in pixels."""
    tokens = math.prod(math.ceil(side / _IMAGE_PATCH_PIXELS) for side in size)
    return Attachment(_display_name(name), media_type, data, tokens)


def refused(name: str, cause: str) -> FitroomError:
    """Return the error which says why a file cannot be attached."""
    return FitroomError("bad_attachment", f"{_display_name(name)} cannot be attached: {cause}.")


def _display_name(name: str) -> str:
    return " ".join(name.encode(errors="replace").decode().split())


def _too_large(name: str, limit_bytes: int) -> FitroomError:
    return refused(name, f"it is larger than the limit of {units.file_size(limit_bytes)}")


def _word_text(name: str, raw: bytes) -> str:
    try:
        return _read_docx(raw)
    except Exception as error:
        raise refused(name, f"the Word document cannot be read ({str(error)[:200]})") from error


def _pdf_text(name: str, raw: bytes, task: Task) -> str:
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
                raise _too_large(name, MAX_TEXT_BYTES)
    except FitroomError:
        raise
    except Exception as error:  # pypdf raises many kinds on a broken file
        raise refused(name, f"the PDF cannot be read ({str(error)[:200]})") from error
    if not any(pages):
        raise refused(name, "it holds no text. If it is a scan, attach its pages as images")
    return "\n\n".join(filter(None, pages))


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
