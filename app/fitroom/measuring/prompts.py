"""Prompts of any length for timing. They vary, because repetitive text overstates MTP's gain."""

import random
from collections.abc import Iterator

# Prose and code take turns: MTP's guesses are accepted far more often on code.
REQUESTS = (
    "Write a long story about a lighthouse keeper who finds a map in a bottle.",
    "Write a complete Python module with an LRU cache class, with type hints and unit tests.",
    "Explain at length how rivers shape valleys, and what happens when a dam is built.",
    "Write a long C program that parses CSV files with quoted fields and prints column totals.",
    "Write a long letter that persuades a town council to keep its library open on Sundays.",
    "Write a JavaScript class for a priority queue, then use it in a complete path finder.",
)
# These are never timed, so that the expert cache is not warmed with the answers that measure it.
WARMING_REQUESTS = (
    "Describe at length a day in a busy market town, and the people who work there.",
    "Write a complete Go program that serves a to-do list over HTTP.",
)
# Two launches are compared on this. It is not repetitive, because a model that merely copies hides
# its faults.
COMPARED_TEXT = (
    "When the old ferry was finally taken out of service, the people on the island had to decide "
    "what should replace it. Some wanted a bridge, although the engineers warned that the sea bed "
    "was soft and the winter winds were strong. Others said that a bridge would bring too many "
    "cars, and that visitors came precisely because the place was hard to reach. The council held "
    "three meetings in the school hall, and each lasted longer than the one before. In the end a "
    "retired teacher stood up and asked a simple question: how many people actually crossed the "
    "water on an ordinary day, and why? Nobody knew. So for a whole year her former pupils counted "
    "the passengers, noted what they carried, and asked them where they were going. The answers "
    "surprised everyone. Most journeys were made to see a doctor, to collect a parcel or to sign a "
    "paper at the bank, and almost all of them could have been avoided."
)
_WORDS = {
    "who": "the ferryman/a young surveyor/her neighbour/the night nurse/an old printer/the judge/"
    "a travelling cook/the station master/his apprentice/a beekeeper/the harbour pilot",
    "did": "repaired/described/borrowed/measured/painted/forgot/ordered/questioned/carried/sold",
    "what": "a copper kettle/the north gate/several ledgers/an orchard wall/the weekly timetable/"
    "a crate of lemons/the broken telescope/two winter coats/a bridge of planks/the last lantern",
    "when": "before dawn/during the flood/after the harvest/on market day/in late November/"
    "while the bells rang/without much hope/for a small fee/as the tide turned/once again",
    "name": "total/index/buffer/offset/record/cursor/limit/weight/queue/parent/score/margin",
    "verb": "merge/scan/load/rank/split/count/encode/filter/resize/flush",
}
_SENTENCES = (
    "{when}, {who} {did} {what}.",
    "{who} {did} {what} {when}, and nobody asked why.",
    "it is said that {who} {did} {what} {number} times.",
    "why {who} {did} {what} {when} was never written down.",
)
_FUNCTIONS = (
    "def {verb}_{name}(rows):\n    return [row.{name} for row in rows if row.size > {number}]",
    "int {verb}_{name}(int *v, int n) {{\n  int s = {number};\n  while (n--) s ^= v[n];\n"
    "  return s;\n}}",
    "const {verb} = (items) => items.map((item) => item.{name} * {number}).filter(Boolean);",
    "SELECT {name}, COUNT(*) FROM {verb}_log WHERE age < {number} GROUP BY {name};",
)
_PYTHON = (
    '''def {verb}_{name}(rows, limit={number}):
    """Keep the rows in which {who} {did} {what}."""
    kept = [row for row in rows if row.{name} < limit]
    return sorted(kept, key=lambda row: row.{name})''',
    """def {verb}_each_{name}(path):
    # Written {when}, after {who} {did} {what}.
    with open(path, encoding="utf-8") as file:
        for line in file:
            yield len(line.split()) * {number}""",
    """def {name}_after_{verb}(table, key):
    if key not in table:
        raise KeyError("{who} {did} {what}")
    return table[key] + {number}""",
)
_EDIT = "Rename `limit` to `most` in this file. Answer with the whole file, and nothing else."


def _fill(rng: random.Random, templates: tuple[str, ...]) -> str:
    words = {slot: rng.choice(options.split("/")) for slot, options in _WORDS.items()}
    return rng.choice(templates).format(**words, number=rng.randrange(2, 500))


def _paragraphs(seed: int) -> Iterator[str]:
    rng = random.Random(seed)
    while True:
        yield " ".join(_fill(rng, _SENTENCES).capitalize() for _ in range(3))
        yield _fill(rng, _FUNCTIONS)


def code_edit(number: int, characters: int) -> str:
    """Return a prompt that asks for a small edit to a file, which is an agent's usual work.

    The answer mostly copies the prompt, which n-gram drafting can use.
    """
    rng = random.Random(number)
    source = _fill(rng, _PYTHON[:1])
    while True:
        longer = f"{source}\n\n\n{_fill(rng, _PYTHON)}"
        if len(longer) >= characters - len(_EDIT):
            break
        source = longer
    return f"```python\n{source}\n```\n\n{_EDIT}"


def filler(characters: int, seed: int) -> str:
    """Return mixed prose and code. With one seed, a longer text starts with a shorter one."""
    parts = []
    length = 0
    paragraphs = _paragraphs(seed)
    while length < characters:
        parts.append(next(paragraphs) + "\n\n")
        length += len(parts[-1])
    return "".join(parts)[: max(characters, 0)]


def prompt(number: int, characters: int) -> str:
    """Return the prompt of one run: notes that pad it to about this length, then a request."""
    request = REQUESTS[number % len(REQUESTS)]
    lead = "\n\nSet those notes aside. "
    notes = filler(characters - len(lead) - len(request), seed=number + 1)
    return notes + lead + request if notes else request
