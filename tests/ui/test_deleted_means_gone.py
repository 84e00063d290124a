"""Marked words go in through the real window, and no byte of the data folder keeps them."""

import json

from PySide6.QtCore import Qt

from fitroom.chat.eraser import has_leftovers
from fitroom.chat.tools.servers import read_servers
from fitroom.core.task import Task
from fitroom.launch.server_settings import ServerSettings
from fitroom.ui.application import open_main_window
from fitroom.ui.kit.job import finish_jobs
from fitroom.ui.server.options import ServerOptionsPanel
from tests.fixtures.chat import conversation
from tests.fixtures.serving import chat
from tests.fixtures.traces import marked, traces
from tests.rig.chat_server import calls, says, token
from tests.ui.test_chat_page import drops
from tests.ui.test_server_page import show_tab

NAMES = (
    "question",
    "file name",
    "file",
    "argument",
    "thought",
    "answer",
    "draft",
    "title",
    "passage",
)


def test_words_from_a_chat_its_attachment_and_its_tools_are_gone(
    scripted_chatter, scripted, weather, workspace, tmp_path
):
    chatter = scripted_chatter
    answers = chatter.runtime.answers
    chatter.asks(marked("kept"))
    chatter.starts_a_chat()
    answers.tools.add(read_servers(weather.json))
    answers.controller.change_options(tool_servers=("weather",))
    file = tmp_path / f"{marked('file name')}.txt"
    file.write_text(f"{marked('file')}\n" * 400)
    drops(chatter, file)
    chatter.user.waits(lambda: chatter.page.chat.draft_attachments)
    long_file = tmp_path / "long.txt"
    long_file.write_text(f"{marked('passage')} {marked('question')}\n" * 4000)
    drops(chatter, long_file)
    chatter.user.presses("Search it")
    scripted.replies += [
        calls(("get_weather", json.dumps({"city": marked("argument")}))),
        [token(marked("thought"), "reasoning_content"), *says(marked("answer"))],
    ]
    chatter.sends(marked("question"))
    chatter.user.presses("Allow once")
    assert marked("argument") in chatter.waits_for_answer(2).calls[0].result
    assert marked("passage") in chatter.page.chat.turns[-1].sources[0].text
    chatter.box.insertPlainText(marked("draft"))
    chat_id = chatter.page.chat.id
    answers.controller.rename(chat_id, marked("title"))
    chatter.user.waits(lambda: chatter.page.chat.title == marked("title"))
    workspace.database.back_up()
    assert set(traces(workspace.home, *NAMES)) == set(NAMES)

    chat_list = chatter.page.sidebar.list
    chat_list.setFocus()
    chatter.qtbot.keyClick(chat_list, Qt.Key.Key_Delete)
    chatter.user.waits(lambda: chatter.user.buttons("Undo"))
    chatter.runtime.close()
    assert traces(workspace.home, *NAMES) == {}
    kept_in = set(traces(workspace.home, "kept")["kept"])
    assert kept_in >= {"fitroom.db", "backups/fitroom-1.db", "backups/fitroom-2.db"}


def test_a_start_on_any_page_erases_what_a_killed_window_had_deleted(chats, runtime, qtbot):
    [chat_id] = chats.add_chats([conversation(marked("question"))])
    chats.set_deleted(chat_id, True)
    window = open_main_window(runtime)
    qtbot.addWidget(window)
    assert window.page_name != "chat"
    qtbot.waitUntil(lambda: not has_leftovers(runtime.workspace), timeout=30_000)
    finish_jobs()
    assert traces(runtime.workspace.home, "question") == {}


def test_deleting_prompts_and_switching_them_off_cover_a_running_engine(run, user, workspace):
    client = user.window.runtime.client
    endpoint = run(mtp=0).endpoint
    user.window.show_page("server")
    page = user.window.page("server")
    show_tab(page, "Options")
    switch = page.findChild(ServerOptionsPanel).prompts
    user.waits(switch.isChecked)

    def switches_off_and_on():
        for wanted in (False, True):
            user.qtbot.keyClick(switch, Qt.Key.Key_Space)
            finish_jobs()
            assert bool(workspace.settings.read(ServerSettings).saved_prompts_gib) == wanted

    def deletes_them():
        user.presses("Delete them (0 kB)")
        finish_jobs()

    for change in (deletes_them, switches_off_and_on):
        chat(endpoint, 1, "Long instructions. " * 20)
        change()
        client.unload(client.status.value.loaded[0], Task())
        assert not list(workspace.cache.glob("prompts/*"))
