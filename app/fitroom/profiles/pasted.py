"""Turns a llama-server command from a blog into options, and says what it made of each flag."""

import re
from dataclasses import dataclass, replace

from fitroom.backends.flags import Flag, group_flags
from fitroom.backends.llama_cpp.raw_flags import read_flags
from fitroom.domain.engine import Capabilities
from fitroom.domain.errors import FitroomError
from fitroom.domain.options import LaunchOptions
from fitroom.profiles.shell import split_commands

_PROGRAM = re.compile(r"(?<!\w)(llama(-server|-cli|\.cpp:\S*)?)(\.exe)?$", re.IGNORECASE)
_INVENTED = "no llama.cpp has this flag"
_REMOVED = "llama.cpp has removed this flag"
_MTP = ("--spec-type", "draft-mtp")
# A flag: why it cannot stay, and the words that replace it, where "{}" is its value.
_TRANSLATIONS = {
    "--mtp": (_INVENTED, (*_MTP, "--spec-draft-n-max", "{}")),
    **dict.fromkeys(
        ("--draft-max", "--draft", "--draft-n"), (_REMOVED, ("--spec-draft-n-max", "{}"))
    ),
    **dict.fromkeys(("--draft-min", "--draft-n-min"), (_REMOVED, ("--spec-draft-n-min", "{}"))),
    "--moe-cpu-offload": (_INVENTED, ("--n-cpu-moe", "{}")),
}
_SWITCHES_OF_OLD = {
    "--no-mmap": "current builds refuse it, so it became the load mode, which suits every build",
    "--mlock": "current builds refuse it, so it became the load mode, which suits every build",
}
_LEFT_OUT = {
    "the profile belongs to the model that you chose": (
        *("-m", "--model", "-hf", "-hfr", "--hf-repo", "-hff", "--hf-file", "-mu", "--model-url"),
    ),
    "Fitroom's Server page sets this": ("--host", "--port", "-a", "--alias", "--metrics"),
    "a profile never holds a secret": ("--api-key", "--api-key-file", "-hft", "--hf-token"),
    "Fitroom places the model itself": ("-fit", "--fit", "-fitc", "--fit-ctx"),
    f"{_INVENTED}, and the server always speaks OpenAI's protocol": ("--api",),
    "it is for llama-cli, not for a server": ("-p", "--prompt", "-cnv", "-i", "--color"),
}
_REASON_TO_LEAVE = {flag: reason for reason, flags in _LEFT_OUT.items() for flag in flags}
_PROJECTOR = ("-mm", "--mmproj", "-mmu", "--mmproj-url")


@dataclass(frozen=True)
class Pasted:
    options: LaunchOptions
    notes: tuple[str, ...]  # one for each flag that was changed or left out


def read_command(text: str, capabilities: Capabilities) -> Pasted:
    """`capabilities` are those of the engine that will run it: flags that it lacks are left out."""
    flags = _flags_in(text)
    if not flags:
        message = "There is no llama-server command with flags in this text."
        raise FitroomError("bad_flags", message)
    notes: list[str] = []
    translated: list[str] = []
    for flag in flags:
        words, note = _translate(flag)
        translated += words
        notes.append(note)
    vision = any(flag.key in _PROJECTOR for flag in flags)
    options, _ = read_flags(LaunchOptions(vision=vision, raw_flags=tuple(translated)))
    kept: list[str] = []
    for flag in group_flags(options.raw_flags):
        if capabilities.offers(flag.key):
            kept += flag.words
        else:
            notes.append(f"{' '.join(flag.words)} was left out: your engine has no such flag.")
    if kept and capabilities.flags is None:
        notes.append("No engine is installed yet, so the extra flags could not be checked.")
    return Pasted(replace(options, raw_flags=tuple(kept)), tuple(filter(None, notes)))


def _flags_in(text: str) -> list[Flag]:
    commands = split_commands(text)
    for words in commands:  # the last mention, because `docker run` has flags of its own before it
        places = [at for at, word in enumerate(words) if _is_program(words, at, word)]
        if places and (flags := _only_flags(words[places[-1] + 1 :])):
            return flags
    bare = [words for words in commands if words[0].startswith("-")]
    return _only_flags(bare[0]) if bare else []


def _is_program(words: list[str], at: int, word: str) -> bool:
    is_a_value = at > 0 and words[at - 1] in (*_REASON_TO_LEAVE, "--target", "--name")
    return bool(_PROGRAM.search(word)) and not is_a_value and "cmake" not in words


def _only_flags(words: list[str]) -> list[Flag]:
    return [flag for flag in group_flags(words) if flag.name.startswith("-")]


def _translate(flag: Flag) -> tuple[tuple[str, ...], str]:
    """The words that stand for a flag, and a sentence if they are not its own."""
    written = " ".join(flag.words)
    if flag.key in _REASON_TO_LEAVE:
        return (), f"{flag.name} was left out: {_REASON_TO_LEAVE[flag.key]}."
    if flag.key in _PROJECTOR:
        return (), f"{flag.name} became Images, which loads the model's own projector."
    if flag.key in _SWITCHES_OF_OLD:
        return flag.words, f"{written}: {_SWITCHES_OF_OLD[flag.key]}."
    if flag.key == "--moe-cpu-offload" and not (flag.value or "").isdigit():
        return (), (
            f"{written}: {_INVENTED}. It means --n-cpu-moe, which is left automatic: "
            "the experts that do not fit on your GPU stay in RAM."
        )
    if flag.key == "--mtp" and not (flag.value or "").isdigit():
        replacement = ("--spec-type", "none") if flag.value in ("off", "false") else _MTP
        return _became(written, _INVENTED, replacement)
    if flag.key in _TRANSLATIONS and flag.value:
        cause, words = _TRANSLATIONS[flag.key]
        return _became(written, cause, tuple(flag.value if w == "{}" else w for w in words))
    if flag.words == ("--spec-type", "mtp"):
        return _became(written, "that was its name before it was released", _MTP)
    if flag.key in ("-fa", "--flash-attn") and not flag.values:
        return _became(written, "it needs a value now", (flag.name, "on"))
    return flag.words, ""


def _became(written: str, cause: str, words: tuple[str, ...]) -> tuple[tuple[str, ...], str]:
    return words, f"{written} became {' '.join(words)}: {cause}."
