"""Whose prompts reach the disk. A saved prompt holds tokens, so these tests look for tokens."""

import pytest

from fitroom.chat.answers import Answers
from fitroom.chat.ask import Query, ask
from fitroom.core.task import Task
from fitroom.service.protocol import Purpose
from tests.fixtures.gateway import send
from tests.fixtures.serving import chat, until
from tests.fixtures.traces import marked, prompts_with


def long_text(name):
    return f"{marked(name)} " * 14


class Shared:
    """One loaded model, which the window, an agent and unsaved conversations all use."""

    def __init__(self, runtime, endpoint):
        self.client = runtime.client
        self.answers: Answers = runtime.answers
        self.endpoint = endpoint
        self.tokens = {}
        for name in ("agent", "window", "unsaved"):
            reply = send(endpoint, "/tokenize", content=marked(name))
            self.tokens[name] = reply.json()["tokens"][1:-1]

    def agent_asks(self):
        chat(self.endpoint, 1, long_text("agent"))

    def window_asks(self):
        controller = self.answers.controller
        controller.change_options(max_tokens=1)
        self.answers.send(long_text("window"))
        until(lambda: len(controller.opened.value.chat.messages) == 2)
        until(lambda: not self.answers.live.value)

    def asks_unsaved(self):
        self.client.load(None, Task(), Purpose.CHAT)
        ask(self.client, self.client.latest, Query(long_text("unsaved"), max_tokens=1), Task())

    def saved_by_unloading(self):
        """Return whose prompts are on disk once the engine has stopped."""
        [model] = self.client.status.value.loaded
        self.client.unload(model, Task())
        home = self.client.workspace.home
        return {name for name, tokens in self.tokens.items() if prompts_with(home, tokens)}


@pytest.fixture
def share(run, runtime):
    return lambda **options: Shared(runtime, run(mtp=0, **options).endpoint)


def test_neither_an_unsaved_nor_a_cleared_conversation_is_saved(share, terminal_chat, fitroom):
    shared = share()
    shared.agent_asks()
    terminal = terminal_chat()
    terminal.asks(long_text("unsaved"))
    terminal.leaves()
    # A refused request takes the slot, and leaves the earlier prompt in it.
    too_long = [{"role": "user", "content": "word " * 3000}]
    assert send(shared.endpoint, messages=too_long).status_code == 400
    assert shared.saved_by_unloading() == set()

    shared.asks_unsaved()
    shared.agent_asks()
    assert shared.saved_by_unloading() == {"agent"}

    shared.agent_asks()
    fitroom("serve", "--clear-prompts")
    assert shared.saved_by_unloading() == set()


def test_each_slot_is_judged_alone_and_a_deleted_chat_takes_no_agents_prompt(share):
    shared = share(slots=3, context=4096)
    shared.agent_asks()
    shared.window_asks()
    shared.asks_unsaved()
    assert shared.saved_by_unloading() == {"agent", "window"}
    shared.agent_asks()  # The engine now holds the chat again, from its file.
    shared.answers.delete(shared.answers.controller.opened.value.chat.id)
    shared.answers.close()
    assert shared.saved_by_unloading() == {"agent"}
