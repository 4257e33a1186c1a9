"""The train step, the optimizers, compiling, checkpoints, and the loop around them."""
