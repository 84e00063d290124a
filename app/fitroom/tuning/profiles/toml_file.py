"""A profile as a TOML file that people read, edit and send to each other."""

import difflib
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from fitroom.core.errors import FitroomError
from fitroom.core.options import OPTIONS, LaunchOptions, chosen
from fitroom.launch.profiles.profile import Card, Hardware, Profile, checked_name
from fitroom.launch.shell import split_flags

FORMAT = 1
MAX_BYTES = 64_000
_TOP_KEYS = ("format", "name", "model", "note", "machine", "settings")
_MACHINE_KEYS = ("cpu", "ram_mib", "gpus")
_ALIASES = {alias: key for key, entry in OPTIONS.items() for alias in entry.aliases}
_HEADER = re.compile(r"\s*\[+\s*[\"']?([\w-]+)")
_ASSIGNED = re.compile(r"\s*[\"']?([\w.-]+)[\"']?\s*[=:]")


@dataclass(frozen=True)
class ProfileFile:
    options: LaunchOptions
    name: str | None = None
    model: str | None = None
    note: str = ""
    hardware: Hardware | None = None  # None in a hand-written file, which is for this computer


def write_profile(profile: Profile) -> str:
    """Return the profile as TOML text."""
    import tomlkit

    document = tomlkit.document()
    hardware = profile.origin.hardware
    document.add(tomlkit.comment("A Fitroom profile. A setting that is left out is automatic."))
    document.update(format=FORMAT, name=profile.name, model=profile.origin.model)
    if profile.note:
        document["note"] = profile.note
    settings = tomlkit.table()
    cards = tomlkit.array()
    for key, value in chosen(profile.options).items():
        if isinstance(value, tuple):
            value = list(value)
        elif key == "aim":
            value = str(value)
        settings[key] = tomlkit.item(value).comment(OPTIONS[key].title)
    cards.extend({"name": card.name, "vram_mib": card.vram_mib} for card in hardware.gpus)
    document["settings"] = settings
    document["machine"] = {"cpu": hardware.cpu, "ram_mib": hardware.ram_mib, "gpus": cards}
    return tomlkit.dumps(document)


def read_profile(text: str, source: str) -> ProfileFile:
    """Parse a profile's TOML. `source` names the text in errors, such as by its file's name."""
    # Remove what copying from a forum leaves behind, without changing the line numbers.
    text = re.sub(r"(?m)^```\w*$", "", text.replace("\u00a0", " "))
    return _ProfileReader(text, source).read()


def setting_key(word: str) -> str:
    """Return the option key that a word means, whatever its case, hyphens or leading dashes."""
    key = _plain(word)
    return _ALIASES.get(key, key)


def parse_setting(key: str, value: object) -> Any:
    """Parse what a user wrote as an option's value.

    Raise ValueError with a message that reads well after the key.
    """
    if key == "raw_flags" and isinstance(value, str) and value.strip().lower() != "auto":
        try:
            return split_flags(value)
        except FitroomError as error:
            raise ValueError(error.message.rstrip(".")) from error
    parsed = OPTIONS[key].parse(value)
    if key == "raw_flags" and parsed and not parsed[0].startswith("-"):
        raise ValueError(f"flags start with a dash, and {parsed[0][:60]!r} does not")
    return parsed


def no_such_key(key: str, known: Iterable[str]) -> str:
    """Return the message for an unknown key, with the closest known key if there is one."""
    known = list(known)
    close = difflib.get_close_matches(key, known, n=1)
    advice = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(known)}."
    return f"there is no such key. {advice}"


def _plain(word: str) -> str:
    return word.strip().lstrip("-").lower().replace("-", "_")


class _ProfileReader:
    def __init__(self, text: str, source: str) -> None:
        self._text = text
        self._source = source
        self._lines = text.split("\n")

    def read(self) -> ProfileFile:
        document = self._parsed()
        self._check_format(document)
        top = self._table(document, "", (*_TOP_KEYS, *OPTIONS))
        inner = self._table(top.get("settings", {}), "settings", OPTIONS)
        loose = {key: value for key, value in top.items() if key in OPTIONS}
        for key in loose.keys() & inner.keys():
            raise self._error_at("settings", key, "it is set twice")
        if not top:
            raise FitroomError("bad_profile", f"{self._source} is empty.")
        values = {key: self._setting("", key, value) for key, value in loose.items()}
        values |= {key: self._setting("settings", key, value) for key, value in inner.items()}
        return ProfileFile(
            LaunchOptions(**values),
            self._name(top),
            self._typed(top, "", "model", str),
            self._typed(top, "", "note", str) or "",
            self._hardware(top["machine"]) if "machine" in top else None,
        )

    def _parsed(self) -> dict[str, Any]:
        try:
            return tomllib.loads(self._text)
        except RecursionError as error:
            raise FitroomError("bad_profile", f"{self._source} is nested too deeply.") from error
        except ValueError as error:
            cause, _, place = str(error).rpartition(" (at ")
            line = re.match(r"line (\d+)", place)
            number = int(line[1]) if line else len(self._text.rstrip().split("\n"))
            key = _ASSIGNED.match(self._lines[number - 1])
            where = f"line {number}, {key[1]}" if key else f"line {number}"
            advice = (
                " Put text in straight quotes, and a Windows path in single ones." if key else ""
            )
            message = f"{self._source}, {where}: this is not TOML ({cause or error}).{advice}"
            raise FitroomError("bad_profile", message) from error

    def _check_format(self, document: dict[str, Any]) -> None:
        version = next((v for key, v in document.items() if _plain(key) == "format"), FORMAT)
        if str(version) != str(FORMAT):
            cause = f"this Fitroom reads format {FORMAT}, not {version!r}. A newer one may read it"
            raise self._error_at("", "format", cause)

    def _table(self, table: object, name: str, known: Iterable[str]) -> dict[str, Any]:
        if not isinstance(table, dict):
            raise self._error_at("", name, f"write it as a table, under the heading [{name}]")
        values: dict[str, Any] = {}
        for word, value in table.items():
            key = setting_key(word)
            if key in OPTIONS and name == "machine":
                raise self._error_at(name, word, "move it up, under the heading [settings]")
            if key not in known:
                raise self._error_at(name, word, no_such_key(key, known))
            if key in values:
                raise self._error_at(name, word, "it is set twice")
            values[key] = value
        return values

    def _setting(self, table: str, key: str, value: object) -> Any:
        try:
            return parse_setting(key, value)
        except ValueError as error:
            raise self._error_at(table, key, str(error)) from error

    def _typed(self, values: dict[str, Any], table: str, key: str, kind: type) -> Any:
        if key in values and type(values[key]) is not kind:
            wanted = {str: "text in quotes", int: "a whole number", list: "a list"}[kind]
            raise self._error_at(table, key, f"use {wanted}")
        return values.get(key)

    def _name(self, top: dict[str, Any]) -> str | None:
        name = self._typed(top, "", "name", str)
        try:
            return None if name is None else checked_name(name)
        except FitroomError as error:
            raise self._error_at("", "name", error.message) from error

    def _hardware(self, table: object) -> Hardware:
        values = self._table(table, "machine", _MACHINE_KEYS)
        cards = []
        for card in self._typed(values, "machine", "gpus", list) or ():
            fields = {_plain(k): v for k, v in card.items()} if isinstance(card, dict) else {}
            name = fields.get("name")
            vram_mib = fields.get("vram_mib")
            if not (isinstance(name, str) and isinstance(vram_mib, int)):
                example = '[{name = "RTX 3060", vram_mib = 12288}]'
                raise self._error_at("machine", "gpus", f"use a list such as {example}")
            cards.append(Card(name, vram_mib))
        return Hardware(
            self._typed(values, "machine", "cpu", str) or "an unknown processor",
            self._typed(values, "machine", "ram_mib", int) or 0,
            tuple(sorted(cards, key=lambda card: (card.vram_mib, card.name))),
        )

    def _error_at(self, table: str, key: str, cause: str) -> FitroomError:
        where = f"{self._source}, line {self._line_of(table, key)}, {key}"
        full_stop = "" if cause[-1] in ".?" else "."
        return FitroomError("bad_profile", f"{where}: {cause}{full_stop}")

    def _line_of(self, table: str, key: str) -> int:
        """Return a key's line number, searching in its table first and then anywhere.

        TOML parsers do not keep positions.
        """
        current = ""
        wanted = setting_key(key)
        for number, line in enumerate(self._lines, 1):
            header = _HEADER.match(line)
            assigned = _ASSIGNED.match(line)
            if header:
                current = _plain(header[1])
                if not table and current == wanted:
                    return number
            elif assigned:
                *tables, last = assigned[1].split(".")
                if (current or _plain("".join(tables)), setting_key(last)) == (table, wanted):
                    return number
        uncommented = (line.partition("#")[0].lower() for line in self._lines)
        return next((n for n, line in enumerate(uncommented, 1) if key.lower() in line), 1)
