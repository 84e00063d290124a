"""Reads the text of a file, a PDF or a Word document that is to go with a message."""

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
MAX_PDF_PAGES = 2000
MAX_ATTACHMENTS = 20
ENCODINGS = {  # to choose from, each with its use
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
_IMAGE_PATCH_PIXELS = 32  # Qwen's projector makes a token of each square of this size
_STRAY_SHARE = 0.02  # text has at most this share of control characters, or a single one
_CONTROLS = dict.fromkeys({*range(32)} - {9, 10, 12, 27})


def read_file(path: Path) -> bytes:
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
    sample = decode_text(raw[:4096])
    return len(sample) - len(sample.translate(_CONTROLS)) <= max(len(sample) * _STRAY_SHARE, 1)


def document(name: str, raw: bytes, task: Task) -> Attachment:
    if raw[:1024].lstrip().startswith(b"%PDF-"):
        return text_attachment(name, _pdf_text(name, raw, task))
    if is_word(raw):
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
    """An encoding is only a guess, so the bytes are kept until the message is sent."""
    file = text_attachment(name, decode_text(raw, encoding))
    return replace(file, encoding=encoding, original=raw)


def encoding_name(encoding: str) -> str:
    return encoding.upper().replace("CP12", "Windows-12").replace("_", "-")


def text_attachment(name: str, text: str) -> Attachment:
    data = text.replace("\0", "").encode(errors="replace")
    if not data.strip():
        raise refused(name, "it is empty")
    if len(data) > MAX_TEXT_BYTES:
        raise _too_large(name, MAX_TEXT_BYTES)
    return Attachment(_spelt(name), "text/plain", data, estimate_tokens(text))


def image_attachment(name: str, media_type: str, data: bytes, size: tuple[int, int]) -> Attachment:
    tokens = math.prod(math.ceil(side / _IMAGE_PATCH_PIXELS) for side in size)
    return Attachment(_spelt(name), media_type, data, tokens)


def refused(name: str, cause: str) -> FitroomError:
    return FitroomError("bad_attachment", f"{_spelt(name)} cannot be attached: {cause}.")


def _spelt(name: str) -> str:
    return " ".join(name.encode(errors="replace").decode().split())


def _too_large(name: str, limit_bytes: int) -> FitroomError:
    return refused(name, f"it is larger than the limit of {units.file_size(limit_bytes)}")


def _word_text(name: str, raw: bytes) -> str:
    try:
        return word_text(raw)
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


MAX_UNPACKED_BYTES = 200_000_000


def is_word(raw: bytes) -> bool:
    return raw.startswith(b"PK") and b"word/document" in raw


def word_text(raw: bytes) -> str:
    """A broken file raises many kinds of error."""
    import docx

    with zipfile.ZipFile(io.BytesIO(raw)) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_UNPACKED_BYTES // 10**6} MB")
    return "\n\n".join(filter(str.strip, _blocks(docx.Document(io.BytesIO(raw)).element.body)))


def _blocks(container: Any) -> Iterator[str]:
    """From the XML, because python-docx's own text lacks tracked insertions and form fields."""
    for element in container:
        kind = str(element.tag).rpartition("}")[2]
        if kind == "p":
            yield _marker(element) + "".join(run.text for run in element.xpath(".//w:r"))
        elif kind == "tbl":
            rows = ((" ".join(_blocks(cell)) for cell in row.tc_lst) for row in element.tr_lst)
            yield "\n".join(f"| {' | '.join(cells)} |" for cells in rows)
        elif kind in ("sdt", "sdtContent"):
            yield from _blocks(element)


def _marker(paragraph: Any) -> str:
    style = paragraph.style or ""
    if style.startswith("Heading") and style[-1].isdigit():
        return "#" * int(style[-1]) + " "
    return "- " if style.startswith("List") or paragraph.xpath("w:pPr/w:numPr") else ""
