"""How records are corrupted: masked LM and span corruption, in NumPy."""
