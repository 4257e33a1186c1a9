"""Records to batches of a few fixed shapes, in NumPy: sampling, packing, bucketing and loading."""
