-- The most memory that was free for a launch on each day. `pool` is RAM, or one of the cards.
CREATE TABLE free_memory (
    machine TEXT NOT NULL,
    pool TEXT NOT NULL,
    day INTEGER NOT NULL,   -- since 1970
    free_mib INTEGER NOT NULL,
    PRIMARY KEY (machine, pool, day)
);

-- What was recommended last. `subject` is a digest of the question, and `value` is JSON: a
-- LastPick of fitting/last_picks.py.
CREATE TABLE picks (
    subject TEXT PRIMARY KEY,
    value TEXT NOT NULL
);
