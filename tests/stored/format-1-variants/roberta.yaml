# LAMB, one record per row, truncation and deduplication.
output_dir: run
data:
  train: data/a.txt
  holdout: 0.1
  overlong: truncate
  deduplicate: true
  cache_dir: cache
tokenizer: {vocab_size: 330}
model: {arch: roberta, layers: 2, width: 8, heads: 2, ffn: 8, dropout: 0.1, tie_word_embeddings: false}
batch: {max_length: 32, packing: none, tokens: 128}
optimizer: {name: lamb, schedule: polynomial, power: 2, lr: 1e-2, warmup_steps: 1, decay_steps: 7}
train: {steps: 2, log_every: 1}
