"""Files to records to tokens, in a memory-mapped store."""
