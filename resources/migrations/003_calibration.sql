-- What one engine has taught us on one machine. `value` is JSON, and `kind` says of what:
-- an observation, the corrections for one model at one context, or a shortfall.
CREATE TABLE calibration (
    machine TEXT NOT NULL,
    engine TEXT NOT NULL,
    kind TEXT NOT NULL,
    subject TEXT NOT NULL,
    value TEXT NOT NULL,
    recorded_at REAL NOT NULL,
    PRIMARY KEY (machine, engine, kind, subject)
);
