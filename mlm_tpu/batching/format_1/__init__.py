"""Batch order 1, for the runs that began with it. It holds every record's length, and must never change."""
