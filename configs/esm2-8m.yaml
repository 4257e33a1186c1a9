# ESM-2, 8M parameters (Lin et al. 2023), for protein sequences.
tokenizer:
  source: protein
model:
  arch: esm
  layers: 6
  width: 320
  heads: 20
  ffn: 1280
batch:
  max_length: 1024
  tokens: 2097152       # the paper's; lower it for a small corpus
optimizer:
  name: adamw
  lr: 4e-4
  schedule: linear
  warmup_steps: 2000
  decay_steps: 450000
  end_lr: 4e-5
  weight_decay: 0.01
  b2: 0.98
train:
  steps: 500000
launch:
  tpu: v5e-16
