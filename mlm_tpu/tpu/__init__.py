"""TPU slices: what they are, compiling for them, and launching on them."""
