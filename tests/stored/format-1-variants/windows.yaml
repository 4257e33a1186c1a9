# Two windows in an epoch. The next steps cross into the second.
output_dir: run
data:
  train: data/peptides.txt
  holdout: 0.001
  cache_dir: cache
tokenizer: {source: protein}
model: {arch: bert, layers: 1, width: 8, heads: 2, ffn: 8, dropout: 0.1}
batch: {max_length: 32, tokens: 24576}
optimizer: {lr: 1e-3, decay_steps: 200}
train: {steps: 94, log_every: 2}
