"""Turns the llama-server flags that the planner understands into wishes, so that it counts them."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from fitroom.domain.option_table import ALL_LAYERS, SETTINGS
from fitroom.domain.options import LaunchOptions

ENGINE_DRAFT_TOKENS = 3  # what current builds draft when MTP is switched on without a number
_SPELLINGS = {
    "slots": ("-np", "--parallel"),
    "n_cpu_moe": ("-ncmoe", "--n-cpu-moe"),
    "gpu_layers": ("-ngl", "--gpu-layers", "--n-gpu-layers"),
    "tensor_split": ("-ts", "--tensor-split"),
    "split_mode": ("-sm", "--split-mode"),
    "moe_cache_mib": ("--moe-cache-mib",),
    "ubatch": ("-ub", "--ubatch-size"),
    "threads": ("-t", "--threads"),
    "load_mode": ("-lm", "--load-mode"),
    "reserve_mib": ("-fitt", "--fit-target"),
    "rpc": ("--rpc",),
    "context": ("-c", "--ctx-size"),
}
_EVERY_EXPERT = re.compile(r"(\\?\.\*?|\.\*\\?\.)?(ffn_\.\*_)?_?exps(\\?\.\*?)?=CPU")


@dataclass(frozen=True)
class Flag:
    name: str
    values: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        """The engine reads an underscore in a long flag as a hyphen."""
        return self.name.replace("_", "-") if self.name.startswith("--") else self.name

    @property
    def value(self) -> str | None:
        return self.values[0] if len(self.values) == 1 else None

    @property
    def words(self) -> tuple[str, ...]:
        return (self.name, *self.values)


def group_flags(words: Iterable[str]) -> list[Flag]:
    """Join each flag with the values after it. A negative number is a value."""
    flags: list[Flag] = []
    for word in words:
        if joined := re.fullmatch(r"(--[A-Za-z][\w-]*)=(.*)", word, re.DOTALL):
            flags.append(Flag(joined[1], (joined[2],)))
        elif not flags or re.fullmatch(r"--?[A-Za-z][\w-]*", word):
            flags.append(Flag(word))
        else:
            flags[-1] = Flag(flags[-1].name, (*flags[-1].values, word))
    return flags


class _Reading:
    """Flags that are taken one kind at a time. What nobody takes stays raw."""

    def __init__(self, words: Iterable[str]) -> None:
        self.flags = group_flags(words)
        self.options: dict[str, Any] = {}

    def last(self, *names: str) -> Flag | None:
        return next((flag for flag in reversed(self.flags) if flag.key in names), None)

    def drop(self, unwanted: Callable[[Flag], object]) -> bool:
        before, self.flags = self.flags, [flag for flag in self.flags if not unwanted(flag)]
        return len(before) != len(self.flags)

    def switch(self, *names: str) -> bool:
        return self.drop(lambda flag: flag.key in names and not flag.values)

    def take(self, key: str, *names: str) -> None:
        """A value that we cannot read stays raw, for the engine to judge."""
        flag = self.last(*names)
        if flag and flag.value:
            with suppress(ValueError):
                self.options[key] = SETTINGS[key].parse(flag.value)
                self.drop(lambda other: other.key in names)


def _read_cache_type(reading: _Reading) -> None:
    keys, values = ("-ctk", "--cache-type-k"), ("-ctv", "--cache-type-v")
    of_keys, of_values = reading.last(*keys), reading.last(*values)
    if of_keys and of_values and of_keys.values == of_values.values:
        reading.take("kv", *keys, *values)


def _read_mtp(reading: _Reading, drafting: int | None) -> None:
    kind = reading.last("--spec-type")
    method = kind.value if kind else "draft-mtp"
    if method not in ("draft-mtp", "none") or reading.last(
        "-md", "--model-draft", "--spec-draft-model"
    ):
        return  # the draft flags are meant for another kind of speculation
    reading.drop(lambda flag: flag.key == "--spec-type")
    reading.take("mtp", "--spec-draft-n-max")
    reading.take("mtp_p_min", "--spec-draft-p-min", "--draft-p-min")
    if method == "none":
        reading.options["mtp"] = 0
    elif kind:
        reading.options.setdefault("mtp", drafting or ENGINE_DRAFT_TOKENS)


def _read_loading(reading: _Reading) -> None:
    copied, pinned = reading.switch("--no-mmap"), reading.switch("--mlock")
    if reading.switch("--mmap") or copied or pinned:
        loose, locked = ("none", "mlock") if copied else ("mmap", "mmap+mlock")
        reading.options["load_mode"] = locked if pinned else loose


def _moves_every_expert(flag: Flag) -> bool:
    return flag.key in ("-ot", "--override-tensor") and bool(
        _EVERY_EXPERT.fullmatch(flag.value or "")
    )


def absorb_flags(options: LaunchOptions) -> LaunchOptions:
    """The same wishes, with each recognised raw flag laid over the wish that it stands for."""
    reading = _Reading(options.raw_flags)
    _read_loading(reading)
    _read_cache_type(reading)
    _read_mtp(reading, options.mtp)
    for key, names in _SPELLINGS.items():
        reading.take(key, *names)
    by_flag, by_pattern = reading.switch("-cmoe", "--cpu-moe"), reading.drop(_moves_every_expert)
    if by_flag or by_pattern:
        reading.options["n_cpu_moe"] = ALL_LAYERS
    found = reading.options
    if found.get("context") and not reading.last("-kvu", "--kv-unified"):
        # The engine's figure is shared among its slots, and ours is for each request.
        found["context"] = max(found["context"] // (found.get("slots") or options.slots or 1), 1)
    left = tuple(word for flag in reading.flags for word in flag.words)
    return replace(options, **found, raw_flags=left)
