ALTER TABLE chats ADD COLUMN folder TEXT NOT NULL DEFAULT '';
ALTER TABLE messages ADD COLUMN calls TEXT;  -- JSON: an answer's tool calls, with their results
