"""Turns a llama-server command from a blog into options, and says what it made of each flag."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace

from fitroom.core.engine import Capabilities
from fitroom.core.errors import FitroomError
from fitroom.core.options import OPTIONS, LaunchOptions, without
from fitroom.core.speculation import METHODS
from fitroom.engines.flags import SERVER_FLAGS, Flag, group_flags, words_of
from fitroom.engines.llama_cpp import flag_kinds
from fitroom.engines.llama_cpp.flag_kinds import long_spellings, spellings, value_kinds
from fitroom.engines.llama_cpp.flag_names import flags_for
from fitroom.engines.llama_cpp.raw_flags import OPTION_FLAGS, read_valid_flags
from fitroom.launch.shell import check_size
from fitroom.storage.files import full_path
from fitroom.tuning.profiles import pasted_config
from fitroom.tuning.profiles.pasted_command import FoundFlags, flags_in_commands, variable_name
from fitroom.tuning.profiles.variables import MARKED, SECRET, Variables

_TYPOGRAPHY = str.maketrans("“”„‘’\u00a0\u202f\u3000", '"""\'\'   ', "\u200b\ufeff")
_DASHES = "\u2010-\u2015\u2212\uff0d"
_INVENTED = "no llama.cpp has this flag"
_REMOVED = "llama.cpp has removed this flag"
_MTP = Flag("--spec-type", ("draft-mtp",))
_LEFT_OUT = {
    "the profile belongs to the model that you chose": flag_kinds.OTHER_MODEL,
    "Fitroom runs the server, with its own address, name and keys": (
        *SERVER_FLAGS,
        *spellings("--alias"),
        "--server",
    ),
    "it prints something, and starts no server": flag_kinds.PRINTS,
    "Fitroom places the model itself": (*spellings("--fit"), *spellings("--fit-ctx")),
    f"{_INVENTED}, and the server always speaks OpenAI's protocol": ("--api",),
    "it is for llama-cli, not for a server": ("-p", "--prompt", "-cnv", "-i", "--color"),
}
_REASON_TO_LEAVE = {flag: reason for reason, flags in _LEFT_OUT.items() for flag in flags}
_COMPANION_FILES = (*spellings("--mmproj"), *spellings("--spec-draft-model"))
_RENAMED = {
    **{name: spellings(name)[0] for name in ("--draft-max", "--draft", "--draft-n")},
    "--draft-min": "--spec-draft-n-min",
    "--draft-n-min": "--spec-draft-n-min",
}
_RENAMED_FOR_NGRAM = {
    **{old: new.replace("draft", "ngram-mod") for old, new in _RENAMED.items()},
    "--spec-ngram-size-n": "--spec-ngram-mod-n-match",
}


@dataclass(frozen=True)
class Pasted:
    options: LaunchOptions
    notes: tuple[str, ...]  # one for each thing that was changed or left out


def read_command(text: str, capabilities: Capabilities, model_name: str = "") -> Pasted:
    """Turn pasted text into options, with a note on each flag that was changed or left out.

    `capabilities` belong to the engine that will run it, and flags that it lacks are left out.
    `model_name` chooses among the entries of a file for several models.
    """
    found = _find_flags(text, model_name)
    if not found.flags:
        message = "There is no llama-server command with flags in this text."
        raise FitroomError("bad_flags", message)
    is_ngram = Flag("--spec-type", ("ngram-mod",)) in found.flags
    renamed = _RENAMED_FOR_NGRAM if is_ngram and capabilities.mtp else _RENAMED
    flags: list[Flag] = []
    notes: list[str] = []
    for flag in found.flags:
        try:
            translated = _translated(_checked(flag), renamed, notes)
            _refuse_access_flags(translated)
            flags += translated
        except ValueError as error:
            notes.append(f"{flag.name} was left out: {error}.")
    options, left_out, refused = read_valid_flags(LaunchOptions(raw_flags=words_of(flags)))
    notes += left_out
    notes += (f"{flag.name} was left out: {cause}." for flag, cause in refused)
    options = _with_local_files(options, notes)
    options = _with_local_gpus(options, capabilities, notes)
    options = _with_offered_flags(options, capabilities, notes)
    if found.skipped:
        found.notes.append(f"This text was left out: {', '.join(dict.fromkeys(found.skipped))}.")
    return Pasted(options, tuple(dict.fromkeys((*notes, *found.notes))))


def _find_flags(text: str, model_name: str) -> FoundFlags:
    check_size(text)
    text = re.sub(r"\r\n?", "\n", text).translate(_TYPOGRAPHY)
    text = re.sub(r"(?m)^[ \t]*(```|~~~)[\w-]*[ \t]*$", "", text).replace("```", "\n")
    text = re.sub(rf"(?<!\S)[{_DASHES}](?=\d)", "-", text)
    # Blogs turn both "--" and "-" into a dash. The flag's name will later tell which it was.
    text = re.sub(
        rf"(?<!\S)[{_DASHES}-]+[A-Za-z][\w{_DASHES}-]*",
        lambda word: re.sub(f"[{_DASHES}]", "-", re.sub(f"^-?[{_DASHES}]+-?", "--", word[0])),
        text,
    )
    if pasted_config.is_yaml(text):
        return pasted_config.flags_in_yaml(text, model_name)
    if pasted_config.is_presets(text):
        return pasted_config.flags_in_presets(text, model_name)
    found = flags_in_commands(text, Variables(), FoundFlags())
    if not found.flags:  # a leading # may have been root's prompt, and not a comment
        text = re.sub(r"(?m)^# (?=\S*llama)", "", text)
        return flags_in_commands(text, Variables(), FoundFlags())
    return found


def _checked(flag: Flag) -> Flag:
    """Return the flag with values that the engine will accept.

    Raise ValueError, with the reason, if the flag must be left out.
    """
    kinds = value_kinds(flag.key)
    if flag.key in _REASON_TO_LEAVE:
        raise ValueError(_REASON_TO_LEAVE[flag.key])
    if kinds is None and SECRET.search(flag.key):
        raise ValueError("a profile never holds a secret")
    if flag.key in _COMPANION_FILES:  # a path with an unknown variable counts as a missing file
        return Flag(flag.name, tuple(MARKED.sub(variable_name, text) for text in flag.values))
    unknown = MARKED.search("".join(flag.values))
    if unknown:
        raise ValueError(f"the text does not say what {variable_name(unknown)} is")
    if kinds == () and flag.value and flags_for(flag.key, flag.value) == [flag]:
        raise ValueError("it is either on or off")
    if not kinds or flag.key in OPTION_FLAGS or flag_kinds.grants_access(flag.key):
        return flag
    if len(flag.values) != len(kinds):
        raise ValueError("its value is missing")
    check = {"N": _number, "JSON": _json, "PATH": _path}.get(kinds[0], str)
    if flag.key in flag_kinds.COMMA_LISTS:
        return Flag(flag.name, (",".join(map(check, flag.values[0].split(","))),))
    return Flag(flag.name, tuple(map(check, flag.values)))


def _refuse_access_flags(flags: list[Flag]) -> None:
    """Raise ValueError if a flag gives access to programs, files or other computers.

    A paste comes from a stranger, and is saved without the approval that an import asks for.
    """
    if any(flag_kinds.grants_access(flag.key) for flag in flags):
        raise ValueError(
            "it gives access to programs, files or other computers. If you trust it, add it to "
            "the profile's extra flags"
        )


def _number(text: str) -> str:
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", text, re.ASCII | re.IGNORECASE):
        raise ValueError(f"“{text[:20]}” is not a number")
    return text


def _json(text: str) -> str:
    """Return valid JSON, undoing the ways in which Windows shells escape or double quotes."""
    if re.search(rf'(?i)"[^"]*({SECRET.pattern}|authorization)[^"]*"\s*:\s*\\?"', text):
        raise ValueError("it seems to hold a secret, and a profile never does")
    for candidate in (text, re.sub(r'[\\`^]+"', '"', text), re.sub('"{2,3}', '"', text)):
        with suppress(ValueError, RecursionError):
            json.loads(candidate)
            return candidate
    raise ValueError("its value is not valid JSON")


def _is_local_file(path: str) -> bool:
    # Looking for a file on another computer would send it the user's Windows login.
    is_remote = re.match(r"[\\/]{2}", path)
    return bool(path) and not is_remote and os.path.isfile(full_path(path))  # noqa: PTH113


def _file_name(path: str) -> str:
    return re.split(r"[\\/]", path.partition("?")[0].rstrip("\\/"))[-1]


def _path(text: str) -> str:
    path = re.sub(r":-?[\d.]+$", "", text)  # an adapter's scale
    if not _is_local_file(path):
        raise ValueError(f"{_file_name(path)} is not on this computer")
    return f"{full_path(path)}{text.removeprefix(path)}"


def _translated(flag: Flag, renamed: dict[str, str], notes: list[str]) -> list[Flag]:
    """Return the flags to use for one that is old, invented or meant for another computer."""
    written = " ".join(flag.words)
    value = flag.value or ""

    def became(cause: str, *flags: Flag) -> list[Flag]:
        notes.append(f"{written} became {' '.join(words_of(flags))}: {cause}.")
        return list(flags)

    if flag.key in renamed and value:
        return became(_REMOVED, Flag(renamed[flag.key], (value,)))
    if flag.key == "--mtp" and value in ("off", "false", "0"):
        return became(_INVENTED, Flag("--spec-type", ("none",)))
    if flag.key == "--mtp" and value.isdigit():
        return became(_INVENTED, _MTP, Flag("--spec-draft-n-max", (value,)))
    if flag.key == "--mtp":
        return became(_INVENTED, _MTP)
    if flag.key == "--moe-cpu-offload" and value.isdigit():
        return became(_INVENTED, Flag("--n-cpu-moe", (value,)))
    if flag.key == "--moe-cpu-offload":
        raise ValueError(f"{_INVENTED}. Fitroom keeps in RAM the experts that do not fit the GPU")
    if flag.words == ("--spec-type", "mtp"):
        return became("that was its name before it was released", _MTP)
    if flag.key in (*spellings("--mmproj"), *spellings("--mmproj-url")) and not _is_local_file(
        value
    ):
        notes.append(f"{flag.name} became Images, which loads the model's own projector.")
        return [Flag("--mmproj-auto")]
    if flag.key in spellings("--spec-draft-hf"):
        return [Flag("--spec-draft-model", flag.values)]  # to be left out with its settings
    if flag.key in ("--no-mmap", "--mlock"):
        notes.append(f"{flag.name} became the load mode: current builds refuse the flag.")
    return flags_for(flag.key, value) if value and value_kinds(flag.key) == () else [flag]


def _with_local_files(options: LaunchOptions, notes: list[str]) -> LaunchOptions:
    """Remove a draft model that is not on this computer, with the settings that need it.

    This runs after the flags are read, so that the draft's length does not become MTP's.
    """
    methods = tuple(name for name in options.speculation if METHODS[name].drafts_from != "file")
    if options.draft_model and not _is_local_file(options.draft_model):
        name = _file_name(options.draft_model)
        notes.append(
            f"The draft model {name} was left out with its settings: it is not on this computer."
        )
    elif options.draft_model or methods == options.speculation:
        return options
    else:
        notes.append("--spec-type names a method that needs a draft model, so that was left out.")
    if options.mtp:  # it was the file of an MTP head, and the model may have its own
        return replace(options, draft_model=None, speculation=methods)
    keys = (key for key in OPTIONS if key.startswith("draft_") or key == "mtp_p_min")
    return replace(without(options, keys), speculation=methods)


def _with_local_gpus(
    options: LaunchOptions, capabilities: Capabilities, notes: list[str]
) -> LaunchOptions:
    if capabilities.gpus is None:
        return options
    here = "|".join(("none|CPU.*", *(re.escape(gpu.id) for gpu in capabilities.gpus)))
    for key in ("devices", "draft_devices", "override_tensor"):
        devices = (item.rpartition("=")[2] for item in getattr(options, key))
        missing = [d for d in devices if not (re.fullmatch(here, d) or d.endswith("_Host"))]
        if missing:
            flag = OPTIONS[key].flags[0]
            notes.append(f"{flag} was left out: your engine sees no device {missing[0]}.")
            options = without(options, [key])
    return options


def _with_offered_flags(
    options: LaunchOptions, capabilities: Capabilities, notes: list[str]
) -> LaunchOptions:
    kept: list[Flag] = []
    for flag in group_flags(options.raw_flags):
        names = (flag.key, *(long_spellings(flag.key) if flag.key.startswith("--") else ()))
        if flag.key in OPTION_FLAGS:
            notes.append(f"{flag.name} was left out: Fitroom cannot use “{flag.value}” here.")
            continue
        name = next(filter(capabilities.offers, names), None)
        if name:
            kept.append(Flag(name, flag.values))
        else:
            notes.append(f"{flag.name} was left out: your engine has no such flag.")
    if kept and capabilities.flags is None:
        notes.append("No engine is installed yet, so the extra flags could not be checked.")
    return replace(options, raw_flags=words_of(kept))
