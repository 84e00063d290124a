-- A row says that something was deleted, and that its words may still be in some file. It is written
-- with the deletion, and removed when they are in none. storage/erasures.py explains the kinds.
CREATE TABLE erasures (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    kind TEXT NOT NULL,
    chat_id INTEGER,    -- null where it may have been any chat, and 0 for one of another store
    message_id INTEGER
);

-- The folders in damaged/ whose backup this store was restored from, and that backup's last ids.
CREATE TABLE restored_from (
    folder TEXT PRIMARY KEY,
    last_chat_id INTEGER NOT NULL,
    last_message_id INTEGER NOT NULL
);

-- Earlier formats left the words of what they deleted behind.
INSERT INTO erasures (kind) SELECT 'earlier' FROM sqlite_sequence WHERE name = 'chats';
