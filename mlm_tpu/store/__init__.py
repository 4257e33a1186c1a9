"""The token store: a corpus that is tokenized once, and its training and validation splits."""
