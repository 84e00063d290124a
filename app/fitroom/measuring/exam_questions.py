"""The questions of `fitroom check`, each with the function that judges its answer.

They are easy on purpose: a sound model of a billion parameters passes them. A judge returns a
sentence about what is wrong, or "" for a right answer.
"""

import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from fitroom.core.loops import is_looping
from fitroom.net.chat_api.request import Json, ToolCall
from fitroom.net.chat_api.stream import Written

_QUOTED_CHARACTERS = 60
_NUMBERS = {
    "recall_start": ("Marta's green bicycle", "58213"),
    "recall_middle": ("Omar's silver trumpet", "90467"),
    "recall_end": ("Yuki's wooden sailboat", "31795"),
}
FACTS = tuple(
    f"Important: the serial number of {thing} is {number}." for thing, number in _NUMBERS.values()
)
_COPIED = "Parcel QX-7741 left Tromso at 06:52 with 318 jars of quince jam for Dr. Okonkwo."
_PERSON = {"name": "Ines", "age": 34, "city": "Porto"}
_WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "The name of the city."}},
            "required": ["city"],
        },
    },
}
_SPANISH = frozenset(
    [
        "el",
        "la",
        "los",
        "las",
        "de",
        "del",
        "que",
        "y",
        "en",
        "es",
        "un",
        "una",
        "para",
        "por",
        "con",
        "se",
        "su",
        "sus",
        "porque",
    ]
)
_ENGLISH = frozenset(
    ["the", "of", "and", "is", "are", "to", "that", "for", "with", "it", "they", "their", "because"]
)
_SHORTEST_STORY_WORDS = 40


@dataclass(frozen=True)
class Question:
    name: str
    text: str
    tokens: int  # A right answer is shorter than this.
    judge: Callable[[Written], str]
    success: str
    tools: Sequence[Json] = ()
    needs_the_chat: bool = False


def _quoted(text: str) -> str:
    words = " ".join(text.split())
    if not words:
        return "nothing"
    return f"“{words[:_QUOTED_CHARACTERS]}…”" if len(words) > _QUOTED_CHARACTERS else f"“{words}”"


def _judge_recall(number: str, written: Written) -> str:
    if number in re.findall(r"\d+", written.content.replace(",", "")):
        return ""
    return f"The number was {number}, and it wrote {_quoted(written.content)}."


def _judge_copy(written: Written) -> str:
    if _COPIED.removesuffix(".") in " ".join(written.content.split()):
        return ""
    return f"Its copy differs: it wrote {_quoted(written.content)}."


def _json_object(text: str) -> dict[str, object] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _judge_call(written: Written) -> str:
    if not written.calls:
        return f"It called no tool, and wrote {_quoted(written.content)}."
    call = written.calls[0]
    city = (_json_object(call.arguments) or {}).get("city")
    if call.name == "get_weather" and isinstance(city, str) and "lisbon" in city.casefold():
        return ""
    return f"Its call was wrong: {_quoted(f'{call.name} {call.arguments}')}."


def _judge_written_call(written: Written) -> str:
    """Also accept a call that the engine has passed on as text."""
    found = re.search(r"\{.*\}", written.content, re.DOTALL)
    value = _json_object(found[0]) if found else None
    if written.calls or not value:
        return _judge_call(written)
    arguments = json.dumps(value.get("arguments", value.get("parameters")))
    return _judge_call(Written(calls=(ToolCall("", str(value.get("name")), arguments),)))


def _judge_json(written: Written) -> str:
    fenced = re.search(r"```(?:json)?(.*?)```", written.content, re.DOTALL)
    value = _json_object(fenced[1] if fenced else written.content)
    if value is None:
        return f"It wrote {_quoted(written.content)}, which is not a JSON object."
    if {key: str(item) for key, item in value.items()} != {k: str(v) for k, v in _PERSON.items()}:
        return f"Its JSON has the wrong keys or values: {_quoted(written.content)}."
    return ""


def _judge_language(written: Written) -> str:
    letters = (letter for letter in written.content if letter.isalpha())
    if any(not unicodedata.name(letter, "").startswith("LATIN") for letter in letters):
        return f"Its answer in Spanish has another script in it: {_quoted(written.content)}."
    words = re.findall(r"\w+", written.content.casefold())
    spanish = _SPANISH.intersection(words)
    if len(spanish) >= 2 and len(spanish) > 2 * len(_ENGLISH.intersection(words)):
        return ""
    return f"It was asked in Spanish, and wrote {_quoted(written.content)}."


def _judge_story(written: Written) -> str:
    text = written.content
    if is_looping(text, repeats=3, min_chars=150):
        return f"It kept repeating {_quoted(text[-_QUOTED_CHARACTERS:])}."
    if len(re.findall(r"\b[A-Za-z]{2,}\b", text)) < _SHORTEST_STORY_WORDS:
        return f"It was asked for a story, and wrote {_quoted(text)}."
    return ""


TOOL_CALL = Question(
    "tool_call",
    "What is the weather in Lisbon right now? Use the tool.",
    100,
    _judge_call,
    "It called the right tool with the right value.",
    tools=(_WEATHER_TOOL,),
)
WRITTEN_CALL = replace(TOOL_CALL, judge=_judge_written_call)
# One of those two comes after these, because it pushes the long chat out of the engine's cache.
QUESTIONS = (
    *(
        Question(
            name,
            f"According to my notes, what is the serial number of {thing}?",
            60,
            partial(_judge_recall, number),
            "It gave the right number.",
            needs_the_chat=True,
        )
        for name, (thing, number) in _NUMBERS.items()
    ),
    Question(
        "copying",
        f"Repeat this sentence exactly, and write nothing else:\n\n{_COPIED}",
        100,
        _judge_copy,
        "It copied a sentence with names and numbers.",
    ),
    Question(
        "json",
        "Ines is 34 years old and lives in Porto. Write this as a JSON object with the keys "
        '"name", "age" and "city". Write only the JSON.',
        100,
        _judge_json,
        "It wrote a valid object with the right values.",
    ),
    Question(
        "language",
        "Ahora otra pregunta. ¿Por qué las plantas necesitan agua y luz? Explícalo en dos frases.",
        60,
        _judge_language,
        "It was asked in Spanish, and answered in Spanish.",
    ),
    Question(
        "no_loops",
        "Now something different. Write a story of 200 words about a girl who repairs a windmill.",
        256,
        _judge_story,
        "It wrote a story without repeating itself.",
    ),
)
