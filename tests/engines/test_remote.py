import json
import threading

import pytest

from fitroom.chat.ask import Query, ask
from fitroom.core.cancel import Cancel
from fitroom.core.errors import FitroomError
from fitroom.core.task import Task
from fitroom.engine_setup.remotes import add_remote, remotes, remove_remote
from fitroom.engines.remote.backend import Remote
from fitroom.engines.remote.server import api_address
from fitroom.launch.request import Request
from fitroom.net.http import leaves_computer
from fitroom.net.json_api import JsonApi
from tests.fixtures.other_engines import REMOTE_KEY
from tests.rig.canned import CannedServer

MODELS = json.dumps({"data": [{"id": "big", "context_length": 9000}, {"id": "small"}]}).encode()
WORDS = b"".join(b'data: {"choices":[{"delta":{"content":"%d "}}]}\n\n' % n for n in range(5))


def provider(chat=(200, {}, WORDS + b"data: [DONE]\n\n"), models=(200, {}, MODELS)):
    return CannedServer(lambda request: models if request.command == "GET" else chat)


def test_a_real_server_is_remembered_only_with_the_right_key(workspace, remote, fitroom):
    for key, words in (("", "needs an API key"), ("wrong", "refused the API key")):
        with pytest.raises(FitroomError, match=words):
            add_remote(workspace, remote.url, key, Task())
    assert remotes(workspace) == ()
    add_remote(workspace, f"{remote.url}/v1/chat/completions", f" {REMOTE_KEY}\n", Task(), "Attic")
    assert Remote().model_names(workspace, "attic", Task()) == ("far-away",)
    assert REMOTE_KEY not in (workspace.home / "settings.json").read_text()
    refused = fitroom("ask", "whatever", "Hi", "--engine", "attic", status=1)
    assert "no model “whatever”. Its one model is “far-away”" in refused.stderr
    plan = fitroom("plan", "Far-Away", "--engine", "ATTIC", "--ctx", 9999, "--json").json
    assert (plan["verdict"], plan["context"], plan["devices"]) == ("remote", 2048, [])
    assert "2,048" in plan["warnings"][0]
    remove_remote(workspace, "attic")
    assert REMOTE_KEY not in (workspace.home / "secrets.json").read_text()


def test_a_provider_gets_its_own_key_and_only_the_common_protocol(workspace, client):
    with provider() as first, provider() as second:
        add_remote(workspace, f"{first.root}/v1beta/openai/", "first-key", Task(), "first")
        written = ask(client, Request("BIG", {"engine": "first"}), Query("Hi"), Task())
        ask(client, Request("big", {"engine": second.root}), Query("Hi"), Task())
    sent = first.requests[-1]
    assert (sent.path, sent.headers["Authorization"]) == (
        "/v1beta/openai/chat/completions",
        "Bearer first-key",
    )
    assert json.loads(sent.body).keys() == {"model", "messages", "stream", "stream_options"}
    assert json.loads(sent.body)["model"] == "big"
    assert not any("Authorization" in request.headers for request in second.requests)
    assert (written.content, written.timings.tokens) == ("0 1 2 3 4 ", 5)
    assert written.timings.decode_tps > 0  # it reports none, so that is our own timing


@pytest.mark.parametrize(
    ("routes", "listed"),
    [(("/models", "/chat/completions"), ("big", "small")), (("/v1/chat/completions",), ())],
)
def test_a_server_without_a_version_or_without_a_list(workspace, client, routes, listed):
    def answer(request):
        body = MODELS if request.command == "GET" else WORDS + b"data: [DONE]\n\n"
        return (200, {}, body) if request.path in routes else (501, {}, b"")

    with CannedServer(answer) as server:
        add_remote(workspace, server.root, "its-key", Task(), "plain")
        assert Remote().model_names(workspace, "plain", Task()) == listed
        assert ask(client, Request("big", {"engine": "plain"}), Query("Hi"), Task()).content
    assert server.requests[-1].headers["Authorization"] == "Bearer its-key"


@pytest.mark.parametrize(
    ("answers", "code", "words"),
    [
        ({"models": (429, {"Retry-After": 30}, b"")}, "rate_limited", "in 30 s"),
        ({"models": (200, {}, b"<html>")}, "bad_response", "protocol"),
        ({"models": (308, {"Location": "/elsewhere"}, b"")}, "server_error", "moved to /elsewhere"),
        ({"chat": (401, {}, b"")}, "unauthorized", "key"),
        ({"chat": (429, {}, b"")}, "rate_limited", "429"),
        ({"chat": (200, {}, WORDS)}, "stream_cut", "ended before"),
        ({"models": (404, {}, b""), "chat": (404, {}, b"")}, "not_found", "no such model"),
    ],
)
def test_each_refusal_is_put_into_words(client, answers, code, words):
    with provider(**answers) as server, pytest.raises(FitroomError, match=words) as failure:
        ask(client, Request("big", {"engine": server.root}), Query("Hi"), Task())
    assert failure.value.code == code


def test_a_server_that_is_silent_or_absent(nowhere):
    released = threading.Event()
    with CannedServer(lambda request: released.wait() and (200, {}, b"")) as silent:
        with pytest.raises(FitroomError, match="did not answer in time"):
            JsonApi(silent.root, "The server", timeout_s=0.1).fetch("/models", Cancel())
        released.set()
    with pytest.raises(FitroomError, match="cannot be reached"):
        JsonApi(nowhere, "The server").fetch("/models", Cancel())


@pytest.mark.parametrize(
    ("typed", "address"),
    [
        (" HTTP://Box.example:1234/ ", "http://box.example:1234/v1"),
        ("https://host.example/api", "https://host.example/api/v1"),
        ("https://host.example/api/paas/v4/models", "https://host.example/api/paas/v4"),
    ],
)
def test_any_address_that_a_provider_shows(typed, address):
    assert api_address(typed) == address


@pytest.mark.parametrize(
    "typed",
    [
        "",
        "box:80",
        "ftp://box",
        "http://",
        "http://box:x",
        "http://me:secret@box",
        "http://box?key=secret",
    ],
)
def test_a_bad_address_is_refused_without_being_repeated(typed):
    with pytest.raises(FitroomError) as refusal:
        api_address(typed)
    assert refusal.value.code == "bad_address" and "secret" not in refusal.value.message


def test_it_is_plain_when_text_leaves_the_computer():
    assert leaves_computer("http://localhost:1234/v1") is None
    assert leaves_computer("https://host.example/v1").endswith("it goes to host.example.")
    assert "without encryption" in leaves_computer("http://localhost.example/v1")
