# RoBERTa-base, 125M parameters (Liu et al. 2019).
tokenizer:
  vocab_size: 50265
model:
  arch: roberta
  layers: 12
  width: 768
  heads: 12
  ffn: 3072
  dropout: 0.1
batch:
  max_length: 512
  tokens: 4194304       # 8,192 x 512
optimizer:
  name: adamw
  lr: 6e-4
  schedule: linear
  warmup_steps: 24000
  weight_decay: 0.01
  b2: 0.98
  eps: 1e-6
  clip_norm: null
train:
  steps: 500000
launch:
  tpu: v5e-256
