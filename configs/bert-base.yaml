# BERT-base, uncased, 110M parameters (Devlin et al. 2019), without next-sentence prediction.
tokenizer:
  vocab_size: 30522
  lowercase: true
model:
  arch: bert
  layers: 12
  width: 768
  heads: 12
  ffn: 3072
  dropout: 0.1
batch:
  max_length: 512
  tokens: 131072        # 256 x 512
optimizer:
  name: adamw
  lr: 1e-4
  schedule: linear
  warmup_steps: 10000
  weight_decay: 0.01
  eps: 1e-6
train:
  steps: 1000000
  eval_every: 5000
  save_every: 5000
launch:
  tpu: v5e-16
