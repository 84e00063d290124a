"""Finds llama-server's flags in a post or a script, among prose and other commands."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from fitroom.engines.flags import SERVER_FLAGS, Flag, group_flags, is_flag, words_of
from fitroom.engines.llama_cpp.flag_kinds import OTHER_MODEL, spellings, value_kinds
from fitroom.engines.llama_cpp.flag_names import flag_of_key, flag_of_variable, flags_for
from fitroom.launch.shell import MARK, split_commands
from fitroom.tuning.profiles.variables import MARKED, SECRET, Variables

_IMAGE = r"llama[.-]cpp\S*:\S+$"
_PROGRAM = re.compile(
    rf"(llama[-_](server|cli)[\w-]*|(?<!\w)llama|(?<=[/\\])(server|main))(\.exe)?$|{_IMAGE}",
    re.IGNORECASE,
)
WITH_FLAGS = re.compile(r"llama(-server|-cli| serve)(\.exe)?[\s\"'\\`^]+--?[a-z]", re.IGNORECASE)
_NAMES_SOMETHING = ("--name", "--target", "--entrypoint", "--network", "--volume", "-v", "-w")
_PROMPT = re.compile(r"(?m)^[ \t]*(PS [^>\n]*>|[A-Za-z]:\\[^\s>]*>|More\?|[$%❯](?= ))")
_INLINE_CODE = re.compile(r"(?<![^\s(])`(-[^`\n]+|[^`\n]*llama[^`\n]* -[^`\n]*[^`\s])`")
_PLAIN_WORD = re.compile(r"\(?[^\W\d_]{1,15}('[a-z]+)?[.,:;!?)]*")
# Anything but a word, a number or a short name such as q8_0 could be a key.
_LIKE_A_KEY = re.compile(r"[^\W_]{16}|\d{8}|(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{6}|://", re.IGNORECASE)
_FULL_STOP = re.compile(r"([a-z\d_.-]*[a-z\d])[.,!…]+")
_MAX_QUOTED_WORDS = 16


@dataclass
class FoundFlags:
    flags: list[Flag] = field(default_factory=list)  # a value may hold a marked, unknown variable
    notes: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # excerpts of the text that gave no flags

    def skip(self, words: Sequence[str]) -> None:
        """Record an excerpt of words that gave no flags, unless they are only punctuation."""
        excerpt = _excerpt(words)
        if re.search(r"[\w…$%]", excerpt):
            self.skipped.append(f"“{excerpt}”")


def flags_in_commands(text: str, variables: Variables, found: FoundFlags) -> FoundFlags:
    """Put the text's flags in `found` and return it.

    Of several commands, the one with the most flags is read.
    """
    commands: list[list[Flag]] = []
    last_word = ""  # the last word of the previous line, if that line held the engine's flags
    for line in _lines(text):
        if _is_assignment_line(line):
            line = variables.take_assignments(line)
        words = list(variables.expand(line))
        start = _start_of_flags(words)
        if start is None and words and value_kinds(last_word) and commands[-1]:
            # The line was wrapped between a flag and its value.
            words.insert(0, commands[-1].pop().name)
            start = 0
        if start is None:
            found.skip(variables.take_assignments(words))
            last_word = ""
            continue
        before = words[: start - 1] if start and _is_program(words, start - 1) else words[:start]
        found.skip(variables.take_assignments(before))
        if start or not last_word:  # otherwise it continues a line that lost its continuation mark
            commands.append([])
        commands[-1] += _flags_of_line(list(variables.expand(words[start:])), found)
        last_word = words[-1] or " "
    commands = [flags for flags in commands if flags]
    taken = max(commands, key=len, default=[])
    if len(commands) > 1:
        number = commands.index(taken) + 1
        found.notes.append(f"There are {len(commands)} commands, and number {number} was read.")
    for flags in commands:
        if flags is not taken:
            found.skip(words_of(flags))
    found.flags = _flags_of_variables(variables, found) + taken
    return found


def _lines(text: str) -> Iterable[list[str]]:
    text = _INLINE_CODE.sub(r"\n\1\n", _PROMPT.sub("", text))
    for words in split_commands(text):
        # A command can be one quoted word of another, as after `bash -c`.
        quoted = [word for word in words if WITH_FLAGS.search(word)]
        if quoted and not re.match(rf"\w+=|set$|{MARK}", words[0]):
            at = words.index(quoted[0])
            inner = split_commands(quoted[0].replace(MARK, ""))
            yield from filter(None, (words[:at], *inner, words[at + 1 :]))
        else:
            yield words


def _is_assignment_line(words: list[str]) -> bool:
    """Return whether a line only sets a variable, whose name must then not be expanded."""
    is_powershell = re.match(f"{MARK}[^{MARK}]*{MARK} ?=", " ".join(words))
    return bool(is_powershell) or words[0].lower() in ("set", "setx")


def _start_of_flags(words: list[str]) -> int | None:
    """Return the index where the engine's flags start, or None if the line does not run it."""
    if not words or {"cmake", "make"} & set(words[:2]):
        return None
    if is_flag(words[0]):
        return 0
    starts = [at + 1 for at in range(len(words)) if _is_program(words, at)]
    before_flag = [at for at in starts if at == len(words) or is_flag(words[at])]
    if starts:
        return (before_flag or starts)[0]
    first = next((at for at, word in enumerate(words) if is_flag(word)), None)
    if first and all(MARK in word for word in words[:first]):
        return first  # the program is in a variable that the text does not set
    models = (at for at, word in enumerate(words[:-1]) if word in OTHER_MODEL)
    return next((at for at in models if "gguf" in words[at + 1].lower()), None)


def _is_program(words: list[str], at: int) -> bool:
    word = words[at].removeprefix("ExecStart=")
    before = words[at - 1] if at else ""
    is_value = before in _NAMES_SOMETHING or value_kinds(before)
    return "=" not in word and bool(re.search(_IMAGE, word) if is_value else _PROGRAM.search(word))


def _flags_of_line(words: list[str], found: FoundFlags) -> list[Flag]:
    """Return each flag with as many values as it takes. Prose ends the line's flags."""
    lead = list(takewhile(lambda word: not is_flag(word), words))
    found.skip([word for word in lead if word != "serve"])
    given = group_flags(_without_full_stops(words[len(lead) :]))
    flags: list[Flag] = []
    while given:
        flag = given.pop(0)
        name = flag_of_key(flag.name) if value_kinds(flag.key) is None else flag.name
        flag = Flag(name or flag.name, flag.values)
        if flag.key in SERVER_FLAGS or flag.key in OTHER_MODEL:
            if not flag.values and given and not flag_of_key(given[0].name):
                given.pop(0)  # a key that starts with a dash
            flags.append(Flag(flag.name, ("",)))
            count = len(flag.values) if SECRET.search(flag.key) or flag.key == "-hft" else 1
        else:
            count = _value_count(flag)
            flags.append(Flag(flag.name, flag.values[:count]))
        surplus = flag.values[count:]
        if _is_sentence(surplus):
            found.skip([*surplus, *words_of(given)])
            break
        found.skip(surplus)
    return flags


def _without_full_stops(words: list[str]) -> Iterable[str]:
    for word in words:
        stopped = _FULL_STOP.fullmatch(word)
        yield stopped[1] if stopped else word


def _value_count(flag: Flag) -> int:
    kinds = value_kinds(flag.key)
    first = "".join(flag.values[:1])
    may_stand_alone = kinds is None or flag.key in spellings("--flash-attn")
    if may_stand_alone and _is_sentence(flag.values) and first not in ("on", "off", "auto"):
        return 0
    if kinds == () and first.lower() in ("true", "false", "on", "off", "0", "1"):
        return 0 if _is_sentence(flag.values) else 1
    return 1 if kinds is None else len(kinds)


def _is_sentence(words: Sequence[str]) -> bool:
    plain = [word for word in words if _PLAIN_WORD.fullmatch(word)]
    return len(plain) > 1 or (bool(plain) and words[0] in ("and", "or", "but", "with"))


def _flags_of_variables(variables: Variables, found: FoundFlags) -> list[Flag]:
    flags = []
    for variable, value in variables.values.items():
        is_for_engine = variable.startswith("LLAMA_ARG_") or variable not in variables.used
        if not is_for_engine:
            continue
        name = flag_of_variable(variable)
        if name:
            flags += flags_for(name, value)
        else:
            found.notes.append(f"The variable {variable} was left out: it sets no flag.")
    return flags


def _excerpt(words: Sequence[str]) -> str:
    """Quote the first words and every flag, without anything that could be a secret."""
    shown = []
    after_secret = False
    for at, word in enumerate(words):
        variable = MARKED.search(word)
        if is_flag(word) and not (after_secret and value_kinds(word) is None):
            shown.append(word.partition("=")[0][:40])
        elif at >= _MAX_QUOTED_WORDS or after_secret or _holds_secret(word):
            shown.append("…")
        elif variable:
            shown.append(variable_name(variable))
        else:
            shown.append("…" if _LIKE_A_KEY.search(word) else word)
        after_secret = after_secret or bool(SECRET.search(word)) or word == "-hft"
    return re.sub("…( …)+", "…", " ".join(shown))[:300]


def _holds_secret(word: str) -> bool:
    return bool(SECRET.search(word)) and not _PLAIN_WORD.fullmatch(word)


def variable_name(marked: re.Match[str]) -> str:
    """Return a marked variable's text, without the parts that could hold a secret.

    Those are a command's arguments and a default value.
    """
    return re.sub(r"(?s)(\s|:[-=]).*(.)", r" …\2", marked[1])[:60]
