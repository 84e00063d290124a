from dataclasses import replace

import pytest

from fitroom.chat.chats import ChatController
from tests.fixtures.chat import conversation


@pytest.fixture
def controller(workspace):
    controller = ChatController(workspace)
    yield controller
    controller.close()


def test_a_draft_goes_to_its_own_chat_though_another_has_opened(chats, controller):
    shown, opened = chats.add_chats([conversation("Shown"), conversation("Next", draft="mine")])
    controller.open(opened)
    controller.set_draft(shown, "typed just then")
    controller.close()
    assert [chats.load(each).draft for each in (shown, opened)] == ["typed just then", "mine"]


def test_a_prompt_for_new_chats_reaches_the_one_that_was_made_before(chats, controller):
    [chat_id] = chats.add_chats([conversation("Earlier")])
    controller.open_new()
    controller.open(chat_id)
    controller.change_settings(lambda kept: replace(kept, system_prompt="Be brief."))
    controller.open_new()
    controller.close()
    assert controller.opened.value.chat.options.system_prompt == "Be brief."


@pytest.mark.parametrize(("at", "left_out"), [(1, 0), (5, 4)])
def test_a_fork_from_what_was_left_out_is_sent_whole(chats, controller, at, left_out):
    [chat_id] = chats.add_chats([conversation(*"abcdef", left_out=4)])
    controller.open(chat_id)
    controller.fork(chats.load(chat_id).messages[at].id)
    controller.close()
    fork = controller.opened.value.chat
    assert (len(fork.messages), fork.left_out) == (at + 1, left_out)
