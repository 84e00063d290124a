"""Checks, approves and runs a model's tool calls, and puts their results in the next request."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from fitroom.core.cancel import Cancel
from fitroom.core.errors import Cancelled, FitroomError, Fix
from fitroom.net.chat_api.request import CallState, Json, ToolCall

MAX_ROUNDS = 20  # for one answer
MAX_RESULT_CHARS = 40_000
_DENIED = "The user did not allow this call. Do not try it again."
_STOPPED = "The call was stopped before it gave a result."


@dataclass(frozen=True)
class Tool:
    name: str  # the name that the model sees, which is unique among the offered tools
    server: str
    description: str
    parameters: Json
    run: Callable[[dict[str, Any], Cancel], str]  # raises FitroomError

    @property
    def wire(self) -> Json:
        """The tool's definition in the format of OpenAI's API."""
        about = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": about}


@dataclass(frozen=True)
class Tools:
    """The tools that are offered to the model, and the function that approves each call."""

    offered: Sequence[Tool] = ()
    approve: Callable[[ToolCall], bool] = lambda call: False  # it may wait for the user

    def carry_out(self, call: ToolCall, context: int | None, cancel: Cancel) -> Iterator[ToolCall]:
        """Check, approve and run a call, and yield it each time its state changes."""
        try:
            tool = self._named(call.name)
            arguments = parsed_arguments(call)
            call = replace(call, server=tool.server, state=CallState.WAITING)
            yield call
            if not self.approve(call):
                yield replace(call, state=CallState.DENIED, result=_DENIED)
                return
            cancel.check()
            yield replace(call, state=CallState.RUNNING)
            state = CallState.DONE
            result = tool.run(arguments, cancel) or "(No output.)"
        except Cancelled:
            raise
        except FitroomError as error:
            state = CallState.FAILED
            result = error.message
        # One character for each token of the context comes to about a quarter of the context.
        limit = min(MAX_RESULT_CHARS, context or MAX_RESULT_CHARS)
        if len(result) > limit:
            result = f"{result[:limit]}\n[Cut to {limit:,} of its {len(result):,} characters.]"
        yield replace(call, state=state, result=result)

    def _named(self, name: str) -> Tool:
        for tool in self.offered:
            if tool.name == name:
                return tool
        raise FitroomError("no_tool", f"There is no tool called {name}.")


def parsed_arguments(call: ToolCall) -> dict[str, Any]:
    """Return the call's arguments. Raise FitroomError if they are not a JSON object."""
    try:
        return msgspec.json.decode(call.arguments.strip() or "{}", type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        message = f"The arguments are not a JSON object ({error}): {call.arguments[:200]}"
        raise FitroomError("bad_arguments", message) from error


def shown_arguments(call: ToolCall, indent: int = 2) -> str:
    """Format the arguments for the user, exactly as the tool will receive them.

    Characters that would hide or reorder text are escaped.
    """
    try:
        encoded = msgspec.json.encode(parsed_arguments(call))
        text = msgspec.json.format(encoded, indent=indent).decode()
    except FitroomError:
        text = call.arguments
    return "".join(c if c.isprintable() or c == "\n" else f"\\u{ord(c):04x}" for c in text)


def round_messages(content: str, reasoning: str, calls: Sequence[ToolCall]) -> list[Json]:
    """Return the messages of one round: the model's tool calls, then their results."""
    asked = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": _sendable(c)}}
        for c in calls
    ]
    request = {"role": "assistant", "content": content.strip(), "tool_calls": asked}
    if reasoning:
        request["reasoning_content"] = reasoning
    messages: list[Json] = [request]
    for call in calls:
        result = call.result or _STOPPED
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return messages


def _sendable(call: ToolCall) -> str:
    """Return the call's arguments, or an empty object if they are not valid.

    An engine refuses the whole history if the arguments of one call are not JSON.
    """
    try:
        return call.arguments if parsed_arguments(call) else "{}"
    except FitroomError:
        return "{}"


def too_many_rounds() -> FitroomError:
    message = f"The model has called tools {MAX_ROUNDS} times in a row, so it was stopped."
    return FitroomError("too_many_rounds", message, Fix.RETRY)
