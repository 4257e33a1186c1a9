"""Files to records: finding a source's files, one reader for each format, and the user's hooks."""
