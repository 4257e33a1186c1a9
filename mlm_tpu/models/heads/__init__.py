"""Heads with their losses: the model half of each task."""
