"""Reads llama-server's flags into the launch options that they stand for."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from fitroom.core.errors import FitroomError, Fix
from fitroom.core.option_types import OneOf, OnOff
from fitroom.core.options import (
    ALL_LAYERS,
    OPTIONS,
    WHOLE_CONTEXT,
    LaunchOptions,
    Option,
    overlay,
)
from fitroom.core.speculation import LENGTH_OPTIONS, METHODS, MTP
from fitroom.engines.flags import Flag, group_flags, without_server_flags, words_of
from fitroom.engines.llama_cpp.flag_kinds import OTHER_MODEL, PRINTS, each_once, spellings

_EVERY_EXPERT = re.compile(r"(\\?\.\*?|\.\*\\?\.)?(ffn_\.\*_)?_?exps(\\?\.\*?)?=CPU")
_ENGINE_AUTOMATIC = {"tensor_split": r"0([,/]0)*", "flash_attention": "-1"}
_ALL_EXPERTS = {
    "n_cpu_moe": spellings("--cpu-moe"),
    "draft_n_cpu_moe": spellings("--spec-draft-cpu-moe"),
}
_LOADING = (*spellings("--mmap"), "--mlock", *spellings("--direct-io"))
_VISION = spellings("--mmproj-auto")
_DRAFT_LENGTH = spellings("--spec-draft-n-max")
_DRAFT_THRESHOLD = spellings("--spec-draft-p-min")
_NGRAM_LENGTHS = tuple(
    m.length_flag for m in METHODS.values() if m.drafts_from == "text" and m.length_flag
)
_SLOT_CONTEXT = "--kv-unified-per-slot"
_LEFT_OUT = {
    "the plan is for the model that you chose": OTHER_MODEL,
    "it prints something, and starts no server": PRINTS,
}
OPTION_FLAGS = frozenset(
    (
        *(flag for option in OPTIONS.values() for flag in option.flags + option.off_flags),
        *(flag for names in _ALL_EXPERTS.values() for flag in names),
        *_LOADING,
        *_VISION,
        *_DRAFT_LENGTH,
        *_DRAFT_THRESHOLD,
        *_NGRAM_LENGTHS,
        "--spec-type",
        _SLOT_CONTEXT,
    )
)


def read_flags(options: LaunchOptions) -> tuple[LaunchOptions, tuple[str, ...]]:
    """Return the options overridden by their raw flags, and a note for each flag left out.

    A flag stays raw if it is not an option, or has a value that only a newer engine or a fork
    may know.
    """
    if not options.raw_flags:
        return options, ()
    read, notes, refused = read_valid_flags(options)
    if refused:
        flag, cause = refused[0]
        raise FitroomError("bad_flag", f"The flag {flag.name}: {cause}.", Fix.DROP_FLAGS)
    return read, notes


def read_valid_flags(
    options: LaunchOptions,
) -> tuple[LaunchOptions, tuple[str, ...], list[tuple[Flag, str]]]:
    """Like `read_flags`, but return each flag with a wrong value, and why, instead of raising."""
    words, notes = without_server_flags(options.raw_flags)
    reader = _FlagReader(words)
    for cause, names in _LEFT_OUT.items():
        reader.leave_out(cause, *names)
    _read_loading(reader)
    _read_margins(reader)
    overrides = reader.remove(*OPTIONS["override_tensor"].flags)
    for option in OPTIONS.values():
        reader.take(option, *option.flags, *option.off_flags)
    _read_overrides(reader, overrides, options)
    _read_shorthands(reader)
    _read_cache_types(reader)
    _read_context(reader, options)
    _read_speculation(reader, options)
    read = overlay(options, reader.found)
    read = replace(read, raw_flags=words_of(each_once(reader.flags)))
    return read, (*notes, *reader.notes), reader.refused


class _FlagReader:
    """Holds the flags while they are read one kind at a time. Those that remain stay raw."""

    def __init__(self, words: Iterable[str]) -> None:
        self.flags = group_flags(words)
        self.found: dict[str, Any] = {}
        self.refused: list[tuple[Flag, str]] = []
        self.notes: list[str] = []

    def remove(self, *names: str) -> list[Flag]:
        removed = [flag for flag in self.flags if flag.key in names]
        self.flags = [flag for flag in self.flags if flag.key not in names]
        return removed

    def leave_out(self, cause: str, *names: str) -> None:
        self.notes += (f"The flag {f.name} was left out: {cause}." for f in self.remove(*names))

    def switches(self, *names: str) -> list[str]:
        removed = self.remove(*names)
        self.refused += ((flag, "it takes no value") for flag in removed if flag.values)
        return [flag.key for flag in removed if not flag.values]

    def values(self, option: Option, flags: Iterable[Flag]) -> list[Any]:
        values = []
        for flag in flags:
            try:
                values.append(_value_of(flag, option))
            except ValueError as error:
                self.refused.append((flag, str(error)))
        return values

    def take(self, option: Option, *names: str) -> None:
        if not option.type.flag_takes_value:
            values = [name not in option.off_flags for name in self.switches(*names)]
        else:
            last = self.remove(*names)[-1:]
            if last and _is_unknown_choice(last[0], option):
                self.flags += last
                return
            values = self.values(option, last)
        if values:
            self.found[option.key] = values[-1]


def _is_unknown_choice(flag: Flag, option: Option) -> bool:
    if not (isinstance(option.type, OneOf) and flag.value):
        return False
    return flag.value.lower() not in ("auto", *option.type.choices)


def _value_of(flag: Flag, option: Option) -> Any:
    if isinstance(option.type, OnOff) and not flag.values:
        return True  # as in older builds
    if flag.value is None:
        raise ValueError(f"it takes one value, and has {len(flag.values)}")
    if re.fullmatch(_ENGINE_AUTOMATIC.get(option.key, ""), flag.value):
        return option.default
    return option.parse(flag.value)


def _read_loading(reader: _FlagReader) -> None:
    last = {spellings(name)[0]: name for name in reader.switches(*_LOADING)}
    if last.pop("--direct-io", None) in ("--direct-io", "-dio"):
        reader.found["load_mode"] = "dio"
    elif last:
        locked = "--mlock" in last
        if last.get("--mmap") == "--no-mmap":
            reader.found["load_mode"] = "mlock" if locked else "none"
        else:
            reader.found["load_mode"] = "mmap+mlock" if locked else "mmap"


def _read_margins(reader: _FlagReader) -> None:
    """Read the GPU reserve. The engine takes one per GPU, and we use the largest for all."""
    option = OPTIONS["reserve_mib"]
    for flag in reader.remove(*option.flags)[-1:]:
        each = [Flag(flag.name, (part,)) for part in re.split("[,/]", flag.value or "") if part]
        margins = reader.values(option, each or [flag])
        if margins:
            reader.found[option.key] = max((m for m in margins if m is not None), default=None)


def _read_overrides(reader: _FlagReader, flags: list[Flag], below: LaunchOptions) -> None:
    """Read tensor overrides. The first matching pattern wins, so these go before a profile's."""
    option = OPTIONS["override_tensor"]
    given = [item for items in reader.values(option, flags) for item in items]
    if not given:
        return
    items = list(dict.fromkeys((*given, *below.override_tensor)))
    while items and _EVERY_EXPERT.fullmatch(items[-1]):  # --n-cpu-moe is written after them all
        items.pop()
        reader.found["n_cpu_moe"] = ALL_LAYERS
    reader.found[option.key] = tuple(items)


def _read_shorthands(reader: _FlagReader) -> None:
    for key, names in _ALL_EXPERTS.items():
        if reader.switches(*names):
            reader.found[key] = ALL_LAYERS
    for name in reader.switches(*_VISION)[-1:]:
        reader.found["vision"] = not name.startswith("--no-")
        if not reader.found["vision"]:
            reader.found["projector"] = None


def _read_cache_types(reader: _FlagReader) -> None:
    found = reader.found
    if found.get("kv_k") and found["kv_k"] == found.get("kv_v"):
        found["kv"] = found.pop("kv_k")
        del found["kv_v"]


def _read_context(reader: _FlagReader, below: LaunchOptions) -> None:
    """Convert the engine's context, which all its slots share, to ours, which is per request."""
    found = reader.found
    merged = overlay(below, reader.found)
    total = None if found.get("context") == WHOLE_CONTEXT else found.get("context")
    slots = merged.slots or 1
    if total and not merged.kv_unified:
        found["context"] = max(total // slots, 1)
    for limit in reader.values(OPTIONS["context"], reader.remove(_SLOT_CONTEXT)[-1:]):
        if limit and limit != WHOLE_CONTEXT:
            if merged.kv_unified:
                found["kv_pool"] = total or min(limit * slots, WHOLE_CONTEXT)
            found["context"] = min(found.get("context") or limit, limit)


def _read_speculation(reader: _FlagReader, below: LaunchOptions) -> None:
    found = reader.found
    listed = reader.remove("--spec-type")
    reader.refused += ((flag, "it takes one list of methods") for flag in listed if not flag.value)
    names = [name for flag in listed if flag.value for name in flag.value.split(",")]
    if names:
        found["mtp"] = (below.mtp or METHODS[MTP].usual_tokens) if MTP in names else 0
        found["speculation"] = tuple(n for n in dict.fromkeys(names) if n in METHODS and n != MTP)
        if all(name in METHODS and METHODS[name].drafts_from == "text" for name in names):
            found.setdefault("draft_model", None)
    downloads_draft = any(flag.key in spellings("--spec-draft-hf") for flag in reader.flags)
    if downloads_draft or not set(names) <= {*METHODS, "none"}:
        found["speculation"] = ()
        if names:
            reader.flags.append(Flag("--spec-type", (",".join(names),)))
        return  # the other draft flags are for a method or a model that we do not know
    if names == ["none"]:
        found["draft_model"] = None
        reader.remove(*_DRAFT_LENGTH)
    merged = overlay(below, found)
    sources = {METHODS[name].drafts_from for name in merged.speculation}
    if "file" in sources or (merged.draft_model and not merged.mtp):
        length = LENGTH_OPTIONS["file"]
    elif sources and not merged.mtp:
        length = LENGTH_OPTIONS["text"]
    else:
        length = LENGTH_OPTIONS["head"]
    reader.take(OPTIONS[length], *_DRAFT_LENGTH)
    _read_ngram_length(reader, merged)
    reader.take(OPTIONS["mtp_p_min"], *_DRAFT_THRESHOLD)


def _read_ngram_length(reader: _FlagReader, merged: LaunchOptions) -> None:
    """Read the n-gram draft length. The engine has one per method, and we have one for all."""
    used = {METHODS[name].length_flag for name in merged.speculation}
    if used:
        reader.leave_out("its n-gram method is not chosen", *set(_NGRAM_LENGTHS) - used)
    given = {flag.key: flag.values for flag in reader.flags if flag.key in _NGRAM_LENGTHS}
    if len(set(given.values())) > 1:
        reader.notes.append("The n-gram methods share one length, so the last one given is used.")
    reader.take(OPTIONS["ngram_tokens"], *_NGRAM_LENGTHS)
