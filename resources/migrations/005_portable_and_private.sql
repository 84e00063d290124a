-- From here on, a path inside the data folder is stored as $FITROOM_HOME/…, in any table.

-- Flags such as --hf-token were once stored with the rest. storage/migrations.py has the function.
UPDATE profiles SET body = without_secret_flags(body);
UPDATE results SET body = without_secret_flags(body);

-- Both are null unless a text file was read as something other than UTF-8.
ALTER TABLE attachments ADD COLUMN encoding TEXT;
ALTER TABLE attachments ADD COLUMN original BLOB;  -- a draft's, so that it can be read as another
