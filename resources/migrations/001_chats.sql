CREATE TABLE chats (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    title TEXT NOT NULL DEFAULT '',
    pinned INTEGER NOT NULL DEFAULT 0,
    options TEXT NOT NULL DEFAULT '{}',   -- JSON: system prompt, sampling, thinking
    draft TEXT NOT NULL DEFAULT '',
    leaf_id INTEGER,                      -- a message on the branch that is shown
    left_out INTEGER NOT NULL DEFAULT 0,  -- how many of its first messages are not sent
    created_at REAL NOT NULL,             -- seconds since 1970, as every time here
    updated_at REAL NOT NULL,
    opened_at REAL NOT NULL DEFAULT 0,
    deleted_at REAL
);

CREATE TABLE messages (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    chat_id INTEGER NOT NULL REFERENCES chats ON DELETE CASCADE,
    parent_id INTEGER,  -- no foreign key: a cascade down a long chat would pass SQLite's depth limit
    role TEXT NOT NULL,
    ending TEXT NOT NULL,
    created_at REAL NOT NULL,
    stats TEXT,         -- JSON
    reasoning TEXT NOT NULL,
    content TEXT NOT NULL
);
CREATE INDEX messages_by_chat ON messages (chat_id);
CREATE INDEX messages_being_written ON messages (id) WHERE ending = 'writing';

CREATE TABLE attachments (
    id INTEGER PRIMARY KEY,
    chat_id INTEGER NOT NULL REFERENCES chats ON DELETE CASCADE,
    message_id INTEGER,  -- null while it belongs to the draft
    name TEXT NOT NULL,
    media_type TEXT NOT NULL,
    tokens INTEGER NOT NULL,
    counted INTEGER NOT NULL,
    data BLOB NOT NULL
);
CREATE INDEX attachments_by_chat ON attachments (chat_id);

-- The rowid is (chat id << 32) + message id, so hits are grouped by chat without a join.
CREATE VIRTUAL TABLE message_words USING fts5(
    words, tokenize = 'unicode61 remove_diacritics 2', prefix = '2 3'
);
