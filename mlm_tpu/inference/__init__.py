"""Using a model: filling blanks, embedding and scoring."""
