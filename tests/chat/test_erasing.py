"""What was deleted is in no file of the data folder, and all else is still in its backups."""

import logging
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from fitroom.chat import eraser
from fitroom.chat.chats import ChatController
from fitroom.chat.conversation import Attachment, Message, Role
from fitroom.chat.eraser import Eraser, has_leftovers
from fitroom.chat.store import ChatStore
from fitroom.storage import erasures
from fitroom.storage.app_log import start_log
from fitroom.storage.database import Database, GaveWay
from fitroom.storage.workspace import Workspace
from tests.fixtures.chat import conversation
from tests.fixtures.serving import until
from tests.fixtures.traces import marked, traces

FORMAT_6 = Path(__file__).parents[1] / "released" / "data-b5504b3" / "fitroom.db"
LOCKED = ("*.lock", "*-shm")  # Windows lets nobody copy these, and neither outlives a kill.
BACKUPS = ["backups/fitroom-1.db", "backups/fitroom-2.db"]


def chat_of(name):
    return conversation(marked(name), f"{marked(name)} " * 300, title=marked(name))


def titles_in(path):
    with closing(sqlite3.connect(path)) as db:
        return {row[0] for row in db.execute("SELECT title FROM chats WHERE title != ''")}


def start_and_close(workspace):
    controller = ChatController(workspace)
    controller.start()
    controller.close()
    assert controller.news.value.failure is None


@pytest.fixture
def gone(chats, workspace):
    """Return the id of a chat that is in both backups, beside one that is kept."""
    _, chat_id = chats.add_chats([chat_of("kept"), chat_of("gone")])
    workspace.database.back_up()
    workspace.database.back_up()
    assert set(BACKUPS) < set(traces(workspace.home, "gone")["gone"])
    return chat_id


@pytest.fixture
def controller(workspace):
    controller = ChatController(workspace)
    yield controller
    controller.close()


def assert_only_the_kept_chat_is_left(workspace):
    assert traces(workspace.home, "gone") == {}
    for name in ("fitroom.db", *BACKUPS):
        assert titles_in(workspace.home / name) == {marked("kept")}
    assert len(ChatStore(workspace.database).summaries(marked("kept"))) == 1
    assert not has_leftovers(workspace)


def test_a_chat_can_be_brought_back_until_closing_and_is_then_gone(workspace, gone, controller):
    controller.delete(gone)
    controller.rename(1, "Another erasure, which must leave undo alone")
    controller.rename(1, marked("kept"))
    until(lambda: controller.listing.value.deleted)
    until(lambda: not erasures.pending(workspace.database.connection()))
    controller.undo_delete()
    until(lambda: len(controller.listing.value.chats) == 2)
    assert len(controller.store.load(gone).messages) == 2
    controller.delete(gone)
    controller.close()
    assert_only_the_kept_chat_is_left(workspace)


def test_a_message_is_erased_at_once_with_the_title_made_from_it(workspace, chats, controller):
    [chat_id] = chats.add_chats([conversation(marked("gone"), marked("kept"))])
    workspace.database.back_up()
    controller.open(chat_id)
    controller.do(lambda: chats.delete_message(chats.load(chat_id), 1))
    controller.do(controller.refresh)
    until(lambda: controller.opened.value.chat.title == marked("kept"))
    until(lambda: not has_leftovers(workspace))
    assert_only_the_kept_chat_is_left(workspace)


def test_a_title_a_draft_and_a_removed_attachment_are_erased(workspace, chats, controller):
    file = Attachment(marked("name"), "text/plain", marked("file").encode() * 500)
    old = conversation("Q", title=marked("title"), draft=marked("draft"), draft_attachments=(file,))
    [chat_id] = chats.add_chats([old])
    workspace.database.back_up()
    controller.open(chat_id)
    for name, change in (
        ("title", lambda: controller.rename(chat_id, "New")),
        ("file", lambda: controller.detach(file)),
    ):
        assert traces(workspace.home, name)
        changed = threading.Event()
        change()
        controller.do(changed.set)
        changed.wait()
        until(lambda: not has_leftovers(workspace))
        assert not traces(workspace.home, name)
    controller.set_draft(chat_id, "Other words")
    controller.close()
    assert traces(workspace.home, "name", "draft") == {}


def test_typing_and_sending_call_for_no_rewriting(workspace, chats):
    [chat_id] = chats.add_chats([conversation("Q")])
    chats.set_draft(chat_id, "Hel")
    chats.set_draft(chat_id, "Hello \n")
    chats.set_draft_attachments(chat_id, [Attachment("a.txt", "text/plain", b"a")])
    chats.add_message(chat_id, Message(0, 1, Role.USER, "Hello"), from_draft=True)
    chats.set_draft(chat_id, "")
    assert not has_leftovers(workspace)


def test_rows_that_moved_between_pages_leave_no_stale_copy(workspace, chats):
    names = [f"chat {number}" for number in range(120)]
    ids = chats.add_chats(conversation(marked(name), "a" * len(name)) for name in names)
    for chat_id in ids:
        chats.set_draft(chat_id, "b" * (chat_id * 37 % 900))
    for chat_id in ids[::2]:
        chats.set_deleted(chat_id, True)
    start_and_close(workspace)
    assert set(traces(workspace.home, *names)) == set(names[1::2])


def test_the_next_start_finishes_whichever_step_was_the_last(workspace, chats, gone, tmp_path):
    """A copy of the folder between two steps is what a kill at that moment would leave."""
    copies = []

    def copy_the_folder(frame, event, _):
        is_a_step = frame.f_code.co_name in (
            *("rebuild_index", "slow_work", "copy_store", "replace_file", "erase_set_aside"),
            *("empty_journal", "mark_done", "_pending"),
        )
        if is_a_step and event in ("call", "return"):
            copies.append(tmp_path / f"killed-{len(copies)}")
            shutil.copytree(workspace.home, copies[-1], ignore=shutil.ignore_patterns(*LOCKED))

    chats.set_deleted(gone, True)
    chats.end_undo()
    sys.setprofile(copy_the_folder)
    try:
        Eraser(workspace).finish()
    finally:
        sys.setprofile(None)
    assert len(copies) > 15
    for home in copies:
        assert all(marked("kept") in titles_in(home / name) for name in BACKUPS)
        restarted = Workspace(home)
        start_and_close(restarted)
        assert_only_the_kept_chat_is_left(restarted)


def test_a_reader_in_another_process_only_delays_it(
    workspace, chats, gone, controller, monkeypatch
):
    script = (
        "import sqlite3, sys\n"
        "db = sqlite3.connect(sys.argv[1])\n"
        "db.execute('BEGIN')\n"
        "print(db.execute('SELECT count(*) FROM messages').fetchone(), flush=True)\n"
        "input()\n"
        "db.rollback()\n"
        "input()\n"
    )
    command = [sys.executable, "-c", script, workspace.database.path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        reader.stdout.readline()
        chats.set_deleted(gone, True)
        chats.end_undo()
        monkeypatch.setattr(eraser, "_READER_WAIT_S", 0)
        assert not Eraser(workspace).finish()
        assert set(BACKUPS).isdisjoint(traces(workspace.home, "gone")["gone"])
        controller.start()
        os.write(reader.stdin.fileno(), b"\n")
        until(lambda: not has_leftovers(workspace))
        assert_only_the_kept_chat_is_left(workspace)
        reader.communicate(b"\n")


def test_rewriting_gives_way_to_a_chat_that_is_being_saved(workspace, chats):
    [chat_id] = chats.add_chats([conversation(*["many words"] * 3000)])
    saver = threading.Thread(target=chats.set_draft, args=(chat_id, "typed meanwhile"))

    def begin_saving(statement):
        if "docsize" in statement and saver.ident is None:
            saver.start()
            saver.join(0.2)

    with pytest.raises(GaveWay), workspace.database.slow_work(gives_way=True) as db:
        db.set_trace_callback(begin_saving)
        erasures.rebuild_index(db)
    saver.join()
    assert chats.load(chat_id).draft == "typed meanwhile"
    assert len(chats.summaries("many")) == 1


def test_what_an_earlier_release_deleted_is_erased(workspace, fitroom):
    (workspace.home / "backups").mkdir(parents=True)
    shutil.copy(FORMAT_6, workspace.database.path)
    with closing(sqlite3.connect(workspace.database.path, isolation_level=None)) as db:
        db.execute("INSERT INTO message_words (rowid, words) VALUES (1, ?)", (marked("gone"),))
        db.execute("DELETE FROM message_words WHERE rowid = 1")
    shutil.copy(workspace.database.path, workspace.home / BACKUPS[0])
    prompt = workspace.cache / "prompts" / f"{'0' * 32}-0-00000000.prompt"
    prompt.parent.mkdir(parents=True)
    prompt.write_text(marked("gone"))
    assert len(traces(workspace.home, "gone")["gone"]) == 3
    fitroom("data")
    assert traces(workspace.home, "gone") == {}
    assert "Travel" in titles_in(workspace.home / BACKUPS[1])


def test_the_log_loses_what_it_quoted_and_keeps_what_happened(workspace, chats, gone, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    start_log(workspace.logs)
    try:
        raise ValueError(f"{marked('gone')}\n{marked('gone')}")
    except ValueError:
        logging.getLogger("fitroom.chat").exception("An answer failed")
    logging.getLogger("fitroom.ui").warning("Qt: %s", marked("gone"))
    logging.getLogger("mcp.client").warning("Not JSON: %s", marked("gone"))
    chats.set_deleted(gone, True)
    start_and_close(workspace)
    logging.root.handlers[0].close()
    assert_only_the_kept_chat_is_left(workspace)
    log = (workspace.logs / "fitroom.log").read_text(encoding="utf-8")
    assert all(part in log for part in ("An answer failed", "test_erasing.py", "ValueError"))


def damage(workspace):
    """Overwrite the first page, after which SQLite can read nothing of the store."""
    workspace.database.disconnect()
    with workspace.database.path.open("r+b") as file:
        file.write(bytes(4096))
    workspace.database.connection()
    return workspace.database.set_aside()


@pytest.mark.parametrize("by_earlier_release", [False, True])
def test_a_restored_folder_keeps_only_what_no_backup_had(
    workspace, chats, gone, by_earlier_release
):
    chats.add_message(gone, Message(0, 4, Role.USER, marked("gone")))
    file = Attachment("long.txt", "text/plain", os.urandom(20_000))
    question = Message(1, None, Role.USER, "北京" * 5000, attachments=(file,))
    [newer_id] = chats.add_chats([replace(conversation("Newer"), messages=(question,))])
    newer = chats.load(newer_id)
    damaged = damage(workspace)
    chats.restore(damaged)
    if by_earlier_release:
        workspace.database.execute("DELETE FROM restored_from")
        shutil.copy(damaged.backup, damaged.folder / "before-restoring.db")
    start_and_close(workspace)
    assert (damaged.folder / "fitroom.db").exists()
    chats.set_deleted(gone, True)
    start_and_close(workspace)
    assert_only_the_kept_chat_is_left(workspace)
    assert ChatStore(Database(damaged.folder / "rescued.db")).load(newer_id) == newer


@pytest.mark.parametrize("restores", [True, False])
def test_a_deletion_outlives_damage_that_came_before_its_erasing(workspace, chats, gone, restores):
    chats.set_deleted(gone, True)
    chats.end_undo()
    damaged = damage(workspace)
    if restores:
        chats.restore(damaged)
    else:
        workspace.database.start_afresh(damaged)
    start_and_close(workspace)
    assert traces(workspace.home, "gone") == {}
    assert titles_in(workspace.database.path if restores else damaged.backup) == {marked("kept")}


def test_a_dismissed_folder_loses_nothing_when_a_later_chat_is_deleted(workspace, chats, gone):
    damaged = damage(workspace)
    before = (damaged.folder / "fitroom.db").read_bytes()
    workspace.database.start_afresh(damaged)
    for chat_id in chats.add_chats([chat_of("later"), chat_of("later")]):
        chats.set_deleted(chat_id, True)
    start_and_close(workspace)
    assert traces(workspace.home, "later") == {}
    assert (damaged.folder / "fitroom.db").read_bytes() == before
    assert titles_in(damaged.backup) == {marked("kept"), marked("gone")}
