"""One server with the real engine and the official SDKs: names, and the fields of a request."""

import codecs
import json
import shutil
import time
from contextlib import closing
from typing import Literal
from unittest.mock import patch

import anthropic
import openai
import pytest
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_message_create_params
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from pydantic import BaseModel

from fitroom.client.client import Client
from fitroom.core.task import Task
from fitroom.launch.server_settings import add_alias
from fitroom.service.proxy import fields, repairs, replies
from fitroom.storage.workspace import Workspace
from tests.fixtures.gateway import (
    ALPHA,
    BETA,
    EMBEDDER,
    HELLO,
    call,
    fill_library,
    listen,
    loaded,
    send,
)
from tests.fixtures.serving import until
from tests.rig import standin
from tests.rig.encoder import WIDTH

WEATHER = [{"role": "user", "content": "How is the weather?"}]
CONTEXT = 1024
TOOL = "get__weather"
CITY = {"type": "object", "properties": {"input": {"type": "string"}}}
ROUTES = {
    "/v1/chat/completions": fields.CHAT,
    "/v1/completions": fields.COMPLETIONS,
    "/v1/responses": fields.RESPONSES,
    "/v1/messages": fields.MESSAGES,
}


class Verdict(BaseModel):
    word: Literal["yes"]


def write_caller(path):
    """Write a small stand-in whose tool call fits a namespace's tool and one that takes text."""
    script = list(standin.TOOL_CALL)
    script[2:4] = [f"\n<function={TOOL}>\n", "<parameter=input>\nParis\n</parameter>\n"]
    shape = standin.Shape(4, 256, 1, 1, 2, 2, 256, vocab=1024)
    with patch.object(standin, "TOOL_CALL", script):
        rows = standin.tensors(shape, False, standin.Quant.Q8_0, standin.Quant.Q4_K)
        standin.write_model(path, shape, False, rows, accept=1)
    return path


@pytest.fixture(scope="module")
def served(tmp_path_factory, llama_server):
    workspace = Workspace(tmp_path_factory.mktemp("dialects"))
    fill_library(workspace, write_caller(tmp_path_factory.mktemp("model") / "caller.gguf"))
    with closing(Client(workspace)) as client, pytest.MonkeyPatch.context() as environment:
        for name in ("HOME", "USERPROFILE"):  # Or the library would have the developer's models.
            environment.setenv(name, str(workspace.home / "user"))
        assert send(listen(client, llama_server, context=CONTEXT), model=ALPHA).ok
        yield client


@pytest.fixture
def endpoint(served):
    return served.status.value.endpoint


@pytest.fixture
def gpt(endpoint):
    with openai.OpenAI(base_url=endpoint.api_url, api_key=endpoint.api_key) as client:
        yield client


@pytest.fixture
def claude(endpoint):
    with anthropic.Anthropic(base_url=endpoint.url, api_key=endpoint.api_key) as client:
        yield client


def tokens_in(endpoint, route, **body):
    """Return the prompt's length. The stand-in has a token for each byte."""
    counter = "count_tokens" if route == "/v1/messages" else "input_tokens"
    reply = send(endpoint, f"{route}/{counter}", **body)
    assert reply.ok, reply.text
    return reply.json()["input_tokens"]


def user(*content):
    return {"role": "user", "content": list(content)}


# Names.


def test_the_spellings_of_a_model_reach_it(endpoint):
    title = call(endpoint, "GET", f"/v1/models/{BETA}").json()["display_name"]
    for name in ("beta:latest", "beta-Q4_K_M.gguf", "openai/beta:q4_k_m", title):
        assert send(endpoint, model=name).json()["model"] == BETA
    body = (
        codecs.BOM_UTF8 + json.dumps({"model": BETA, "messages": HELLO, "max_tokens": 1}).encode()
    )
    assert call(endpoint, "POST", "/v1/chat/completions", data=body).json()["model"] == BETA
    for name in ("fitroom", "", None, "gpt-4o", "claude-sonnet-4-5", "local-model", "ALPHA"):
        assert send(endpoint, model=name).json()["model"] == ALPHA


def test_any_other_name_is_not_found_until_it_is_an_alias(served, endpoint, gpt, claude):
    with pytest.raises(openai.NotFoundError, match=f"nearest names are: {BETA}") as raised:
        gpt.chat.completions.create(model="betta:q4_k_m", messages=HELLO)
    assert raised.value.code == "model_not_found"
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.messages.create(model="mine", messages=HELLO, max_tokens=1)
    for name in ("beta:q8_0", "../../beta", "gpt-oss-20b"):
        assert send(endpoint, model=name).status_code == 404
    form = {"model": (None, "mine"), "file": b"sound"}
    assert call(endpoint, "POST", "/v1/audio/transcriptions", files=form).status_code == 404
    assert send(endpoint, model=5).status_code == 400
    add_alias(served.workspace, "Mine", "beta")
    assert send(endpoint, model="mine").json()["model"] == BETA


def test_a_file_is_found_as_soon_as_it_comes_and_missed_as_soon_as_it_goes(served, endpoint, tiny):
    route = "/v1/models/delta:q4_k_m"
    assert call(endpoint, "GET", route).status_code == 404
    path = shutil.copy(tiny, served.workspace.models_folder() / "Delta-Q4_K_M.gguf")
    assert call(endpoint, "GET", route).json()["id"] == "delta:q4_k_m"
    path.unlink()
    reply = send(endpoint, model="delta:q4_k_m")
    assert reply.status_code == 404 and "no longer" in reply.text


def test_embeddings_take_text_and_give_whole_vectors(endpoint, gpt):
    reply = gpt.embeddings.create(model="text-embedding-3-small", input="a", dimensions=WIDTH)
    assert (reply.model, len(reply.data[0].embedding)) == (EMBEDDER, WIDTH)
    with pytest.raises(openai.BadRequestError, match=f"`dimensions`.*{WIDTH}"):
        gpt.embeddings.create(model=EMBEDDER, input="a", dimensions=4)
    for tokens in ([5, 6], [[5, 6]]):
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            gpt.embeddings.create(model=EMBEDDER, input=tokens)
    assert send(endpoint, "/embedding", model=EMBEDDER, content=[5, 6]).ok


# Fields.


@pytest.mark.parametrize(
    ("dialect", "params"),
    [
        (fields.CHAT, chat_create_params.CompletionCreateParamsStreaming),
        (fields.COMPLETIONS, completion_create_params.CompletionCreateParamsStreaming),
        (fields.RESPONSES, response_create_params.ResponseCreateParamsStreaming),
        (fields.EMBEDDINGS, embedding_create_params.EmbeddingCreateParams),
        (fields.MESSAGES, message_create_params.MessageCreateParamsStreaming),
        (fields.MESSAGES, beta_message_create_params.MessageCreateParamsStreaming),
    ],
)
def test_every_field_of_the_sdks_is_in_one_list(dialect, params):
    listed = [*dialect.honoured, *dialect.translated, *dialect.ignored, *dialect.refused]
    assert len(listed) == len(set(listed))
    assert "model" in params.__annotations__
    assert params.__annotations__.keys() - set(listed) == set()


@pytest.mark.parametrize("route", ROUTES)
def test_a_refused_field_is_named(endpoint, route):
    usual = {"/v1/completions": {"prompt": "a"}, "/v1/responses": {"input": "a"}}.get(route, {})
    for name in ROUTES[route].refused:
        reply = send(endpoint, route, **usual | {name: 2})
        assert reply.status_code == 400 and f"`{name}`" in reply.json()["error"]["message"]
    unset = dict.fromkeys(ROUTES[route].refused)
    assert send(endpoint, route, **unset | usual, max_output_tokens=1).ok


PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf"}}
STORED_IMAGE = {"type": "image", "source": {"type": "file", "file_id": "a"}}


@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        ("chat/completions", {"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "custom"),
        ("chat/completions", {"messages": [user({"type": "file", "file": {}})]}, "`file`"),
        ("chat/completions", {"model": "gpt-4o", "logit_bias": {"5": 9}}, "`logit_bias`"),
        ("chat/completions", {"web_search_options": {}}, "`web_search_options`"),
        ("chat/completions", {"tool_choice": {"name": "a"}}, "`type`"),
        ("chat/completions", {"n": 2}, "'n'"),
        ("completions", {"model": "davinci-002", "prompt": [5]}, "`prompt`"),
        ("responses", {"input": "a", "tools": [{"type": "web_search"}]}, "web_search"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ("responses", {"input": "a", "include": ["message.output_text.logprobs"]}, "`include`"),
        ("messages", {"messages": [user(PDF)]}, "`document`"),
        ("messages", {"messages": [user({"type": "tool_result", "content": [PDF]})]}, "`document`"),
        ("messages", {"messages": [user(STORED_IMAGE)]}, "`image`"),
        ("messages", {"messages": [user({"type": "container_upload"})]}, "container_upload"),
        ("messages", {"tools": [{"type": "web_search_20250305", "name": "a"}]}, "web_search"),
        ("messages", {"tool_choice": {"type": "tool", "name": "absent"}}, "absent"),
    ],
)
def test_what_would_be_dropped_is_refused(endpoint, route, body, named):
    reply = send(endpoint, f"/v1/{route}", **body)
    assert reply.status_code == 400 and named in reply.json()["error"]["message"]


def test_responses_keep_to_a_schema(gpt):
    request = {"model": ALPHA, "input": "Hello", "text_format": Verdict}
    assert gpt.responses.parse(**request).output_parsed == Verdict(word="yes")
    with gpt.responses.stream(**request) as stream:
        assert stream.get_final_response().output_parsed == Verdict(word="yes")


def test_messages_keep_to_a_schema(claude):
    use = {"type": "tool_use", "id": "a", "name": TOOL, "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "Sunny"}
    history = [*HELLO, {"role": "assistant", "content": [use]}, user(result)]
    request = {"model": ALPHA, "messages": history, "system": "Be brief.", "max_tokens": 200}
    whole = claude.messages.parse(**request, output_format=Verdict)
    with claude.messages.stream(**request, output_format=Verdict) as stream:
        streamed = stream.get_final_message()
    del request["max_tokens"]
    for message in (whole, streamed):
        assert (message.parsed_output, message.stop_reason) == (Verdict(word="yes"), "end_turn")
        read = message.usage.input_tokens + message.usage.cache_read_input_tokens
        assert read == claude.messages.count_tokens(**request).input_tokens


def test_a_schema_never_silences_a_tool(gpt, claude):
    function = {"name": TOOL, "parameters": CITY}
    request = {"model": ALPHA, "messages": WEATHER, "max_tokens": 200}
    chat = request | {"tools": [{"type": "function", "function": function}]}
    chat["response_format"] = {"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}}
    with pytest.raises(openai.BadRequestError, match=r"`response_format`.*tools"):
        gpt.chat.completions.create(**chat)
    assert gpt.chat.completions.create(**chat, tool_choice="required").choices[0].message.tool_calls
    message = request | {"tools": [{"name": TOOL, "input_schema": CITY}], "output_format": Verdict}
    with pytest.raises(anthropic.BadRequestError, match=r"`output_config.format`.*tools"):
        claude.messages.parse(**message)
    assert claude.messages.parse(**message, tool_choice={"type": "any"}).stop_reason == "tool_use"


def test_a_response_that_was_cut_says_so(gpt):
    request = {"model": ALPHA, "input": "Hello", "max_output_tokens": 8}
    cut = gpt.responses.create(**request)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    last = list(gpt.responses.create(**request, stream=True))[-1]
    assert (last.type, last.response.status) == ("response.incomplete", "incomplete")
    assert gpt.responses.create(model=ALPHA, input="a" * (CONTEXT - 30)).status == "incomplete"


def test_a_tool_in_a_namespace_is_called_and_answered(endpoint, gpt):
    function = {"type": "function", "name": "weather", "parameters": CITY, "description": "d" * 99}
    tools = [{"type": "namespace", "name": "get", "description": "", "tools": [function]}]
    without = tokens_in(endpoint, "/v1/responses", input=HELLO)
    assert tokens_in(endpoint, "/v1/responses", input=HELLO, tools=tools) > without + 99
    request = {"model": ALPHA, "tools": tools, "max_output_tokens": 90}
    with gpt.responses.stream(input=WEATHER, **request) as stream:
        called = stream.get_final_response().output[-1]
    assert (called.type, called.namespace, called.name) == ("function_call", "get", "weather")
    earlier = called.to_dict(exclude_unset=True)
    result = {"type": "function_call_output", "call_id": called.call_id, "output": "Sunny"}
    flat = earlier | {"name": TOOL, "namespace": None}
    sizes = {
        tokens_in(endpoint, "/v1/responses", input=[*HELLO, x, result]) for x in (earlier, flat)
    }
    assert len(sizes) == 1


def test_a_tool_that_takes_text_is_called_with_text(gpt):
    tools = [{"type": "custom", "name": TOOL}]
    events = list(gpt.responses.create(model=ALPHA, input=WEATHER, tools=tools, stream=True))
    assert not any("function_call" in event.type for event in events)
    called = events[-1].response.output[-1]
    assert (called.type, called.name) == ("custom_tool_call", TOOL)
    assert called.input == "Paris"
    result = {"type": "custom_tool_call_output", "call_id": called.call_id, "output": "Sunny"}
    hosted_thought = {"type": "reasoning", "summary": [], "encrypted_content": "a"}
    history = [*WEATHER, hosted_thought, called, result, {"role": "assistant", "content": "Sun."}]
    answer = gpt.responses.create(model=ALPHA, input=history + HELLO, max_output_tokens=8)
    assert answer.output_text.startswith("Counting:")


def test_tools_are_refused_where_the_template_would_drop_them(served, endpoint):
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    with patch.object(standin, "TEMPLATE", template):
        path = write_caller(served.workspace.models_folder() / "Plain-Q4_K_M.gguf")
    function = {"name": TOOL, "parameters": CITY}
    chat_tools = [{"type": "function", "function": function}]
    for route, body in {
        "/v1/chat/completions": {"tools": chat_tools},
        "/v1/responses": {"input": "Hello", "tools": [{"type": "function", **function}]},
        "/v1/messages": {"tools": [{"name": TOOL, "input_schema": CITY}]},
    }.items():
        reply = send(endpoint, route, model="plain", **body)
        assert reply.status_code == 400 and "no place for tools" in reply.text
    assert send(endpoint, model="plain", tools=chat_tools, tool_choice="none").ok
    served.unload(loaded(served)["plain:q4_k_m"], Task())
    path.unlink()


def test_a_chosen_tool_is_the_only_one_offered(endpoint):
    functions = [{"name": name, "parameters": CITY} for name in ("first", "second")]
    for route, tools, choice in (
        (
            "/v1/chat/completions",
            [{"type": "function", "function": each} for each in functions],
            {"type": "function", "function": {"name": "second"}},
        ),
        (
            "/v1/responses",
            [{"type": "function", "description": "d"} | each for each in functions],
            {"type": "function", "name": "second"},
        ),
        (
            "/v1/messages",
            [{"name": each["name"], "input_schema": CITY} for each in functions],
            {"type": "tool", "name": "second"},
        ),
    ):
        history = {"input" if route == "/v1/responses" else "messages": HELLO}
        chosen = tokens_in(endpoint, route, **history, tools=tools, tool_choice=choice)
        alone = tokens_in(endpoint, route, **history, tools=tools[1:], tool_choice=choice)
        assert chosen == alone < tokens_in(endpoint, route, **history, tools=tools)


def test_documents_and_search_results_reach_the_model(endpoint):
    text = {"type": "text", "text": "a" * 300}
    plain = {"type": "text", "media_type": "text/plain", "data": text["text"]}
    for block in (
        {"type": "document", "source": plain},
        {"type": "document", "source": {"type": "content", "content": [text]}},
        {"type": "search_result", "title": "b", "source": "c", "content": [text]},
        {"type": "tool_result", "content": [{"type": "document", "source": plain}]},
    ):
        assert tokens_in(endpoint, "/v1/messages", messages=[user(block)]) > 300


def test_anthropics_switches_are_honoured(claude):
    request = {"model": ALPHA, "messages": WEATHER, "max_tokens": 20}
    plain = claude.messages.create(**request, thinking={"type": "disabled"})
    assert [block.type for block in plain.content] == ["text"]
    tools = [{"name": TOOL, "input_schema": CITY}]
    for choice, reason in (("auto", "tool_use"), ("none", "max_tokens")):
        reply = claude.messages.create(**request, tools=tools, tool_choice={"type": choice})
        assert reply.stop_reason == reason
    assert claude.messages.create(**request, stop_sequences=[" w3"]).stop_reason == "stop_sequence"
    with claude.messages.stream(**request, stop_sequences=[" w3"]) as stream:
        assert stream.get_final_message().stop_reason == "stop_sequence"


def test_later_tool_calls_are_held_back_where_only_one_is_allowed():
    calls = [{"type": "tool_use", "name": name} for name in "ab"]
    reply = {"content": list(calls)}
    replies.Messages(one_call_only=True).whole(reply)
    assert reply["content"] == calls[:1]
    events = [
        {"type": "a", "index": index, "content_block": block} for index, block in enumerate(calls)
    ]
    text = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
    stream = replies.CorrectedStream(replies.Messages(one_call_only=True))
    passed = b"".join(stream.feed(bytes([byte])) for byte in text)
    assert json.loads(passed.removeprefix(b"event: a\ndata: ")) == events[0]


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_give_probabilities_in_their_own_form(gpt):
    choice = gpt.completions.create(model=ALPHA, prompt="a", max_tokens=2, logprobs=0).choices[0]
    assert choice.logprobs.tokens == ["Counting:", " w1"]
    assert choice.logprobs.text_offset == [0, 9] and len(choice.logprobs.token_logprobs) == 2


def test_llama_cpps_own_fields_pass(endpoint):
    reply = send(endpoint, chat_template_kwargs={"enable_thinking": False}, grammar='root ::= "z"')
    assert reply.json()["choices"][0]["message"]["content"] == "z"


# Histories.


def chat_call(*ids):
    function = {"name": "f", "arguments": "{}"}
    calls = [{"id": each, "type": "function", "function": function} for each in ids]
    return {"role": "assistant", "tool_calls": calls}


def chat_result(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": f"RESULT-{call_id}"}


def test_results_follow_their_calls_in_the_prompt(endpoint):
    def prompt(*history):
        reply = send(endpoint, messages=list(history), max_tokens=1, verbose=True)
        return reply.json()["__verbose"]["prompt"]

    calls = chat_call("a", "b")
    ordered = prompt(*HELLO, calls, chat_result("a"), chat_result("b"), *WEATHER)
    assert prompt(*HELLO, calls, chat_result("b"), *WEATHER, chat_result("a")) == ordered
    assert "no longer in this history" in prompt(*HELLO, calls, chat_result("b"))
    orphan = prompt(chat_result("a"), *HELLO)
    assert "RESULT-a" in orphan and "<tool_response>" not in orphan


def test_results_follow_their_calls_in_the_other_dialects(endpoint):
    uses = [{"type": "tool_use", "id": each, "name": "f", "input": {}} for each in "ab"]
    blocks = [{"type": "tool_result", "tool_use_id": each, "content": each} for each in "ab"]
    turn = {"role": "assistant", "content": uses}
    calls = [{"type": "function_call", "call_id": x, "name": "f", "arguments": "{}"} for x in "ab"]
    outputs = [{"type": "function_call_output", "call_id": each, "output": each} for each in "ab"]
    for route, key, given, mended in (
        ("/v1/messages", "messages", [turn, user(*blocks[::-1])], [turn, user(*blocks)]),
        ("/v1/responses", "input", calls + outputs[::-1], calls + outputs),
    ):
        body = {key: HELLO + given}
        repairs.put_results_after_calls(body)
        assert body[key] == HELLO + mended
        # Without its calls a result is the user's text, which is longer than a bare result.
        trimmed = tokens_in(endpoint, route, **{key: HELLO + given[-1:]})
        assert trimmed > tokens_in(endpoint, route, **{key: HELLO}) + 30


def test_an_overflow_is_reported_in_the_words_that_agents_look_for(gpt, claude):
    long = [{"role": "user", "content": "a" * 3000}]
    with pytest.raises(openai.BadRequestError, match="maximum context length is 1024") as raised:
        gpt.chat.completions.create(model=ALPHA, messages=long)
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(
        anthropic.BadRequestError, match=r"too long: \d+ tokens > 1024.*exceeds the"
    ):
        claude.messages.create(model=ALPHA, messages=long, max_tokens=1)
    last = list(gpt.responses.create(model=ALPHA, input=long, stream=True))[-1]
    assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")


def test_codex_is_told_to_compact_but_not_twice_in_a_row(gpt):
    def ending(kind, length):
        metadata = json.dumps({"request_kind": kind, "turn_id": "a"})
        events = gpt.responses.create(
            model=ALPHA,
            input="a" * length,
            max_output_tokens=1,
            stream=True,
            extra_headers={"X-Codex-Turn-Metadata": metadata},
        )
        return list(events)[-1].response

    told = ending("turn", 3000)
    assert told.end_turn is False and told.usage.total_tokens > told.usage.input_tokens > 3000
    assert ending("compaction", 3000).error.code == "context_length_exceeded"
    assert ending("compaction", 1).output
    assert ending("turn", 3000).error.code == "context_length_exceeded"
    assert ending("turn", 1).output
    assert ending("turn", 3000).end_turn is False


def test_counting_tokens_is_not_in_the_list_of_requests(served, endpoint):
    began_at = time.time()
    assert tokens_in(endpoint, "/v1/messages", messages=HELLO)
    assert send(endpoint, "/tokenize", content="a").ok
    assert send(endpoint, "/completion", prompt="a", n_predict=1).ok
    until(lambda: served.status.value.recent[0].route == "/completion")
    assert [each.route for each in served.status.value.recent if each.at > began_at] == [
        "/completion"
    ]
