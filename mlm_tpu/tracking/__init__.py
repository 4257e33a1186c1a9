"""Where metrics go: the console, metrics.jsonl, TensorBoard and the HTML report."""
