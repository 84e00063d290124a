"""What `ask` reads beside its prompt: files, tool servers and standard input."""

import os
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import click

from fitroom.chat.attachments import MAX_ATTACHMENTS, encoding_name
from fitroom.chat.conversation import Attachment
from fitroom.chat.documents.document import Document
from fitroom.chat.documents.files import read_file
from fitroom.chat.documents.reading import parse_document, read_document
from fitroom.chat.image_metadata import without_metadata
from fitroom.chat.tools.masking import is_secret_name
from fitroom.chat.tools.servers import ToolServer, read_servers
from fitroom.cli.console import printable
from fitroom.core import units
from fitroom.core.errors import FitroomError
from fitroom.core.task import Task
from fitroom.storage.files import UTF_8_NAMES, decode_text, encoding_of, full_path, read_text

MAX_INPUT_BYTES = 16_000_000
_IMAGES = {b"\x89PNG": "image/png", b"\xff\xd8\xff": "image/jpeg", b"GIF89a": "image/gif"}


def piped_prompt() -> str:
    raw = _standard_input()
    encoding = encoding_of(raw)
    if encoding not in UTF_8_NAMES:
        click.echo(f"The prompt was read as {encoding_name(encoding)}.", err=True)
    return decode_text(raw, encoding)


def _standard_input() -> bytes:
    raw = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1) if sys.stdin else b""
    if len(raw) > MAX_INPUT_BYTES:
        limit = units.file_size(MAX_INPUT_BYTES)
        raise FitroomError("too_large", f"The input is larger than the limit of {limit}.")
    return raw


def read_files(names: Sequence[str], task: Task) -> list[Attachment | Document]:
    """Return each image as an attachment, and each other file or folder as a document."""
    if len(names) > MAX_ATTACHMENTS:
        raise click.UsageError(f"Attach at most {MAX_ATTACHMENTS} files.")
    return [_read(name, task) for name in names]


def tool_servers(path: Path) -> list[ToolServer]:
    """Read the servers in a file, and ask at the terminal for each variable that has no value."""
    servers = []
    values: dict[str, str] = {}
    can_ask = bool(sys.stdin) and sys.stdin.isatty() and sys.stderr.isatty()
    for server in read_servers(read_text(path)):
        for name in server.missing_variables:
            if can_ask and name not in values:
                question = printable(f"Value of ${{{name}}} for {server.name}")
                values[name] = click.prompt(question, hide_input=is_secret_name(name), err=True)
        completed = server.with_entered(values)
        completed.with_variables_filled()  # so that it fails before a model is loaded
        servers.append(completed)
    return servers


def is_input_waiting() -> bool:
    """It reads nothing: in a script's loop, the input is the loop's own."""
    with suppress(OSError):
        facts = os.fstat(0)
        if stat.S_ISREG(facts.st_mode):
            return facts.st_size > os.lseek(0, 0, os.SEEK_CUR)
        return not os.isatty(0) and _waiting_bytes() > 0
    return False


def _read(given: str, task: Task) -> Attachment | Document:
    if given not in ("", "-") and os.path.isdir(full_path(given)):  # noqa: PTH112 (never raises)
        return read_document(full_path(given), task)
    name = "input" if given == "-" else Path(given).name
    raw = _standard_input() if given == "-" else read_file(full_path(given))
    for signature, media_type in _IMAGES.items():
        if raw.startswith(signature):
            return Attachment(name, media_type, without_metadata(raw, media_type))
    file = parse_document(name, raw, task)
    if file.encoding:
        task.tell(f"{file.name} was read as {encoding_name(file.encoding)}.")
    return file


def _waiting_bytes() -> int:
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        return int(_winapi.PeekNamedPipe(msvcrt.get_osfhandle(0))[-2])
    else:  # noqa: RET505  (mypy needs the branch)
        import fcntl
        import termios

        return int.from_bytes(fcntl.ioctl(0, termios.FIONREAD, bytes(4)), sys.byteorder)
