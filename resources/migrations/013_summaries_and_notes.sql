ALTER TABLE attachments ADD COLUMN notes TEXT;  -- JSON: what was left out of its file
