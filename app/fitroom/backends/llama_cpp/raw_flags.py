"""Reads llama-server's flags into the launch options that they stand for."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from fitroom.backends.flags import Flag, group_flags, without_server_flags, words_of
from fitroom.backends.llama_cpp.flag_kinds import OTHER_MODEL, each_once
from fitroom.domain.errors import FitroomError, Fix
from fitroom.domain.option_types import OneOf, OnOff, Switch
from fitroom.domain.options import (
    ALL_LAYERS,
    OPTIONS,
    WHOLE_CONTEXT,
    LaunchOptions,
    Option,
    overlay,
)
from fitroom.domain.speculation import LENGTH_OPTIONS, METHODS, MTP

_EVERY_EXPERT = re.compile(r"(\\?\.\*?|\.\*\\?\.)?(ffn_\.\*_)?_?exps(\\?\.\*?)?=CPU")
# Flags without a value, which stand for one value of an option.
_SHORTHANDS = {
    ("-cmoe", "--cpu-moe"): ("n_cpu_moe", ALL_LAYERS),
    ("--spec-draft-cpu-moe", "-cmoed", "--cpu-moe-draft"): ("draft_n_cpu_moe", ALL_LAYERS),
    ("--no-mmproj", "--no-mmproj-auto"): ("vision", False),
    ("--mmproj-auto",): ("vision", True),
    ("-dio", "--direct-io"): ("load_mode", "dio"),
    ("-ndio", "--no-direct-io"): ("load_mode", None),
}
_LOADING = ("--mmap", "--no-mmap", "--mlock")
_DRAFT_LENGTH = ("--spec-draft-n-max", "--draft-max", "--draft", "--draft-n")
_DRAFT_THRESHOLD = ("--spec-draft-p-min", "--draft-p-min")
_NGRAM_LENGTHS = tuple(
    m.length_flag for m in METHODS.values() if m.drafts_from == "text" and m.length_flag
)
_SLOT_CONTEXT = "--kv-unified-per-slot"
OPTION_FLAGS = frozenset(
    (
        *(flag for option in OPTIONS.values() for flag in option.flags + option.off_flags),
        *(flag for spellings in _SHORTHANDS for flag in spellings),
        *(*_LOADING, *_DRAFT_LENGTH, *_DRAFT_THRESHOLD, *_NGRAM_LENGTHS),
        *("--spec-type", _SLOT_CONTEXT),
    )
)


def read_flags(options: LaunchOptions) -> tuple[LaunchOptions, tuple[str, ...]]:
    """The options with their raw flags laid over them, and a note for each flag left out.

    What stays raw is no option, or has a value that only a newer engine or a fork may know.
    """
    if not options.raw_flags:
        return options, ()
    words, notes = without_server_flags(options.raw_flags)
    reader = _FlagReader(words)
    notes += tuple(
        f"The flag {flag.name} was left out: the plan is for the model that you chose."
        for flag in reader.remove(*OTHER_MODEL)
    )
    _read_loading(reader)
    _read_margins(reader)
    _read_overrides(reader, options)
    for option in OPTIONS.values():
        reader.take(option, *option.flags, *option.off_flags)
    for spellings, (key, value) in _SHORTHANDS.items():
        if reader.remove_switches(*spellings):
            reader.found[key] = value
    _read_cache_types(reader)
    _read_context(reader, options)
    _read_speculation(reader, options)
    read = overlay(options, reader.found)
    return replace(read, raw_flags=words_of(each_once(reader.flags))), notes


class _FlagReader:
    """Flags that are taken one kind at a time. What nobody takes stays raw."""

    def __init__(self, words: Iterable[str]) -> None:
        self.flags = group_flags(words)
        self.found: dict[str, Any] = {}

    def remove(self, *names: str) -> list[Flag]:
        removed = [flag for flag in self.flags if flag.key in names]
        self.flags = [flag for flag in self.flags if flag.key not in names]
        return removed

    def remove_switches(self, *names: str) -> list[Flag]:
        removed = self.remove(*names)
        if flag := next((flag for flag in removed if flag.values), None):
            raise _refusal(flag, "it takes no value")
        return removed

    def take(self, option: Option, *names: str) -> None:
        if isinstance(option.type, Switch) and not isinstance(option.type, OnOff):
            for flag in self.remove_switches(*names):
                self.found[option.key] = flag.key not in option.off_flags
            return
        for flag in self.remove(*names)[-1:]:
            try:
                self.found[option.key] = _value_of(flag, option)
            except FitroomError:
                if not (isinstance(option.type, OneOf) and flag.value):
                    raise
                self.flags.append(flag)


def _refusal(flag: Flag, cause: str) -> FitroomError:
    return FitroomError("bad_flag", f"The flag {flag.name}: {cause}.", Fix.DROP_FLAGS)


def _value_of(flag: Flag, option: Option) -> Any:
    if isinstance(option.type, OnOff) and not flag.values:
        return True  # as in older builds
    if flag.value is None:
        raise _refusal(flag, f"it takes one value, and has {len(flag.values)}")
    try:
        return option.parse(flag.value)
    except ValueError as error:
        raise _refusal(flag, str(error)) from error


def _read_loading(reader: _FlagReader) -> None:
    if names := [flag.key for flag in reader.remove_switches(*_LOADING)]:
        mapped = [name for name in ("--mmap", *names) if name != "--mlock"][-1] == "--mmap"
        loose, locked = ("mmap", "mmap+mlock") if mapped else ("none", "mlock")
        reader.found["load_mode"] = locked if "--mlock" in names else loose


def _read_margins(reader: _FlagReader) -> None:
    """The engine takes one for each GPU. We keep the largest free on all of them."""
    option = OPTIONS["reserve_mib"]
    for flag in reader.remove(*option.flags)[-1:]:
        each = [Flag(flag.name, (part,)) for part in re.split("[,/]", flag.value or "") if part]
        reader.found[option.key] = max(_value_of(one, option) or 0 for one in each or [flag])


def _read_overrides(reader: _FlagReader, below: LaunchOptions) -> None:
    """The first pattern that matches a tensor wins, so these go before a profile's."""
    option = OPTIONS["override_tensor"]
    given = [item for flag in reader.remove(*option.flags) for item in _value_of(flag, option)]
    if any(map(_EVERY_EXPERT.fullmatch, given)):
        reader.found["n_cpu_moe"] = ALL_LAYERS
    if others := [item for item in given if not _EVERY_EXPERT.fullmatch(item)]:
        reader.found[option.key] = tuple(dict.fromkeys((*others, *below.override_tensor)))


def _read_cache_types(reader: _FlagReader) -> None:
    found = reader.found
    if found.get("kv_k") and found["kv_k"] == found.get("kv_v"):
        found["kv"] = found.pop("kv_k")
        del found["kv_v"]


def _read_context(reader: _FlagReader, below: LaunchOptions) -> None:
    """The engine's figure is for all of its slots together, and ours is for each request."""
    found, merged = reader.found, overlay(below, reader.found)
    total, slots = found.get("context"), merged.slots or 1
    if total and total != WHOLE_CONTEXT and not merged.kv_unified:
        found["context"] = max(total // slots, 1)
    for flag in reader.remove(_SLOT_CONTEXT)[-1:]:
        if limit := _value_of(flag, OPTIONS["kv_pool"]):
            if merged.kv_unified:
                found["kv_pool"] = total or limit * slots
            found["context"] = min(found.get("context") or limit, limit)


def _read_speculation(reader: _FlagReader, below: LaunchOptions) -> None:
    found = reader.found
    listed = reader.remove("--spec-type")
    names = [name for flag in listed for name in (flag.value or "").split(",")]
    if listed:
        found["mtp"] = (below.mtp or METHODS[MTP].usual_tokens) if MTP in names else 0
        found["speculation"] = tuple(n for n in dict.fromkeys(names) if n in METHODS and n != MTP)
    if not set(names) <= {*METHODS, "none"}:
        found["speculation"] = ()
        reader.flags.append(Flag("--spec-type", (",".join(names),)))
        return  # the other draft flags are for a method that we do not know
    merged = overlay(below, found)
    sources = {METHODS[name].drafts_from for name in merged.speculation}
    if "file" in sources or (merged.draft_model and not merged.mtp):
        length = LENGTH_OPTIONS["file"]
    else:
        length = LENGTH_OPTIONS["text" if sources and not merged.mtp else "head"]
    if names == ["none"]:
        reader.remove(*_DRAFT_LENGTH)
    reader.take(OPTIONS[length], *_DRAFT_LENGTH)
    reader.take(OPTIONS["ngram_tokens"], *_NGRAM_LENGTHS)
    reader.take(OPTIONS["mtp_p_min"], *_DRAFT_THRESHOLD)
