"""Changes to a request that the model's template would refuse, or drop a message from. Pure.

Each works on OpenAI's chat and Responses bodies and on Anthropic's, in place, and says whether it
changed anything. Text stays where it stood, so that the engine need not read the prompt again.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

Json = dict[str, Any]
Repair = Callable[[Json], bool]

_INSTRUCTING = ("system", "developer")
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_EFFORT_PLACES = {
    "": "reasoning_effort",
    "chat_template_kwargs": "reasoning_effort",
    "reasoning": "effort",
    "output_config": "effort",
}
_BAD_EFFORT = re.compile(r"reasoning.effort|^:.*effort", re.I)
_BAD_HISTORY = re.compile(
    r"Jinja Exception|No user query|must alternate|System message must|2 or more assistant", re.I
)


def fault_of(error: str) -> str:
    if _BAD_EFFORT.search(error.rpartition("Jinja Exception")[2]):  # past the quoted source
        return "effort"
    return "history" if _BAD_HISTORY.search(error) else ""


def repairs_for(fault: str) -> Iterator[Repair]:
    """What to try, one on top of another, for as long as the engine finds this fault."""
    if fault == "effort":
        yield from _other_efforts()
    elif fault == "history":
        yield from (fold_late_instructions, open_with_user_turn, join_repeated_roles)


def is_late_instruction(role: object, place: int, has_system_prompt: bool) -> bool:
    return role in _INSTRUCTING and (place > 0 or has_system_prompt)


def fold_late_instructions(body: Json) -> bool:
    """Each becomes part of its neighbour, since some templates also insist that roles alternate."""
    history = _history(body)
    kept = list[Json]()
    prompt = next((key for key in ("system", "instructions") if body.get(key) is not None), None)
    opened = False  # the last one kept is an instruction that has become a user's turn
    before = len(history), [message.get("role") for message in history]
    for place, message in enumerate(history):
        role = message.get("role")
        if not is_late_instruction(role, place, prompt is not None):
            if opened and role == "user":
                kept[-1]["content"] = _joined(body, kept[-1]["content"], message["content"])
            else:
                kept.append(message)
            opened = False
        elif not kept and prompt:
            body[prompt] = _joined(body, body[prompt], _text(message["content"]))
        elif kept[-1].get("role") in (*_INSTRUCTING, "user", "tool") or "output" in kept[-1]:
            _append(body, kept[-1], _text(message["content"]))
        else:
            kept.append(message | {"role": "user"})
            opened = True
    history[:] = kept
    return before != (len(kept), [message.get("role") for message in kept])


def open_with_user_turn(body: Json) -> bool:
    """An agent that has shortened its history may have left no question in it."""
    history = _history(body)
    others = (n for n, message in enumerate(history) if message.get("role") not in _INSTRUCTING)
    first = next(others, len(history))
    if first < len(history) and history[first].get("role") == "user":
        return False
    history.insert(first, {"role": "user", "content": "Continue."})
    return True


def join_repeated_roles(body: Json) -> bool:
    history = _history(body)
    kept = list[Json]()
    for message in history:
        role = message.get("role")
        earlier = kept[-1] if kept else {}
        if role in ("user", "assistant") and role == earlier.get("role") and _is_plain(earlier):
            content = _joined(body, earlier["content"], message.get("content") or "")
            kept[-1] = message | {"content": content}
        else:
            kept.append(message)
    changed = len(kept) < len(history)
    history[:] = kept
    return changed


def put_results_after_calls(body: Json) -> bool:
    """Put each tool's result after its call, in the order of the calls.

    A result whose call has been trimmed away becomes the user's text. A call whose result has been
    trimmed away gets one that says so.
    """
    history = _history(body)
    places: dict[object, list[int]] = {}  # Of the calls that have no result yet, by their id.
    for place, turn in enumerate(history):
        for call_id in _call_ids(turn):
            places.setdefault(call_id, []).append(place)
    answers: dict[tuple[int, object], Json] = {}
    orphans: dict[int, list[Json]] = {}
    for place, turn in enumerate(history):
        for result in _results(turn):
            # Some clients use the same ids in every turn, so the nearest earlier call is meant.
            waiting = places.get(_result_id(result))
            if waiting:
                asked_at = max((each for each in waiting if each < place), default=waiting[0])
                waiting.remove(asked_at)
                answers[asked_at, _result_id(result)] = result
            else:
                orphans.setdefault(place, []).append(result)
    kept = list[Json]()
    due = list[Json]()
    for place, turn in enumerate(history):
        if turn.get("type") != "function_call":  # Such calls in a row are one turn.
            kept += _as_turns(due)
            due = []
        kept += _without_results(body, turn, orphans.get(place, []))
        due += [answers.get((place, each)) or _no_result(turn, each) for each in _call_ids(turn)]
    history[:] = kept + _as_turns(due)
    return True


def rename_model(name: str, body: Json) -> bool:
    body["model"] = name
    return True


def _other_efforts() -> Iterator[Repair]:
    """The levels that are nearest to the one asked for, and then none at all."""
    asked: list[int] = []

    def move(distance: int | None, body: Json) -> bool:
        holders = ((body.get(name) if name else body, key) for name, key in _EFFORT_PLACES.items())
        changed = False
        for holder, key in holders:
            if not (isinstance(holder, dict) and key in holder):
                continue
            if not asked and (word := str(holder[key]).lower()) in _EFFORTS:
                asked.append(_EFFORTS.index(word))
            if distance is None:
                del holder[key]
                changed = True
            elif asked and 0 < asked[0] + distance < len(_EFFORTS):
                holder[key] = _EFFORTS[asked[0] + distance]
                changed = True
        return changed

    return (partial(move, distance) for distance in (1, -1, 2, -2, None))


def _history(body: Json) -> list[Json]:
    history = body["messages" if "messages" in body else "input"]
    if not isinstance(history, list):
        raise TypeError
    return history


def _blocks_of(turn: Json, kind: str) -> list[Json]:
    content = turn.get("content")
    return [x for x in content if x.get("type") == kind] if isinstance(content, list) else []


def _call_ids(turn: Json) -> list[str]:
    if turn.get("type") == "function_call":
        return [turn["call_id"]]
    return [call["id"] for call in turn.get("tool_calls") or _blocks_of(turn, "tool_use")]


def _is_result(turn: Json) -> bool:
    return turn.get("role") == "tool" or turn.get("type") == "function_call_output"


def _results(turn: Json) -> list[Json]:
    return [turn] if _is_result(turn) else _blocks_of(turn, "tool_result")


def _result_id(result: Json) -> object:
    return result.get("tool_call_id") or result.get("call_id") or result.get("tool_use_id")


def _no_result(turn: Json, call_id: str) -> Json:
    text = "The result is no longer in this history."
    if turn.get("type") == "function_call":
        return {"type": "function_call_output", "call_id": call_id, "output": text}
    if turn.get("tool_calls"):
        return {"role": "tool", "tool_call_id": call_id, "content": text}
    return {"type": "tool_result", "tool_use_id": call_id, "content": text}


def _as_turns(results: list[Json]) -> list[Json]:
    are_blocks = results and not _is_result(results[0])
    return [{"role": "user", "content": results}] if are_blocks else results


def _without_results(body: Json, turn: Json, orphans: list[Json]) -> list[Json]:
    """Return what is left of a turn when its results have moved, or have become text."""
    results = _results(turn)
    if not results:
        return [turn]
    content: Any = []
    for orphan in orphans:
        text = orphan.get("output") or orphan.get("content") or ""
        content = _joined(body, content, _joined(body, "An earlier tool call returned:", text))
    if not _is_result(turn):
        content += [block for block in turn["content"] if block not in results]
    return [{"role": "user", "content": content}] if content else []


def _is_plain(message: Json) -> bool:
    return message.get("content") is not None and not message.get("tool_calls")


def _text(content: Any) -> str:
    return content if isinstance(content, str) else "\n".join(p.get("text", "") for p in content)


def _append(body: Json, message: Json, text: str) -> None:
    key = "output" if "output" in message else "content"
    content = message.get(key) or ""
    if isinstance(content, list) and content[-1].get("type") == "tool_result":
        _append(body, content[-1], text)  # or the engine would make a second user's turn of it
    else:
        message[key] = _joined(body, content, text)


def _joined(body: Json, first: Any, second: Any) -> Any:
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    kind = "text" if "messages" in body else "input_text"
    lists = ([{"type": kind, "text": c}] if isinstance(c, str) else c for c in (first, second))
    return [part for parts in lists for part in parts]
