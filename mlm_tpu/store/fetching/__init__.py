"""Getting a store's bytes, checked: from a mapped file, or from a bucket through a bounded disk cache."""
