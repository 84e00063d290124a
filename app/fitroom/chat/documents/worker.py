"""The process that reads one document: `fitroom --read`.

Its input is a request on one line, and then the file's bytes. It writes a reply on each line.
"""

import sys
import time
from typing import Literal

import msgspec

from fitroom.chat.documents.document import Document
from fitroom.chat.documents.files import MAX_TEXT_BYTES, Unreadable, too_much_text

Kind = Literal["pdf", "office", "html"]
_REPORT_EVERY_S = 0.1


class Request(msgspec.Struct):
    name: str
    kind: Kind


class Reply(msgspec.Struct):
    """How many pages are done, or the document, or why there is none."""

    pages: tuple[int, int] | None = None
    document: Document | None = None
    refusal: str | None = None


def run_worker() -> int:
    request = msgspec.json.decode(sys.stdin.buffer.readline(), type=Request)
    try:
        document = _read(request, sys.stdin.buffer.read())
        if len(document.text.encode()) > MAX_TEXT_BYTES:
            raise too_much_text()
        _send(Reply(document=document))
    except Unreadable as error:
        _send(Reply(refusal=str(error)))
    except Exception as error:  # A broken file makes a reader raise errors of many kinds.
        _send(Reply(refusal=f"it cannot be read ({type(error).__name__}: {str(error)[:200]})"))
    return 0


def _read(request: Request, data: bytes) -> Document:
    if request.kind != "pdf":
        from fitroom.chat.documents.office import read_html, read_office

        read = read_html if request.kind == "html" else read_office
        return read(request.name, data)
    from fitroom.chat.documents.pdf import read_pdf

    due_at = 0.0

    def report(done: int, total: int) -> None:
        nonlocal due_at
        if time.monotonic() >= due_at:
            due_at = time.monotonic() + _REPORT_EVERY_S
            _send(Reply(pages=(done, total)))

    return read_pdf(request.name, data, report)


def _send(reply: Reply) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(reply) + b"\n")
    sys.stdout.buffer.flush()
