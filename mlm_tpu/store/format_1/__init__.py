"""Format 1 of the token store, for the runs that began with it."""
