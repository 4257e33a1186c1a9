"""The networks, in Flax NNX. They know nothing of files or devices."""
