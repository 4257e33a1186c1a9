"""One training loop for each side of a comparison. Each runs in a process of its own, and prints JSON."""
