"""Finds the secrets in a tool server's set-up, and masks them in what the server sends back.

Masking a folder or a time zone would corrupt results, so a value that is plainly a setting is kept.
"""

import base64
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote, quote_plus, unquote

MASK = "***"
_MIN_NAMED_CHARS = 4
_MIN_CHARS = 8  # a shorter secret is masked only as a whole word, and only if its name marks it
_SECRET_WORD = (
    r"(?:key|token|secret|password|passwd|passphrase|credentials?|cookie|signature|authorization"
    r"|(?<![a-z])(?:pass|pwd|pat|pin|auth|sig))"
)
_SECRET_NAME = re.compile(rf"{_SECRET_WORD}s?(?![a-z])", re.IGNORECASE)
_SETTING_NAME = re.compile(
    r"(?<![a-z])(?:host|hostname|port|dir|path|file|url|region|model|version|user|username|email"
    r"|name|database|db|project|bucket|timeout|lang|tz|type|accept|agent|m(?:ax|in)_\w+)$",
    re.IGNORECASE,
)
_PLACE = re.compile(r"(?:~|\.{1,2}|[A-Za-z]:)[/\\]|/[\w. -]*(?:/|$)|\\\\|[\w+:]+://")
_WORDS = re.compile(r"(?:[A-Z]?[a-z]{1,14}|[A-Z]{1,14})(?:[ ,/_.-]+[A-Za-z]{1,14})*")
_SWITCHES = ("true", "false", "none", "null", "auto", "basic", "bearer", "token", "oauth")
_LIKELY_KEY = re.compile(r"(?<![\w-])(?=(?:[A-Za-z_-]*\d){3})[\w-]{20,}", re.ASCII)
_NAMED_SECRET = re.compile(
    rf"""(?:{_SECRET_WORD}["']? *[ =:] *["']?(?:(?:Bearer|Basic|Token) )?|Bearer )"""
    r"""([^\s&;"']+)|://[^/\s:@]*:([^/\s]+)@|://([^/\s:@]{16,})@""",
    re.IGNORECASE,
)
_SCHEME = re.compile(r"(?i)^(?:Bearer|Basic|Token|ApiKey) +")


def secrets_in_text(text: str) -> Iterator[str]:
    """Yield the keys inside an address, a command line or a value with several parts."""
    for groups in _NAMED_SECRET.findall(text):
        value = "".join(groups)
        if _could_be_secret(value) and not value.startswith("-") and not _PLACE.match(value):
            yield value
    for word in text.split():
        if "://" in word or not _PLACE.match(word):  # a folder may have a long number in its name
            yield from _LIKELY_KEY.findall(word)


def secrets_in_value(name: str, value: str) -> Iterator[str]:
    """Yield the secrets in the value of a variable or a header."""
    yield from secrets_in_text(value)
    value = _SCHEME.sub("", value.strip())
    if not _could_be_secret(value) or _SETTING_NAME.search(name):
        return
    if is_secret_name(name):
        is_file = bool(_PLACE.match(value) and re.search(r"\.\w{2,4}$", value))
        is_secret = not is_file
    else:
        is_secret = len(value) >= _MIN_CHARS and not (
            _PLACE.match(value) or _WORDS.fullmatch(value)
        )
    if is_secret:
        yield value
        # A server may repeat one line of a key file, or one cookie of several.
        yield from re.findall(r"(?m)^\S{16,}$|(?<==)[^\s;=]{8,}", value)


def is_secret_name(name: str) -> bool:
    """Return whether a variable's or a header's name says that it holds a secret."""
    return bool(_SECRET_NAME.search(name)) and not _SETTING_NAME.search(name)


def _could_be_secret(value: str) -> bool:
    return len(value) >= _MIN_NAMED_CHARS and value.lower() not in _SWITCHES and "${" not in value


class Mask:
    """Replaces secrets, as they are and as JSON, addresses and base64 spell them."""

    def __init__(self, secrets: Iterable[str]) -> None:
        spellings = {each for secret in secrets for each in _spellings(secret)}
        self._spellings = sorted(spellings, key=len, reverse=True)

    def text(self, text: str) -> str:
        for spelling in self._spellings:
            if len(spelling) >= _MIN_CHARS:
                text = text.replace(spelling, MASK)
            elif spelling in text:
                whole_word = rf"(?<![A-Za-z0-9]){re.escape(spelling)}(?![A-Za-z0-9])"
                text = re.sub(whole_word, MASK, text)
        return text

    def json(self, value: Any) -> Any:
        """Return a copy of a JSON value with every string masked."""
        if isinstance(value, dict):
            return {self.text(key): self.json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.json(item) for item in value]
        return self.text(value) if isinstance(value, str) else value


def _spellings(secret: str) -> Iterator[str]:
    forms = {secret, unquote(secret)}
    with suppress(ValueError):  # basic authentication is "user:password" in base64
        password = base64.b64decode(secret, validate=True).decode().partition(":")[2]
        if _could_be_secret(password):
            forms.add(password)
    for form in forms:
        raw = form.encode(errors="replace")
        escaped = json.dumps(form)[1:-1]
        yield from (form, escaped, escaped.replace("/", "\\/"), repr(form)[1:-1])
        yield from (quote(raw), quote(raw, safe=""), quote_plus(raw))
        if len(raw) < _MIN_CHARS:
            continue
        # Inside longer base64, the letters depend on which of three offsets the secret starts at.
        for offset in range(3):
            aligned = raw[offset:]
            yield base64.b64encode(aligned[: len(aligned) // 3 * 3]).decode()
        yield base64.b64encode(raw).decode()
