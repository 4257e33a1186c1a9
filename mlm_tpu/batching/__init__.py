"""Records to batches of a few fixed shapes, in NumPy."""
