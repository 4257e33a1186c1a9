# T5 1.0 on concatenated rows, wide enough for Adafactor to factor its statistics.
output_dir: run
data:
  train: data/a.txt
  holdout: 0.1
  cache_dir: cache
tokenizer: {vocab_size: 300, extra_ids: 8}
model: {arch: t5, layers: 1, width: 128, heads: 2, head_dim: 4, ffn: 128, dropout: 0.1}
batch: {max_length: 32, packing: concat, tokens: 128}
optimizer: {name: adafactor, lr: 1e-2, warmup_steps: 1, decay_steps: 7}
train: {steps: 2, log_every: 1}
