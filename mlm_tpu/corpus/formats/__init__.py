"""One reader for each kind of file. `detecting.read` chooses among them."""
