# A small T5 that learns Python's language reference in minutes, on a CPU and offline.
data:
  train: demo://python-reference
  holdout: 0.05
tokenizer:
  vocab_size: 2048
model:
  arch: t5
  layers: 2
  width: 128
  heads: 2
  ffn: 256
  feed_forward_proj: gated-gelu
  tie_word_embeddings: false
batch:
  max_length: 128
  tokens: 2048
optimizer:
  name: adafactor
  lr: 2e-2
train:
  steps: 600
  log_every: 100
  eval_every: 200
