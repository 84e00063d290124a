import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fitroom.core.cancel import Cancel
from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.model import Sampling
from fitroom.core.server import Endpoint
from fitroom.net.chat_api import stream as client
from fitroom.net.chat_api.refusals import ContextFull
from fitroom.net.chat_api.stream import ChatRequest, Delta, Written, stream_chat
from fitroom.net.chat_api.thinking import TagSplitter
from tests.rig.chat_server import DONE, event, finish, says, token

HELLO = [{"role": "user", "content": "Hello"}]


def answer(server, reply, dialect="openai", written=None, **request):
    server.replies.append(reply)
    written = written or Written()
    endpoint = Endpoint(server.url, "sesame", "scripted", dialect)
    for delta in stream_chat(endpoint, ChatRequest(HELLO, **request), Cancel()):
        written.add(delta)
    return written


@pytest.mark.parametrize(
    ("reply", "reasoning", "content"),
    [
        (says("abc</thi", "nk>answer"), "abc", "answer"),
        (says("\n<th", "ink>abc<", "/think>", "\n\n", "answer"), "abc", "answer"),
        ([token("abc", "reasoning_content"), *says("answer")], "abc", "answer"),
        ([token("abc", "reasoning"), *says("end it with </think>")], "abc", "end it with </think>"),
        (says("The tag `</th", "ink>` ends it"), "", "The tag `</think>` ends it"),
        (says("a <think> tag, and a <"), "", "a <think> tag, and a <"),
        (says("<think>never done</th", reason="length"), "never done</th", ""),
    ],
)
def test_thinking_is_told_from_the_answer_however_it_arrives(scripted, reply, reasoning, content):
    written = answer(scripted, reply)
    assert (written.reasoning, written.content) == (reasoning, content)


@given(st.sampled_from(["<think>", ""]), st.sets(st.integers(0, 32)))
def test_tags_may_be_split_anywhere(opening, cuts):
    text, tags, written = f"{opening}a < b</think>\n\nso <b>", TagSplitter(), Written()
    edges = [0, *sorted(cuts), len(text)]
    for start, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        content, reasoning, was_thinking = tags.feed(text[start:end])
        written.add(Delta(content, reasoning, was_thinking=was_thinking))
    written.add(Delta(*tags.finish()))
    assert (written.reasoning, written.content) == ("a < b", "so <b>")


def test_reads_a_stream_cut_inside_characters_with_pings_and_empty_choices(scripted):
    stream = b": ping\r\n\r\n" + event(choices=[]) + token("北京\u2028é") + finish("length")
    written = answer(scripted, [stream[n : n + 1] for n in range(len(stream))])
    assert (written.content, written.finish_reason) == ("北京\u2028é", "length")


def test_times_the_tokens_itself_and_prefers_the_servers_count(scripted):
    usage = event(choices=[], usage={"prompt_tokens": 7, "completion_tokens": 5})
    timings = answer(scripted, [token("a"), token("b c"), token("d e"), usage, DONE]).timings
    assert (timings.tokens, timings.prompt_tokens, timings.acceptance) == (5, 7, None)
    assert timings.decode_tps > 0
    assert timings.ttft_ms > 0


@pytest.mark.parametrize(
    ("dialect", "own_keys"),
    [
        ("llama.cpp", "timings_per_token return_progress chat_template_kwargs top_k min_p"),
        ("vllm", "stream_options chat_template_kwargs top_k min_p"),
        ("ollama", "stream_options reasoning_effort"),
        ("openai", "stream_options"),
    ],
)
def test_each_dialect_gets_only_the_keys_that_it_knows(scripted, dialect, own_keys):
    answer(scripted, says("a"), dialect, sampling=Sampling(1, 0.95, 20, 0, 1.5), thinking=False)
    common = "model messages stream temperature top_p presence_penalty"
    assert set(scripted.requests[0]) == set(f"{common} {own_keys}".split())
    assert scripted.headers[0]["Authorization"] == "Bearer sesame"


@pytest.mark.parametrize(
    ("reply", "code", "words"),
    [
        ((401, {"error": {"message": "Wrong key sesame"}}), "unauthorized", "refused the API key"),
        ((429, {"error": "slow down"}), "rate_limited", "Try again soon"),
        ((500, {"error": {"message": "it broke"}}), "server_error", "it broke"),
        ((307, {}), "server_error", "status 307"),
        ((200, "<html>Sign in</html>"), "bad_response", "chat protocol"),
        ((200, {"choices": [{"message": {}}]}), "bad_response", "did not stream"),
        ([b"data: {nonsense\n\n"], "bad_response", "chat protocol"),
        ([token("a"), event(error={"message": "out of memory"})], "server_error", "out of memory"),
        ([token("a"), b'error: {"message": "gone"}\n\n'], "server_error", "gone"),
    ],
)
def test_each_failure_is_put_into_words(scripted, reply, code, words):
    with pytest.raises(FitroomError, match=words) as caught:
        answer(scripted, reply)
    assert caught.value.code == code
    assert "sesame" not in caught.value.message + caught.value.detail


def test_a_cut_stream_fails_and_keeps_what_came(scripted):
    written = Written()
    with pytest.raises(FitroomError, match="ended before the answer"):
        answer(scripted, [token("half <"), token("lost")[:20]], written=written)
    assert (written.content, written.finish_reason) == ("half <", None)


def test_too_long_a_prompt_is_recognised_in_other_servers_words(scripted):
    with pytest.raises(ContextFull):
        answer(scripted, (400, {"message": "This model's maximum context length is 8 tokens."}))


def test_a_silent_server_times_out(scripted, monkeypatch):
    monkeypatch.setattr(client, "SILENCE_TIMEOUT_S", 0.1)
    with pytest.raises(FitroomError, match="said nothing"):
        answer(scripted, [token("a"), scripted.gate()])


def test_cancelling_ends_a_read_that_is_waiting(scripted):
    scripted.replies.append([token("a"), scripted.gate()])
    cancel = Cancel()
    deltas = stream_chat(Endpoint(scripted.url, "", "scripted"), ChatRequest(HELLO), cancel)
    assert next(deltas).content == "a"
    threading.Thread(target=cancel.request).start()
    with pytest.raises(Cancelled):
        next(deltas)
