-- `body` is JSON: a Profile of profiles/profile.py, or a Result of measuring/results.py.
CREATE TABLE profiles (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    body TEXT NOT NULL
);

CREATE TABLE results (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    model TEXT NOT NULL,
    body TEXT NOT NULL
);
CREATE INDEX results_by_model ON results (model);
