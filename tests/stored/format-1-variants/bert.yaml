# AdamW, two buckets, whole words, and long records that are split.
output_dir: run
seed: 7
data:
  train: data/a.txt
  holdout: 0.1
  cache_dir: cache
tokenizer: {vocab_size: 90}
model: {arch: bert, layers: 2, width: 8, heads: 2, ffn: 8, dropout: 0.1, attention_dropout: 0.2, scan: true}
objective: {whole_word: true, rate: 0.3}
batch: {buckets: [24, 48], tokens: 192}
optimizer: {name: adamw, schedule: cosine, lr: 1e-2, warmup_steps: 1, decay_steps: 7}
train: {steps: 2, log_every: 1}
