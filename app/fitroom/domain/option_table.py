"""Each wish that a user can set: its key in a profile, its meaning and the values that it takes."""

import math
import re
from dataclasses import dataclass
from typing import Any, Literal

from fitroom.domain import units
from fitroom.domain.options import KV_TYPES, Aim, LaunchOptions

ALL_LAYERS = 999
_AUTOMATIC = ("", "auto", "automatic")
_SWITCH = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False}
_SHARES_LIMIT = 64


@dataclass(frozen=True)
class Setting:
    key: str  # in a profile file, and the field of Wishes
    title: str
    kind: Literal["count", "fraction", "choice", "switch", "shares", "text", "words"]
    help: str
    lowest: int = 0
    highest: int = 0
    choices: tuple[str, ...] = ()
    suggestions: tuple[str, ...] = ()  # for a menu; other values can be typed
    zero_is_off: bool = False

    @property
    def default(self) -> Any:
        return getattr(LaunchOptions(), self.key)

    @property
    def allowed(self) -> str:
        off = "off, " if self.zero_is_off else ""
        return {
            "count": f"auto, {off}or a whole number from {self.lowest} to {self.highest}",
            "fraction": "auto, or a number from 0 to 1",
            "choice": f"auto, {', '.join(self.choices)}",
            "switch": "true or false",
            "shares": "a number for each GPU, such as [3, 1]",
            "text": "text in quotes",
            "words": 'a list of texts, such as ["one", "two"]',
        }[self.kind]

    def parse(self, given: object) -> Any:
        """The wish for a typed text or a file's value. Raises ValueError with what is allowed."""
        if isinstance(given, str) and given.strip().lower() in _AUTOMATIC:
            return self.default
        try:
            return _PARSERS[self.kind](self, given)
        except (ValueError, KeyError, OverflowError):
            raise ValueError(f"use {self.allowed}") from None

    def show(self, value: Any) -> str:
        """The value as a user would type it."""
        if value is None or value == ():
            return "auto"
        if isinstance(value, bool):
            return "on" if value else "off"
        if value == 0 and self.zero_is_off:
            return "off"
        if self.key == "context":
            return units.tokens(value).replace(",", "")
        if self.kind == "shares":
            return ",".join(f"{share:g}" for share in value)
        if self.kind == "words":
            return " ".join(value)
        return f"{value:g}" if isinstance(value, float) else str(value)


def _word(given: object) -> str:
    return str(given).strip().lower()


def _count(setting: Setting, given: object) -> int:
    word = _word(given)
    if setting.zero_is_off and _SWITCH.get(word) is False:
        return 0
    if word == "all" and setting.highest == ALL_LAYERS:
        return ALL_LAYERS
    match = re.fullmatch(r"(\d{1,9}|\d{1,3}(?:[,_ ]\d{3}){1,2})(?:\.0)?\s*(k?)", word)
    if not match:
        raise ValueError
    number = int(re.sub(r"\D", "", match[1])) * (1024 if match[2] else 1)
    if not setting.lowest <= number <= setting.highest:
        raise ValueError
    return number


def _fraction(_: Setting, given: object) -> float:
    number = float(_word(given).replace(",", "."))
    if not 0 <= number <= 1:
        raise ValueError
    return number


def _choice(setting: Setting, given: object) -> str:
    choice = setting.choices[setting.choices.index(_word(given))]
    return Aim(choice) if setting.key == "aim" else choice


def _shares(_: Setting, given: object) -> tuple[float, ...]:
    parts = given if isinstance(given, list) else re.split(r"[,/]", _word(given).strip("[]"))
    shares = tuple(float(_word(part)) for part in parts)
    sound = all(math.isfinite(share) and share >= 0 for share in shares)
    if not (sound and any(shares) and len(shares) <= _SHARES_LIMIT):
        raise ValueError
    return shares


def _text(_: Setting, given: object) -> str:
    if not isinstance(given, str) or "\0" in given:
        raise ValueError
    return given


def _words(setting: Setting, given: object) -> tuple[str, ...]:
    words = given if isinstance(given, list) else _text(setting, given).replace(",", " ").split()
    numbers_as_text = (str(word) if type(word) in (int, float) else word for word in words)
    return tuple(_text(setting, word) for word in numbers_as_text)


_PARSERS = {
    "count": _count,
    "fraction": _fraction,
    "choice": _choice,
    "switch": lambda _, given: _SWITCH[_word(given)],
    "shares": _shares,
    "text": _text,
    "words": _words,
}

# fmt: off
_TABLE = (
    Setting("aim", "Aim", "choice",
            "Chat favours fast answers; agent favours a long context and fast prompts.",
            choices=tuple(aim.value for aim in Aim)),
    Setting("context", "Context", "count",
            "Tokens that one request can hold: the conversation and the answer together.",
            1, 16_777_216, suggestions=("8K", "16K", "32K", "64K", "128K", "256K")),
    Setting("slots", "Slots", "count", "Requests that are answered at once.",
            1, 256, suggestions=("1", "2", "4")),
    Setting("vision", "Images", "switch", "Loads the projector, so that the model can see images."),
    Setting("kv", "KV cache type", "choice",
            "Precision of the KV cache, the model's memory of the context. q8_0 halves f16.",
            choices=KV_TYPES),
    Setting("mtp", "MTP draft tokens", "count",
            "Multi-token prediction: tokens that the model guesses ahead and then checks at once.",
            0, 16, suggestions=("off", "1", "2", "3", "4", "5", "6"), zero_is_off=True),
    Setting("mtp_p_min", "MTP threshold", "fraction",
            "Drafting stops when the model is less sure than this of its next guess.",
            suggestions=("0", "0.5", "0.75")),
    Setting("n_cpu_moe", "Expert layers in RAM", "count",
            "Layers whose experts stay in RAM. Fewer is faster, as long as the GPU has room.",
            0, ALL_LAYERS, suggestions=("0", "all")),
    Setting("gpu_layers", "GPU layers", "count", "Layers that run on the GPU.",
            0, ALL_LAYERS, suggestions=("0", "all")),
    Setting("moe_cache_mib", "Expert cache (MiB)", "count",
            "GPU memory that keeps the most used of the experts in RAM.",
            0, 1_048_576, suggestions=("off", "1024", "2048", "4096"), zero_is_off=True),
    Setting("ubatch", "Micro-batch", "count",
            "Prompt tokens read in one step. Larger reads faster and takes more memory.",
            1, 65_536, suggestions=("256", "512", "1024", "2048", "4096")),
    Setting("threads", "Threads", "count", "Processor threads.",
            1, 1024, suggestions=("2", "4", "6", "8", "12", "16")),
    Setting("load_mode", "Load mode", "choice",
            "mmap maps the file; none copies it into RAM; mlock keeps it from being swapped out.",
            choices=("mmap", "none", "mlock", "mmap+mlock", "dio")),
    Setting("split_mode", "Split mode", "choice", "How several GPUs share the model.",
            choices=("layer", "row", "tensor", "none")),
    Setting("tensor_split", "GPU shares", "shares", "Each GPU's share of the model, such as 3,1."),
    Setting("reserve_mib", "GPU reserve (MiB)", "count",
            "Memory left free on each GPU for the desktop and other programs.",
            0, 1_048_576, suggestions=("256", "512", "1024", "2048")),
    Setting("engine", "Engine", "text", "An engine's name, a program or a URL."),
    Setting("rpc", "Workers", "words", "Other computers that lend their memory, as HOST:PORT."),
    Setting("raw_flags", "Extra flags", "words",
            "Given to the engine as they are. They win over the settings above."),
)
# fmt: on
SETTINGS = {setting.key: setting for setting in _TABLE}


def chosen(options: LaunchOptions) -> dict[str, Any]:
    """The settings that are not left automatic."""
    values = {key: getattr(options, key) for key in SETTINGS}
    return {key: value for key, value in values.items() if value != SETTINGS[key].default}


def describe(options: LaunchOptions) -> str:
    words = (f"{key} {SETTINGS[key].show(value)}" for key, value in chosen(options).items())
    return ", ".join(words) or "all automatic"
