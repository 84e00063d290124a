"""Histories that agents send, on the real engine, with templates that have real ones' rules."""

import copy

import pytest

from fitroom.service.proxy import repairs
from tests.fixtures.gateway import HELLO, send

TURN = "{{ '<|im_start|>' + m.role + '\\n' + (m.content or '') + '<|im_end|>\\n' }}"
PROMPT = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
# As Qwen3.8's: three levels of effort, and a question somewhere in the history.
LIKE_QWEN = f"""
{{%- set effort = reasoning_effort | default('xhigh') %}}
{{%- if effort not in ('xhigh', 'medium', 'low') %}}
{{{{ raise_exception('Unexpected reasoning effort ' ~ effort) }}}}{{% endif %}}
{{%- if not (messages | selectattr('role', 'equalto', 'user') | list) %}}
{{{{ raise_exception('No user query found in messages.') }}}}{{% endif %}}
EFFORT={{{{ effort }}}}{{% for m in messages %}}{TURN}{{% endfor %}}{PROMPT}"""
# As gpt-oss's and MiniMax's: a system message counts only in first place.
DROPPING = f"""{{% for m in messages %}}
{{%- if loop.first or m.role not in ('system', 'developer') %}}{TURN}{{% endif %}}
{{%- endfor %}}{PROMPT}"""
# As Mistral's and Gemma's: after it, the user and the assistant take turns.
ALTERNATING = f"""{{% set skip = 1 if messages[0].role == 'system' else 0 %}}
{{%- for m in messages %}}
{{%- if loop.index0 >= skip and m.role != ['user', 'assistant'][(loop.index0 - skip) % 2] %}}
{{{{ raise_exception('Conversation roles must alternate.') }}}}{{% endif %}}{TURN}
{{%- endfor %}}{PROMPT}"""


def history(*turns):
    return [{"role": role, "content": f"TEXT{number}"} for number, role in enumerate(turns)]


LATE = history("system", "system", "user", "system", "assistant", "developer", "user")


@pytest.fixture
def with_template(run, tmp_path):
    def start(template):
        (path := tmp_path / "template.jinja").write_text(template)
        return run(mtp=0, raw_flags=("--chat-template-file", str(path))).endpoint

    return start


def prompt_of(endpoint, **body):
    reply = send(endpoint, "/apply-template", **body)
    assert reply.ok, reply.text
    return reply.json()["prompt"]


def assert_all_in_order(endpoint, messages):
    prompt = prompt_of(endpoint, messages=messages)
    places = [prompt.index(message["content"]) for message in messages]
    assert places == sorted(places)
    return prompt


def test_no_question_and_an_unknown_effort_are_answered_and_the_rest_is_untouched(with_template):
    endpoint = with_template(LIKE_QWEN)
    compacted = history("system", "assistant", "tool")
    assert send(endpoint, messages=compacted, reasoning_effort="high").ok
    assert_all_in_order(endpoint, compacted)
    for asked, used in {"high": "xhigh", "minimal": "low", "max": "xhigh", "low": "low"}.items():
        for place in (
            {"reasoning_effort": asked},
            {"chat_template_kwargs": {"reasoning_effort": asked}},
        ):
            assert f"EFFORT={used}" in prompt_of(endpoint, messages=HELLO, **place)
    assert send(endpoint, "/v1/messages", output_config={"effort": "high"}).ok
    effort = {"reasoning": {"effort": "high"}, "max_output_tokens": 2}
    assert send(endpoint, "/v1/responses", input="Hi", **effort).ok
    assert "system\nTEXT3" in prompt_of(endpoint, messages=LATE)


@pytest.mark.parametrize("template", [DROPPING, ALTERNATING], ids=["dropping", "alternating"])
def test_late_instructions_reach_the_model_in_every_dialect(with_template, template):
    endpoint = with_template(template)
    assert_all_in_order(endpoint, LATE)
    assert_all_in_order(endpoint, history("system", "assistant", "user", "user"))
    late = [*HELLO, {"role": "system", "content": "a" * 500}]
    counted = send(endpoint, "/v1/messages", system="Be brief.", messages=late).json()["usage"]
    assert counted["input_tokens"] + counted["cache_read_input_tokens"] > 500
    typed = [{"role": "developer", "content": [{"type": "input_text", "text": "b" * 500}]}, *HELLO]
    more = {"instructions": "Be brief.", "max_output_tokens": 2}
    assert (
        send(endpoint, "/v1/responses", input=typed, **more).json()["usage"]["input_tokens"] > 500
    )


def test_an_instruction_after_a_tools_result_joins_it_and_earlier_turns_never_change():
    result = {"type": "tool_result", "tool_use_id": "1", "content": "Sunny"}
    messages = [{"role": "user", "content": [result]}, *history("system", "assistant", "user")]
    short, long = ({"messages": copy.deepcopy(messages[:end])} for end in (2, 4))
    assert repairs.fold_late_instructions(short) and repairs.fold_late_instructions(long)
    assert short["messages"] == long["messages"][:1]
    assert short["messages"][0]["content"] == [result | {"content": "Sunny\n\nTEXT0"}]
