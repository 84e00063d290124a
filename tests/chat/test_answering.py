from dataclasses import replace

import pytest

from fitroom.chat.answering import write_answer
from fitroom.chat.conversation import Attachment, Ending, Message, Options, Role
from fitroom.chat.prompt import wire_messages
from fitroom.chat.sampling import sampling_for
from fitroom.chat.target import ChatTarget
from fitroom.core.cancel import Cancel
from fitroom.core.loops import is_looping
from fitroom.core.server import Endpoint
from fitroom.models.catalogue import catalogue
from fitroom.net.chat_api.refusals import ContextFull
from tests.fixtures.chat import conversation


@pytest.mark.parametrize(
    ("options", "temperature", "presence_penalty"),
    [
        (Options(thinking=True), 1.0, 1.5),
        (Options(thinking=False), 0.7, 1.5),
        (Options(preset="thinking_code"), 0.6, 0),
    ],
)
def test_presets_are_the_publishers_advice(options, temperature, presence_penalty):
    sampling = sampling_for(options, catalogue()[0].models[0].sampling)
    assert (sampling.temperature, sampling.presence_penalty) == (temperature, presence_penalty)
    assert sampling_for(options, ()) is None


def test_a_file_is_fenced_whatever_it_holds_and_an_unseen_image_is_named():
    files = (Attachment("a.md", "text/plain", b"```\nx\n```"), Attachment("b", "image/png", b"1"))
    [wire] = wire_messages("", [Message(1, None, Role.USER, "Why?", attachments=files)], sees=False)
    assert wire["content"] == (
        "File: a.md\n````\n```\nx\n```\n````\n\n[An image, b, which you cannot see.]\n\nWhy?"
    )


@pytest.mark.parametrize(
    ("text", "looping"),
    [
        ("Sure. " + "I am sorry, I cannot. " * 40, True),
        ("!" * 700, True),
        (("".join(f"step {n}, " for n in range(90)) + "wait. ") * 4, True),
        ("".join(f"| row {n} | the same long cell, again and again |\n" for n in range(99)), False),
        ("=" * 120, False),
    ],
    ids=["sentence", "letter", "passage", "table", "rule"],
)
def test_loops(text, looping):
    assert is_looping(text) is looping


def write(server, dialect, chat, begun="", context=1000):
    target = ChatTarget(Endpoint(server.url, "", "scripted", dialect), "scripted", "", context)
    answer = Message(99, chat.last.id, Role.ASSISTANT, begun, ending=Ending.WRITING)
    return list(write_answer(chat, answer, target, Cancel()))[-1].message


def test_a_server_that_cannot_resume_is_asked_to_go_on(scripted):
    assert write(scripted, "openai", conversation("Hi"), "Well. ").content == "Well. Hello."
    assert [m["role"] for m in scripted.requests[0]["messages"]] == ["user", "assistant", "user"]


def test_ollama_is_not_left_to_drop_turns_silently(scripted):
    chat = conversation("long " * 2000, "yes", "short")
    with pytest.raises(ContextFull):
        write(scripted, "ollama", chat)
    write(scripted, "ollama", replace(chat, left_out=2))
    assert [request["messages"] for request in scripted.requests] == [
        [{"role": "user", "content": "short"}]
    ]


def test_roles_alternate_after_a_question_without_an_answer():
    first, thought, second, third = conversation("One", "", "Two", "Three").messages
    branch = [first, replace(thought, reasoning="Hmm"), second, replace(third, role=Role.USER)]
    assert wire_messages("", branch, sees=False) == [
        {"role": "user", "content": "One\n\nTwo\n\nThree"}
    ]


def test_the_servers_own_flags_beat_the_advice_in_automatic():
    advice = catalogue()[0].models[0].sampling
    sampling = sampling_for(Options(thinking=False), advice, replace(advice[0][1], top_k=7))
    assert sampling == replace(dict(advice)["direct"], top_k=7)
