"""Building the parts of a token store: reading and tokenizing a corpus, in this process or in many."""
