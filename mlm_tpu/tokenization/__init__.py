"""Tokenizers: loading, training and encoding."""
