"""The text of a Word document, with its headings, lists and tables marked as in Markdown."""

import io
import zipfile
from collections.abc import Iterator
from typing import Any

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
