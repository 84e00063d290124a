ALTER TABLE attachments ADD COLUMN notes TEXT;  -- JSON: what was left out of its file

-- A summary of this message and of all before it, which the model is given in their place.
ALTER TABLE messages ADD COLUMN summary TEXT;
