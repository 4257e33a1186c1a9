"""The data half of each task, in NumPy: masking for masked LMs, and span corruption for T5."""
