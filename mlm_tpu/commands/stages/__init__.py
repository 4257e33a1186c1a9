"""The stages that commands share, from a config to what is trained.

`inputs.py` goes from a config to its sources and tokenizer, and `run_plan.py` from there to its dataset and batches.
Only `hosts.py` and `weights.py` import JAX.
"""
