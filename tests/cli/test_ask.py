import subprocess
import sys

from fitroom.storage.workspace import FolderSettings
from tests.rig.chat_server import says, token


def test_the_starter_answers_paris(fitroom, llama_server, starter, workspace):
    home = next(folder for folder in starter.parents if (folder / ".complete").exists())
    workspace.settings.update(FolderSettings, models=str(home / "models"))
    done = fitroom("ask", "starter", "What is the capital of France?", "--engine", llama_server)
    assert done.stdout.startswith("The capital of France is Paris")
    assert "tok/s" in done.stderr


def test_json_has_the_answer_its_thinking_and_its_drafts(fitroom, llama_server, tiny):
    options = ("--engine", llama_server, "--mtp", 2, "--ctx", 1024, "--max-tokens", 40, "--json")
    done = fitroom("ask", tiny, "Hi", *options, "--", "-t", 1)
    assert done.json["reasoning"].strip() == "Let me think first."
    assert done.json["content"].startswith("Counting: w1 w2")
    assert 0 < done.json["draft_accepted"] <= done.json["draft_tokens"]
    assert done.json["decode_tps"] > 0
    assert (done.json["finish_reason"], "cut short" in done.stderr) == ("length", True)


def test_a_prompt_from_a_pipe_and_an_answer_that_cannot_steer_the_terminal(scripted):
    scripted.replies.append(says("\x1b[2Jclear"))
    command = [sys.executable, "-m", "fitroom", "ask", "scripted", "-", "--engine", scripted.url]
    done = subprocess.run(
        [*command, "--system", "Brief"], input="北京".encode("utf-16"), capture_output=True
    )
    assert done.stdout.strip() == b"[2Jclear"
    assert b"The prompt was read as UTF-16." in done.stderr
    assert [message["content"] for message in scripted.requests[0]["messages"]] == ["Brief", "北京"]


def test_an_endless_loop_is_stopped(fitroom, scripted):
    scripted.replies.append([token("I am sorry. ")] * 1000 + [scripted.gate()])
    done = fitroom("ask", "scripted", "Why?", "--engine", scripted.url, "--json")
    assert done.json["finish_reason"] == "loop"


def test_failures_are_one_message(fitroom, scripted):
    assert "empty" in fitroom("ask", "starter", " ", status=2).stderr
    scripted.replies.append((400, {"error": {"type": "exceed_context_size_error"}}))
    done = fitroom("ask", "scripted", "Hi", "--engine", scripted.url, "--json", status=1)
    assert done.json["error"]["code"] == "context_full"
    assert "--ctx" in done.stderr
