# ESM-1nv, 44M parameters, by the recipe of BioNeMo's tutorial on the Observed Antibody Space.
# Name the three splits, as in: data.train=oas/train/x[000..005].csv data.validation=... data.test=...
data:
  header: 1
  column: 1             # counted from 0. In the tutorial's own files this column is DNA, not amino acids.
tokenizer:
  source: protein       # or BioNeMo's protein_sequence_sentencepiece.model
model:
  arch: megatron-bert
  layers: 6
  width: 768
  heads: 12
  ffn: 3072
  dropout: 0.1
objective:
  rate: 0.1
  mask_replace_prob: 0.5
  random_replace_prob: 0.5
batch:
  max_length: 512
  tokens: 32768
optimizer:
  name: adamw
  lr: 2e-4
  b1: 0.9
  b2: 0.98
  weight_decay: 0.01
  schedule: cosine
  warmup_steps: 500
  decay_steps: 950000   # so the last 50,000 steps are at end_lr; move it with train.steps
  end_lr: 2e-5
train:
  steps: 1000000
  keep_best: 3
launch:
  tpu: v5e-4
