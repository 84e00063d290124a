"""Finds llama-server's flags in a presets file, a llama-swap entry or a Compose service."""

import configparser
import re
import shlex
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from fitroom.core.errors import FitroomError
from fitroom.engines.llama_cpp.flag_names import flag_of_key, flags_for
from fitroom.launch.shell import mark_variables
from fitroom.tuning.profiles.pasted_command import WITH_FLAGS, FoundFlags, flags_in_commands
from fitroom.tuning.profiles.variables import Variables

_SHARED_SECTION = "*"
_YAML_KEY = re.compile(r"""\s*("[^"]*"|'[^']*'|[\w./:-]+):(\s|$)""")
_READ_KEYS = ("cmd", "command", "entrypoint", "env", "environment", "macros")
_MAX_DEPTH = 4


def is_presets(text: str) -> bool:
    """Return whether the text looks like llama-server's INI file of presets."""
    has_section = re.search(r"(?m)^[ \t]*\[.+\][ \t]*([;#].*)?$", text)
    keys = re.findall(r"(?m)^[ \t]*([\w-]+)[ \t]*=", text)
    runs_engine = WITH_FLAGS.search(text) or re.search(r"(?m)^[ \t]*ExecStart", text)
    return not runs_engine and any(flag_of_key(k) for k in keys if has_section or k.islower())


def flags_in_presets(text: str, model_name: str) -> FoundFlags:
    """Read the flags of the shared section, and of the section that names the model."""
    parser = configparser.ConfigParser(
        delimiters=("=",), inline_comment_prefixes=(";", "#"), strict=False, interpolation=None
    )
    parser.optionxform = str  # type: ignore[assignment, method-assign]  # -C is not -c
    found = FoundFlags()
    lines = [f"[{_SHARED_SECTION}]"]
    for line in map(str.strip, text.splitlines()):  # indented, it would continue a value
        if re.match(r"\[.+\]|[;#]|[\w-]+\s*=", line):
            lines.append(line)
        else:
            found.skip(line.split())
    parser.read_string("\n".join(lines))
    sections = {name: dict(parser[name]) for name in parser.sections()}
    settings = sections.pop(_SHARED_SECTION)
    settings.pop("version", None)  # of the file's format
    texts = {name: " ".join(section.values()) for name, section in sections.items()}
    own = sections[_choose(texts, model_name, found)] if sections else {}
    for key, value in (*settings.items(), *own.items()):
        name = flag_of_key(key)
        if name:
            found.flags += flags_for(name, re.sub(r"""^(["'])(.*)\1$""", r"\2", value))
        else:
            found.notes.append(f"The key {key} was left out: it sets no flag.")
    return found


def is_yaml(text: str) -> bool:
    """Return whether the text looks like a llama-swap entry or a Compose service."""
    return bool(re.search(r"(?m)^[ \t]*(cmd|command|environment|LLAMA_ARG_\w+):(\s|$)", text))


def flags_in_yaml(text: str, model_name: str) -> FoundFlags:
    """Read the flags in the command and environment of the entry that names the model."""
    found = FoundFlags()
    variables = Variables()
    document = _load_yaml(text, found)
    entries = dict(_entries("", document, set())) or {"": {"environment": document}}
    texts = {name: _text_of(entry) for name, entry in entries.items()}
    ours = {name: t for name, t in texts.items() if re.search(r"(?i)(?<!o)llama|gguf", t)}
    entry = entries[_choose(ours or texts, model_name, found, len(entries))]
    macros = (*_pairs(document.get("macros")), *_pairs(entry.get("macros")))
    for name, value in (*macros, *_pairs(entry.get("env")), *_pairs(entry.get("environment"))):
        variables.assign(name, mark_variables(value))
    variables.used |= {name.upper() for name, _ in macros}
    command = " ".join(_command(entry.get(key)) for key in ("entrypoint", "cmd", "command"))
    others = [key[:40] for key in entry if key not in _READ_KEYS]
    if others:
        found.notes.append(
            f"These keys were left out, since they set no flag: {', '.join(others)}."
        )
    return flags_in_commands(command, variables, found)


def _load_yaml(text: str, found: FoundFlags) -> dict[str, Any]:
    import yaml  # type: ignore[import-untyped, unused-ignore]

    lines = text.split("\n")
    first = next(at for at, line in enumerate(lines) if _YAML_KEY.match(line))
    last = max(
        at for at, line in enumerate(lines) if _YAML_KEY.match(line) or line[:1] in tuple(" \t-")
    )
    for line in (*lines[:first], *lines[last + 1 :]):
        found.skip(line.partition("#")[0].split())
    block = textwrap.dedent("\n".join(lines[first : last + 1]).expandtabs(2))
    try:
        document = yaml.load(block, yaml.BaseLoader)  # it makes only text, lists and tables
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)  # the error's own text may quote a secret
        where = f" at line {first + mark.line + 1}" if mark else ""
        message = (
            f"This looks like YAML, but it cannot be read{where}. Check its indents and quotes."
        )
        raise FitroomError("bad_flags", message) from None
    return document if isinstance(document, dict) else {}


def _entries(
    name: str, node: object, seen: set[int], depth: int = 0
) -> Iterator[tuple[str, dict[str, Any]]]:
    if not isinstance(node, dict) or id(node) in seen or depth > _MAX_DEPTH:
        return
    seen.add(id(node))
    if node.keys() & {"cmd", "command", "environment"}:
        yield name, node
    else:
        for key, child in node.items():
            yield from _entries(key, child, seen, depth + 1)


def _texts(node: object) -> list[str]:
    return [item for item in (node if isinstance(node, list) else [node]) if isinstance(item, str)]


def _pairs(node: object) -> list[tuple[str, str]]:
    if isinstance(node, dict):
        return [(name, value.strip()) for name, value in node.items() if isinstance(value, str)]
    parts = (item.partition("=") for item in _texts(node))
    return [(name, value) for name, _, value in parts]


def _text_of(entry: dict[str, Any]) -> str:
    parts = (v if isinstance(v, str) else _pairs(v) for v in entry.values())
    return " ".join(map(str, parts))


def _command(node: object) -> str:
    """Return a YAML command on one line, since a line break there does not end a command."""
    if isinstance(node, str):
        return re.sub(r"(?m)(^|\s)#\s.*$|^[ \t]*#.*$|\\$", "", node).replace("\n", " ")
    is_shell_text = re.compile(r"-[\w-]+( |$|=\$)|\$\{").match
    return " ".join(item if is_shell_text(item) else shlex.quote(item) for item in _texts(node))


def _choose(texts: Mapping[str, str], model_name: str, found: FoundFlags, total: int = 0) -> str:
    """Return the name of the entry that mentions the model, or else of the first entry."""

    def letters(text: str) -> str:
        return re.sub(r"[\W_]", "", text.lower())

    wanted = letters(model_name)
    name = next((n for n in texts if wanted in letters(f"{n} {texts[n]}")), next(iter(texts)))
    total = total or len(texts)
    if total > 1:
        found.notes.append(
            f"There are {total} entries, and “{name[:80]}” was read. For another, paste it alone."
        )
    return name
