"""The stages that commands share. Each takes values and returns one.

`inputs.py` goes from a config to its sources and tokenizer, and `run_plan.py` from there to its dataset and batches.
Only `hosts.py` and `weights.py` import JAX.
"""
