"""Erases the words of whatever was deleted from every file of the data folder.

This rewrites the whole store, so it has a thread of its own, and gives way whenever a chat is to
be saved. What it leaves unfinished stays noted in the store, and is taken up at the next start.
"""

import threading
import time
from collections.abc import Callable

from fitroom.core.errors import FitroomError, explain
from fitroom.launch.server_settings import prompt_folder_of
from fitroom.storage import erasures
from fitroom.storage.app_log import blank_quoted_text
from fitroom.storage.database import GaveWay
from fitroom.storage.erasures import Deleted, Erasure
from fitroom.storage.workspace import Workspace

_FIRST_PAUSE_S = 0.2  # Deletions that follow each other this closely are erased together.
_LONGEST_PAUSE_S = 5
_PAUSE_AFTER_FAILURE_S = 60
_READER_WAIT_S = 3


def has_leftovers(workspace: Workspace) -> bool:
    """Return whether an earlier run ended before it had erased all that was deleted."""
    if not workspace.database.path.exists():
        return False
    with workspace.database.reading() as db:
        return bool(erasures.pending(db) or erasures.deleted_chats(db))


class Eraser:
    def __init__(
        self, workspace: Workspace, on_failure: Callable[[Exception], object] = lambda error: None
    ) -> None:
        self._workspace = workspace
        self._database = workspace.database
        self._on_failure = on_failure
        self._wanted = threading.Event()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="fitroom-eraser", daemon=True)
        # These say how far an attempt came, so that the next one does not begin again.
        self._indexed_for: Erasure | None = None
        self._rewritten_for: Erasure | None = None

    def erase_soon(self, with_typing: bool = False) -> None:
        """Begin to erase, if anything is due. Words that were cut from a draft can usually wait."""
        if any(with_typing or each.kind != Deleted.TYPING for each in self._pending()):
            self._wanted.set()
            if self._thread.ident is None:
                self._thread.start()

    def stop(self) -> None:
        """End the thread for good, once its attempt is over."""
        self._closing.set()
        self._wanted.set()
        if self._thread.is_alive():
            self._thread.join()

    def finish(self) -> bool:
        """End the thread, and erase all that is left. Return False if a reader prevents that."""
        self.stop()
        return self._erase(gives_way=False, reader_wait_s=_READER_WAIT_S)

    def _serve(self) -> None:
        pause_s = _FIRST_PAUSE_S
        has_reported = False
        while self._wanted.wait() and not self._closing.wait(pause_s):
            self._wanted.clear()
            try:
                is_done = self._erase(gives_way=True, reader_wait_s=0)
                pause_s = _FIRST_PAUSE_S if is_done else min(2 * pause_s, _LONGEST_PAUSE_S)
                has_reported = False
            except Exception as error:
                is_done = False
                pause_s = _PAUSE_AFTER_FAILURE_S
                if not has_reported:
                    self._on_failure(_not_erased(error))
                has_reported = True
            if not is_done or self._closing.is_set():
                self._wanted.set()
        self._database.disconnect()

    def _erase(self, gives_way: bool, reader_wait_s: float) -> bool:
        """Return whether everything that was due is erased."""
        due = self._pending()
        if not due:
            return True
        if self._rewritten_for != due[-1]:
            try:
                self._rewrite(due, gives_way)
            except GaveWay:
                return False
            self._rewritten_for = due[-1]
        deadline = time.monotonic() + reader_wait_s
        while not self._database.empty_journal():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.05)
        with self._database.transaction() as db:
            erasures.mark_done(db, due[-1].id)
        return True

    def _rewrite(self, due: list[Erasure], gives_way: bool) -> None:
        of_messages = [each for each in due if each.is_of_messages]
        if of_messages and self._indexed_for != of_messages[-1]:
            prompt_folder_of(self._workspace).clear(only_chats=True)
            blank_quoted_text(self._workspace.logs)
            with self._database.slow_work(gives_way) as db:
                erasures.rebuild_index(db)
            self._indexed_for = of_messages[-1]
        with self._database.slow_work(gives_way) as db:
            db.execute("VACUUM")
        self._database.erase_from_copies(due)

    def _pending(self) -> list[Erasure]:
        if self._database.connection().no_room:  # Nothing can be written until there is room.
            return []
        with self._database.reading() as db:
            return erasures.pending(db)


def _not_erased(error: Exception) -> Exception:
    if not isinstance(error, FitroomError | OSError):
        return error
    cause = explain(error)
    message = f"What you deleted is not erased from the disk yet. {cause.message}"
    return FitroomError(cause.code, message)
