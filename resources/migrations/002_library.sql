-- A GGUF on this computer. sha256 and facts hold while its size and time stay the same.
CREATE TABLE known_files (
    path BLOB PRIMARY KEY,  -- the system's own bytes, which need not be UTF-8
    root BLOB NOT NULL,  -- the folder that it was found under
    owner TEXT NOT NULL,
    title TEXT,  -- JSON: its owner's name for it
    size_bytes INTEGER NOT NULL,
    mtime_ns INTEGER NOT NULL,
    sha256 TEXT,  -- as computed here
    expected_sha256 TEXT,  -- as published
    facts TEXT NOT NULL,  -- JSON, from its header
    forgotten INTEGER NOT NULL DEFAULT 0
);

-- What each ref was when it was pulled, so that it runs without a network.
CREATE TABLE pulled_models (
    ref TEXT PRIMARY KEY COLLATE NOCASE,
    model TEXT NOT NULL  -- JSON
);

CREATE TABLE unfinished_pulls (
    ref TEXT PRIMARY KEY COLLATE NOCASE,
    model TEXT NOT NULL,  -- JSON
    vision INTEGER NOT NULL,
    state TEXT NOT NULL,  -- queued, paused or failed
    reason TEXT NOT NULL
);
