"""Rewrites the parts of a request that llama.cpp would ignore or drop into ones that it honours.

What cannot be rewritten is refused by name. This module does no I/O.
"""

import json
from dataclasses import dataclass
from typing import Any

from fitroom.service.proxy.bodies import Outline
from fitroom.service.proxy.errors import FieldRefused
from fitroom.service.proxy.fields import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Dialect
from fitroom.service.proxy.repairs import Json

# The kinds of content, as the outline names them, that the engine takes as they are.
_PLAIN_CHAT = {"text", "image_url", "input_audio", "input_video", "refusal"}
_PLAIN_ITEMS = {"message", "function_call", "function_call_output"}
_PLAIN_PARTS = {"input_text", "input_image", "output_text", "refusal"}
_PLAIN_BLOCKS = {"text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result"}
_NO_FILES = "The engine reads no PDFs or stored files. Send the text, or the pages as images."
_NOT_BOTH = (
    "The engine cannot hold an answer to a format while it may call tools. Leave `tools` out of "
    "this request, or ask for the format as a tool's parameters."
)
_ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


@dataclass(frozen=True)
class ClientTool:
    """A tool as the client knows it, where the engine knows it as a plain function."""

    name: str
    namespace: str | None
    takes_text: bool


def may_need_translation(dialect: Dialect, outline: Outline) -> bool:
    """Most requests need none, and are then never decoded whole."""
    options = outline.options
    chooses_tools = not isinstance(options.get("tool_choice", ""), str)
    if dialect is CHAT:
        has_other_tools = bool(outline.tool_kinds - {"function"})
        has_other_parts = bool(outline.content_kinds - _PLAIN_CHAT)
        has_both = bool(outline.tool_kinds and options.get("response_format"))
        return chooses_tools or has_other_tools or has_other_parts or has_both
    if dialect is COMPLETIONS:
        return options.get("logprobs") == 0
    if dialect is RESPONSES:
        return (
            chooses_tools
            or any(value is None for value in options.values())
            or bool(options.get("text") or options.get("include"))
            or bool(outline.tool_kinds - {"function"})
            or bool(outline.content_kinds - _PLAIN_ITEMS - _PLAIN_PARTS)
        )
    if dialect is MESSAGES:
        return (
            chooses_tools
            or options.get("thinking") == {"type": "disabled"}
            or bool(options.get("output_config"))
            or bool(outline.tool_kinds - {"", "custom"})
            or bool(outline.content_kinds - _PLAIN_BLOCKS)
        )
    return False


def translate(dialect: Dialect, tools: dict[str, ClientTool], body: Json) -> bool:
    """Change the body in place, and note in `tools` each tool that has got another name."""
    try:
        if dialect is CHAT:
            _chat(body)
        elif dialect is COMPLETIONS:
            body["logprobs"] = 1  # At 0 the engine leaves out the chosen token's as well.
        elif dialect is RESPONSES:
            _responses(body, tools)
        elif dialect is MESSAGES:
            _messages(body)
    except (TypeError, AttributeError, LookupError) as error:
        field = str(error.args[0]) if isinstance(error, KeyError) else "request"
        reason = "A tool, a message or an option lacks it, or has the wrong type."
        raise FieldRefused(field, reason) from error
    return True


# OpenAI's chat.


def _chat(body: Json) -> None:
    for tool in body.get("tools") or ():
        if tool["type"] != "function":
            raise _no_such_tool(tool["type"])
    for message in body["messages"]:
        content = message.get("content")
        for part in content if isinstance(content, list) else ():
            if part["type"] == "file":
                raise FieldRefused("file", _NO_FILES)
    choice = body.get("tool_choice")
    if isinstance(choice, dict):
        is_list = choice["type"] == "allowed_tools"
        chosen = choice["allowed_tools"]["tools"] if is_list else [choice]
        _offer_only(body, [_function_name(tool) for tool in chosen])
        body["tool_choice"] = choice["allowed_tools"]["mode"] if is_list else "required"
    _settle_format(body, "response_format")


def _settle_format(body: Json, field: str) -> None:
    """The engine holds an answer to a format or lets it call tools, but never both."""
    wanted = body.get("response_format") or {"type": "text"}
    if wanted["type"] == "text" or not body.get("tools") or body.get("tool_choice") == "none":
        return
    if body.get("tool_choice") != "required":
        raise FieldRefused(field, _NOT_BOTH)
    del body["response_format"]  # The answer is a tool call, to which it does not apply.


def _offer_only(body: Json, names: list[str]) -> None:
    """The engine cannot be told which tool to call, so it is offered no others."""
    offered = {_function_name(tool): tool for tool in body.get("tools") or ()}
    for name in names:
        if name not in offered:
            raise FieldRefused("tool_choice", f"It names {_quoted(name)}, which is not in `tools`.")
    body["tools"] = [offered[name] for name in dict.fromkeys(names)]


def _function_name(tool: Json) -> str:
    return str(tool.get("function", tool).get("name") or tool["type"])


def _no_such_tool(kind: object) -> FieldRefused:
    reason = f"The tool of type {_quoted(kind)} is built into a hosted service. Leave it out."
    if str(kind).startswith("web_search"):
        reason += ' In Codex, set web_search = "disabled".'
    return FieldRefused("tools", reason)


def _quoted(value: object) -> str:
    return "“" + "".join(filter(str.isprintable, str(value)[:80])) + "”"


# OpenAI's Responses. The engine passes a chat's fields through this route.


def _responses(body: Json, tools: dict[str, ClientTool]) -> None:
    for name in [name for name, value in body.items() if value is None]:
        del body[name]
    if "message.output_text.logprobs" in body.get("include", ()):
        raise FieldRefused("include", "Only /v1/chat/completions returns probabilities.")
    wanted = body.get("text", {}).get("format") or {"type": "text"}
    if wanted["type"] == "json_schema":
        schema = {"schema": wanted["schema"]}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    elif wanted["type"] == "json_object":
        body["response_format"] = wanted
    elif wanted["type"] != "text":
        raise FieldRefused("text.format", "Its type must be text, json_object or json_schema.")
    if "tools" in body:
        body["tools"] = _functions(body["tools"], None, tools)
        names = [function["name"] for function in body["tools"]]
        for name in tools:
            if names.count(name) > 1:
                raise FieldRefused("tools", f"Two of them come to the name {_quoted(name)}.")
    if isinstance(body["input"], list):
        body["input"] = [item for item in map(_input_item, body["input"]) if item]
    choice = body.get("tool_choice")
    if isinstance(choice, dict):
        is_list = choice["type"] == "allowed_tools"
        chosen = choice["tools"] if is_list else [choice]
        _offer_only(body, [name for each in chosen for name in _flat_names(each, tools)])
        body["tool_choice"] = choice["mode"] if is_list else "required"
    _settle_format(body, "text.format")


def _functions(given: list[Json], group: Json | None, tools: dict[str, ClientTool]) -> list[Json]:
    """Return the tools as one flat list of functions."""
    functions = []
    namespace = group["name"] if group else None
    for tool in given:
        kind = tool["type"]
        if kind == "namespace" and group is None:
            functions += _functions(tool["tools"], tool, tools)
            continue
        if kind not in ("function", "custom"):
            raise _no_such_tool(kind)
        name = _flat_name(namespace, tool["name"])
        if namespace or kind == "custom":
            tools[name] = ClientTool(tool["name"], namespace, takes_text=kind == "custom")
        texts = [tool.get("description")]
        if group and tool is given[0]:  # Once is enough, and a prompt is short of room.
            texts.insert(0, group.get("description"))
        grammar = (tool.get("format") or {}).get("definition")
        if grammar:
            texts.append(f"The input must follow this grammar:\n{grammar}")
        parameters = _ONE_TEXT if kind == "custom" else tool.get("parameters") or {}
        description = "\n\n".join(filter(None, texts))
        functions.append(
            {"type": "function", "name": name, "description": description, "parameters": parameters}
        )
    return functions


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name.lstrip('_')}" if namespace else name


def _flat_names(choice: Json, tools: dict[str, ClientTool]) -> list[str]:
    if choice["type"] == "namespace":
        return [name for name, tool in tools.items() if tool.namespace == choice["name"]]
    return [_flat_name(choice.get("namespace"), _function_name(choice))]


def _input_item(item: Json) -> Json | None:
    kind = item.get("type") or ("message" if "role" in item else "item_reference")
    if kind == "message":
        for part in item["content"] if isinstance(item["content"], list) else ():
            if part["type"] == "input_file":
                raise FieldRefused("input_file", _NO_FILES)
        return item | {"type": kind}
    if kind == "reasoning":  # Without its text it is a hosted model's, which no other can read.
        return item if item.get("content") else None
    if kind in ("function_call", "custom_tool_call"):
        is_text = kind == "custom_tool_call"
        arguments = json.dumps({"input": item["input"]}) if is_text else item["arguments"]
        name = _flat_name(item.get("namespace"), item["name"])
        return item | {"type": "function_call", "name": name, "arguments": arguments}
    if kind in ("function_call_output", "custom_tool_call_output"):
        return item | {"type": "function_call_output"}
    reason = f"Only a hosted service can read an item of type {_quoted(kind)}. Send its text."
    raise FieldRefused("input", reason)


# Anthropic's messages. The engine passes only `chat_template_kwargs` through this route.


def _messages(body: Json) -> None:
    for tool in body.get("tools") or ():
        if tool.get("type") not in (None, "custom"):
            raise _no_such_tool(tool["type"])
    for message in body["messages"]:
        if isinstance(message.get("content"), list):
            message["content"] = _blocks(message["content"])
    switches: dict[str, Any] = {}
    if (body.get("thinking") or {}).get("type") == "disabled":
        switches["enable_thinking"] = False
    output = body.get("output_config") or {}
    if output.get("effort"):
        switches["reasoning_effort"] = output["effort"]
    if switches:
        body["chat_template_kwargs"] = switches | (body.get("chat_template_kwargs") or {})
    choice = body.get("tool_choice") or {"type": "auto"}
    if choice["type"] == "tool":
        _offer_only(body, [choice["name"]])
    elif choice["type"] == "none":
        body.pop("tools", None)
    if output.get("format") and body.get("tools"):
        if choice["type"] == "auto":
            raise FieldRefused("output_config.format", _NOT_BOTH)
        del output["format"]  # The answer is a tool call, to which it does not apply.


def _blocks(blocks: list[Json]) -> list[Json]:
    return [each for block in blocks for each in _block(block)]


def _block(block: Json) -> list[Json]:
    kind = block["type"]
    if kind == "document":
        return _document(block)
    if kind == "search_result":
        _refuse_citations(block)
        return _tagged(kind, [block["title"], block["source"]], _blocks(block["content"]))
    if kind == "tool_reference":  # The engine is given every tool from the start.
        return [_text(f"The tool {block['tool_name']} is ready to use.\n")]
    if kind == "tool_result":
        content = block.get("content") or []
        content = [_text(content)] if isinstance(content, str) else _blocks(content)
        mark = [_text("Error: ")] if block.get("is_error") else []
        return [block | {"content": mark + content}]
    if kind == "image" and block["source"]["type"] not in ("base64", "url"):
        raise FieldRefused("image", "It keeps no files. Send the image as base64.")
    if kind not in _PLAIN_BLOCKS:
        reason = f"Only a hosted service can read a block of type {_quoted(kind)}. Send its text."
        raise FieldRefused("messages", reason)
    return [block]


def _document(block: Json) -> list[Json]:
    source = block["source"]
    if source["type"] not in ("text", "content"):
        raise FieldRefused("document", _NO_FILES)
    _refuse_citations(block)
    content = source["data" if source["type"] == "text" else "content"]
    inner = [_text(content)] if isinstance(content, str) else _blocks(content)
    return _tagged("document", [block.get("title"), block.get("context")], inner)


def _refuse_citations(block: Json) -> None:
    if (block.get("citations") or {}).get("enabled"):
        raise FieldRefused("citations", "A local model returns none. Ask for quotations in words.")


def _tagged(tag: str, headings: list[str | None], inner: list[Json]) -> list[Json]:
    opening = "".join(f"{line}\n" for line in (f"<{tag}>", *headings) if line)
    return [_text(opening), *inner, _text(f"\n</{tag}>\n")]


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
