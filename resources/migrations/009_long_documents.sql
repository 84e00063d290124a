ALTER TABLE attachments ADD COLUMN sections TEXT;  -- JSON: where its pages, sheets or files lie
ALTER TABLE attachments ADD COLUMN unit TEXT NOT NULL DEFAULT '';
ALTER TABLE attachments ADD COLUMN reading TEXT NOT NULL DEFAULT 'whole';
ALTER TABLE attachments ADD COLUMN digest TEXT;  -- of its data; null for images and earlier rows
CREATE INDEX attachments_by_digest ON attachments (digest);

-- What an embedding model made of each passage. The copies of a document share these rows.
CREATE TABLE passage_vectors (
    id INTEGER PRIMARY KEY,
    digest TEXT NOT NULL,
    model TEXT NOT NULL,
    start INTEGER NOT NULL,  -- in bytes of the document's text
    stop INTEGER NOT NULL,
    vector BLOB NOT NULL,    -- 16-bit floats, little-endian, of length 1
    UNIQUE (digest, model, start, stop)
);

-- Words can be recovered from vectors, so they go with the last copy of their document.
CREATE TRIGGER vectors_go_with_their_document AFTER DELETE ON attachments
WHEN NOT EXISTS (SELECT 1 FROM attachments WHERE digest = old.digest)
BEGIN
    DELETE FROM passage_vectors WHERE digest = old.digest;
END;
