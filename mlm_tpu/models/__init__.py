"""The networks, in Flax NNX: a backbone and a head, built from the traits of an architecture. They know no files."""
