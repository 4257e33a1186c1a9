"""TPU slices: their specifications, compiling for them ahead of time, and launching runs on them."""
