"""Downstream scores of a model: one file for each kind of `evaluations`."""
