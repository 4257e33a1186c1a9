"""From parts to a store: the holdout, deduplication and the index."""
