output_dir: run
data:
  train: [{path: a.txt, weight: 1}, {path: b.txt, weight: 1}]
  holdout: 0.1
  deduplicate: true
  cache_dir: cache
tokenizer: {vocab_size: 60}
model: {layers: 2, width: 8, heads: 2, ffn: 8, dropout: 0.1}
batch: {max_length: 32, tokens: 128}
optimizer: {lr: 1e-2, decay_steps: 20}
train: {steps: 9, log_every: 1}
