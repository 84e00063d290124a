"""The official clients, and the snippets, against one server started for agents."""

import json
import subprocess
import sys
from contextlib import closing

import anthropic
import openai
import pytest
import yaml

from fitroom.agents.setups import Target
from fitroom.agents.snippets import CLIENTS
from fitroom.client.client import Client
from fitroom.core.options import Aim
from fitroom.core.task import Task
from fitroom.engines.llama_cpp.template import corrected
from fitroom.launch.request import Request
from fitroom.launch.server_settings import Overrides
from fitroom.measuring.private_engine import temporary_server
from fitroom.storage.workspace import Workspace
from tests.fixtures.serving import chat, post, prepare_launch, small_options
from tests.fixtures.windows import needs_a_shell

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
LATE_INSTRUCTIONS = [
    {"role": "developer", "content": "FIRST"},
    {"role": "user", "content": "Hello"},
    {"role": "system", "content": "SECOND"},
    {"role": "developer", "content": "THIRD"},
    {"role": "user", "content": "Again"},
]
# The shape of Unsloth's template for Qwen3.6, which leaves late system messages out.
SKIPPING_TEMPLATE = """
{%- macro render_content(content, count) %}{{ content }}{% endmacro %}
{%- set num_sys = 1 if messages[0].role == 'system' else 0 %}
{%- if num_sys %}{{ '<|im_start|>system\\n' + messages[0].content + '<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}
    {%- if loop.index0 >= num_sys and message.role != "system" and message.role != "developer" %}
    {%- set content = render_content(message.content, true)|trim %}
    {{- '<|im_start|>' + message.role + '\\n' + content + '<|im_end|>\\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("张 三"))


@pytest.fixture(scope="module")
def state(home, tiny, llama_server):
    options = {"aim": Aim.AGENT, "engine": str(llama_server), "threads": 1}
    with closing(Client(home)) as client:
        yield client.run(Request(str(tiny), options), Task(), Overrides(port=0))


@pytest.fixture
def endpoint(state):
    return state.endpoint


def assert_rendered_in_place(endpoint):
    body = {"messages": LATE_INSTRUCTIONS, "max_tokens": 8}
    assert post(endpoint.url, endpoint.api_key, "/v1/chat/completions", body).ok
    prompt = post(endpoint.url, endpoint.api_key, "/apply-template", body).json()["prompt"]
    places = [prompt.index(message["content"]) for message in LATE_INSTRUCTIONS]
    assert places == sorted(places)
    assert prompt.count("FIRST") == 1


def test_the_agent_aim_plans_for_128k(state):
    assert state.launch.plan.context == 131_072


def test_the_openai_client_streams_a_tool_call_and_its_result(endpoint):
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
    with openai.OpenAI(base_url=endpoint.api_url, api_key=endpoint.api_key) as client:

        def turn(*messages):
            request = {"model": endpoint.model, "messages": messages, "tools": tools}
            chunks = list(client.chat.completions.create(**request, stream=True, max_tokens=12))
            assert {chunk.model for chunk in chunks} == {"tiny:q4_k_m"}
            return [chunk.choices[0].delta for chunk in chunks if chunk.choices]

        parts = [part for delta in turn(QUESTION) for part in delta.tool_calls or ()]
        arguments = "".join(part.function.arguments or "" for part in parts)
        assert (parts[0].function.name, json.loads(arguments)) == ("get_weather", {"city": "Paris"})
        function = {"name": "get_weather", "arguments": arguments}
        call = {"id": parts[0].id, "type": "function", "function": function}
        result = {"role": "tool", "tool_call_id": call["id"], "content": "Sunny"}
        answer = turn(QUESTION, {"role": "assistant", "tool_calls": [call]}, result)
        assert "".join(delta.content or "" for delta in answer).startswith("Counting: w1")
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").chat.completions.create(
                model="x", messages=[QUESTION]
            )


def test_the_anthropic_client_streams_a_tool_call_and_its_result(endpoint):
    request = {"model": endpoint.model, "max_tokens": 12, "system": "Be brief."}
    request["tools"] = [{"name": "get_weather", "input_schema": CITY}]
    with anthropic.Anthropic(base_url=endpoint.url, api_key=endpoint.api_key) as client:

        def turn(*messages):
            with client.messages.stream(**request, messages=messages) as stream:
                return stream.get_final_message()

        asked = turn(QUESTION)
        call = asked.content[-1]
        assert (asked.stop_reason, call.name, call.input) == (
            "tool_use",
            "get_weather",
            {"city": "Paris"},
        )
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}
        history = [
            {"role": "assistant", "content": asked.content},
            {"role": "user", "content": [result]},
        ]
        assert turn(QUESTION, *history).content[-1].text.startswith("Counting: w1")
        with pytest.raises(anthropic.AuthenticationError):
            client.with_options(api_key="wrong").messages.create(**request, messages=[QUESTION])


def test_a_second_turn_reads_only_its_new_tokens_even_after_an_unrelated_request(endpoint):
    def turn(messages):
        body = {"messages": messages, "max_tokens": 12}
        return post(endpoint.url, endpoint.api_key, "/v1/chat/completions", body).json()

    opening = [{"role": "system", "content": "Long instructions. " * 60}, QUESTION]
    first = turn(opening)
    chat(endpoint, text="Give this chat a title")
    second = turn([*opening, first["choices"][0]["message"], {"role": "user", "content": "More"}])
    assert first["timings"]["prompt_n"] > 1000
    assert second["timings"]["cache_n"] >= first["timings"]["prompt_n"] - 8
    assert second["timings"]["prompt_n"] < 100


def test_developer_and_late_system_messages_reach_the_model(endpoint):
    assert_rendered_in_place(endpoint)


def test_they_do_on_an_older_engine_and_with_a_template_that_skips_them(
    home, tiny, b9222, tmp_path
):
    older = prepare_launch(home, str(tiny), small_options(b9222, mtp=0), Task())
    skipping = tmp_path / "skipping.jinja"
    skipping.write_text(corrected(SKIPPING_TEMPLATE))
    for flags in ((), ("--chat-template-file", str(skipping))):
        with temporary_server(home, older, Task(), flags) as server:
            assert_rendered_in_place(server.endpoint)


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages", "/completion"])
def test_a_web_page_gets_nothing_without_the_key(endpoint, route):
    body = {"messages": [QUESTION], "prompt": "Hello", "max_tokens": 1}
    reply = post(endpoint.url, None, route, body, headers={"Origin": "https://example.com"})
    assert reply.status_code == 401
    assert reply.headers.get("Access-Control-Allow-Origin") not in ("*", "https://example.com")


@needs_a_shell
def test_the_curl_and_python_snippets_run_as_pasted(endpoint):
    snippets = {client.name: client.snippet(Target(endpoint, 131_072)) for client in CLIENTS}
    for name, interpreter in (("curl", "sh"), ("OpenAI SDK", sys.executable)):
        done = subprocess.run([interpreter], input=snippets[name], capture_output=True, text=True)
        assert "Counting: w1" in done.stdout, done.stderr
    options = json.loads(snippets["OpenCode"])["provider"]["fitroom"]["options"]
    assert options == {"baseURL": endpoint.api_url, "apiKey": endpoint.api_key}
    assert yaml.safe_load(snippets["Continue"]).keys() == {"name", "version", "schema", "models"}
    assert all(endpoint.url in text and endpoint.api_key in text for text in snippets.values())
