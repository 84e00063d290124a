import errno
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from fitroom.chat.store import ChatStore
from fitroom.core.errors import FitroomError
from fitroom.storage import migrations
from fitroom.storage.database import Database
from tests.fixtures.chat import conversation
from tests.fixtures.windows import on_every_system

pytestmark = on_every_system

# One for each format that has been released. Add to them; never write one again.
SAMPLES = sorted((Path(__file__).parent / "samples").glob("store-*.sqlite"))


@pytest.fixture
def path(tmp_path):
    """A closed store with two chats, of which the backup holds the first."""
    database = Database(tmp_path / "张 三 #1%" / "fitroom.db")
    ChatStore(database).add_chats([conversation("kept", *["filler " * 200] * 50)])
    database.back_up()
    ChatStore(database).add_chats([conversation("later")])
    database.disconnect()
    return database.path


def titles(database):
    return [chat.title for chat in ChatStore(database).summaries()]


def spoil_the_messages(content):
    pages = (content[at : at + 4096] for at in range(0, len(content), 4096))
    return b"".join(b"\xff" * 4096 if b"filler filler" in page else page for page in pages)


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.stem)
def test_each_released_format_opens(tmp_path, sample):
    database = Database(Path(shutil.copy(sample, tmp_path / "fitroom.db")))
    [found] = ChatStore(database).summaries("北京")
    question, answer = (turn.message for turn in ChatStore(database).load(found.id).turns)
    assert (question.attachments[0].data, answer.stats.timings.decode_tps) == (b"notes", 44.8)
    assert migrations.version_of(database.connection()) == migrations.latest_version()


def test_a_migration_that_fails_changes_nothing_and_was_backed_up_first(path, monkeypatch):
    version, script = migrations.latest_version(), path.with_name("broken.sql")
    script.write_text("DELETE FROM chats; CREATE TABLE half (x); NOT SQL;")
    scripts = migrations.scripts() | {version + 1: script}
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "scripts", lambda: scripts)
        with pytest.raises(FitroomError, match="syntax error"):
            Database(path).connection()
    assert titles(Database(path)) == ["later", "kept"]
    assert titles(Database(path.parent / "backups" / "fitroom-1.db")) == ["later", "kept"]
    assert migrations.version_of(Database(path).connection()) == version


def test_a_newer_store_is_refused_untouched(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 999")
    before = path.read_bytes()
    with pytest.raises(FitroomError, match="newer Fitroom"):
        Database(path).connection()
    assert path.read_bytes() == before
    assert Database(path).set_aside() is None


@pytest.mark.parametrize(
    "spoil",
    [lambda content: bytes(len(content)), lambda content: b"", lambda content: content[:5000]],
    ids=["zeros", "empty", "truncated"],
)
def test_a_damaged_store_is_set_aside_and_its_backup_restored(path, spoil):
    path.write_bytes(spoilt := spoil(path.read_bytes()))
    database = Database(path)
    assert titles(database) == []
    for _ in range(3):  # the new store's backups must not push the good one out
        database.back_up()
    damaged = Database(path).set_aside()
    assert (damaged.folder / "fitroom.db").read_bytes() == spoilt
    database.restore(damaged)
    assert (titles(database), database.set_aside()) == (["kept"], None)


@pytest.mark.parametrize(
    "use", [Database.back_up, lambda database: ChatStore(database).load(1)], ids=["backup", "read"]
)
def test_damage_found_in_use_never_reaches_the_backup(path, use):
    path.write_bytes(spoil_the_messages(path.read_bytes()))
    database = Database(path)
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(database.connection).result()
        with pytest.raises(FitroomError, match="damaged") as caught:
            use(database)
        if caught.value.code == "store_in_use":
            pytest.skip("this system moves no open file")
        database.restore(database.set_aside())
        assert other_thread.submit(titles, database).result() == ["kept"]


def test_a_store_that_cannot_be_moved_now_is_set_aside_at_the_next_start(path, monkeypatch):
    def in_use(*_):
        raise PermissionError

    path.write_bytes(spoil_the_messages(path.read_bytes()))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", in_use)
        with pytest.raises(FitroomError, match="start it again"):
            Database(path).back_up()
    assert titles(Database(path)) == []
    assert Database(path).set_aside().backup is not None


def test_a_restore_that_fails_or_is_repeated_changes_nothing(path, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path.write_bytes(b"spoilt")
    ChatStore(database := Database(path)).add_chats([conversation("since")])
    damaged = database.set_aside()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("fitroom.storage.database.add_rows_of", no_room)
        database.restore(damaged)
    assert titles(database) == ["since"]
    database.restore(damaged)
    with pytest.raises(FitroomError, match="already restored"):
        Database(path).restore(damaged)


def test_a_damaged_backup_gives_way_to_the_one_before(path):
    Database(path).back_up()
    for file in (path, path.parent / "backups" / "fitroom-1.db"):
        file.write_bytes(bytes(8192))
    database = Database(path)
    database.connection()
    database.restore(database.set_aside())
    assert titles(database) == ["kept"]


def test_a_full_disk_is_named_and_loses_nothing(path):
    database = Database(path)
    database.connection().execute("PRAGMA max_page_count = 1")
    with pytest.raises(FitroomError, match="disk is full"):
        ChatStore(database).add_chats([conversation("big " * 100_000)])
    assert titles(database) == ["later", "kept"]


def test_several_processes_can_create_and_write_it_at_once(tmp_path):
    script = (
        "import sys, pathlib\n"
        "from fitroom.storage.database import Database\n"
        "database = Database(pathlib.Path(sys.argv[1]))\n"
        "for _ in range(20):\n"
        "    with database.transaction() as db:\n"
        "        db.execute('INSERT INTO chats (created_at, updated_at) VALUES (0, 0)')\n"
    )
    path = tmp_path / "fitroom.db"
    writers = [subprocess.Popen([sys.executable, "-c", script, path]) for _ in range(3)]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert Database(path).connection().execute("SELECT count(*) FROM chats").fetchone()[0] == 60
