"""Small files, written whole or not at all, and read however an editor saved them."""

import codecs
import locale
import os
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from fitroom.domain import units
from fitroom.domain.errors import FitroomError

T = TypeVar("T")
MAX_TEXT_BYTES = 1_000_000
_WAITS_FOR_A_READER_S = (0.01, 0.05, 0.2, 1, 2, 4)
_WAITS_FOR_A_RENAME_S = (0.01, 0.05, 0.2)
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_PAGES = (
    "cp1252",
    *(f"cp{n}" for n in (1250, 1251, *range(1253, 1259), 874, 932, 949, 950)),
    "gb18030",
)
_WESTERN = ("àâæçéèêëîïôœùûüÿ", "äöüßé", "áéíóúüñ", "áàâãçéêíóôõúü", "àèéìòù", "åäöæøéü")
_SIGNS = set("€£§©®°±«»¿¡ºª·×‘’“”„–—…•™\xa0")


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file in one step. Only its owner can read it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not mkstemp, which on Windows tries name after name in a folder that it may not write in.
    draft = path.with_name(f".{os.urandom(8).hex()}.draft")
    try:
        with open(draft, "xb", opener=partial(os.open, mode=0o600)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        replace_file(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def replace_file(source: Path, target: Path) -> None:
    _when_free(lambda: source.replace(target), _WAITS_FOR_A_READER_S)


def _when_free(attempt: Callable[[], T], waits_s: Sequence[float]) -> T:
    """On Windows a reader or a virus scanner blocks a rename, and a rename blocks a reader."""
    for wait_s in waits_s if sys.platform == "win32" else ():
        try:
            return attempt()
        except PermissionError:
            time.sleep(wait_s)
    return attempt()


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    try:
        with _when_free(lambda: path.open("rb"), _WAITS_FOR_A_RENAME_S) as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise FitroomError("unreadable_file", f"Cannot read {path}: {error.strerror}.") from error
    if len(raw) > max_bytes:
        limit = units.file_size(max_bytes)
        raise FitroomError("file_too_large", f"{path} is larger than the limit of {limit}.")
    return decode_text(raw)


def decode_text(raw: bytes) -> str:
    """Read UTF-8, UTF-16, UTF-32 or a Windows code page, with any line endings."""
    text = raw.decode(_encoding(raw), errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding(raw: bytes) -> str:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return encoding
    even, odd = raw[0:4096:2].count(0), raw[1:4096:2].count(0)
    if abs(even - odd) > min(len(raw), 4096) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    try:
        raw.decode()
    except UnicodeDecodeError:
        return _code_page(raw)
    return "utf-8"


def _code_page(raw: bytes) -> str:
    # Short Western text reads as well in other Latin pages, so statistics alone guess badly.
    western = raw[:65536].decode("cp1252", errors="replace").lower()
    letters = {letter for letter in western if not letter.isascii()} - _SIGNS
    own = codecs.lookup(locale.getencoding()).name
    if own not in _PAGES[1:] and any(letters <= set(alphabet) for alphabet in _WESTERN):
        return "cp1252"
    from charset_normalizer import from_bytes

    guesses = from_bytes(raw, cp_isolation=list(_PAGES))
    if (best := guesses.best()) is None:
        return "cp1252"
    tied = {page for g in guesses if g.chaos <= best.chaos for page in g.could_be_from_charset}
    return next((page for page in (own, "cp1252") if page in tied), best.encoding)


def full_path(path: str | Path) -> Path:
    """With ~ expanded. An unknown user's ~name stays as it is, where pathlib would raise."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111
