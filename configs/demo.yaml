# A small ModernBERT that learns Python's language reference in minutes, on a CPU and offline.
data:
  train: demo://python-reference
  holdout: 0.05
tokenizer:
  vocab_size: 2048
model:
  arch: modernbert
  layers: 3
  width: 128
  heads: 2
  ffn: 256
  local_attention: 8
batch:
  max_length: 128
  tokens: 2048
optimizer:
  name: muon
  lr: 4e-3
train:
  steps: 600
  log_every: 100
  eval_every: 200
