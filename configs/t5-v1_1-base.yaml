# T5 1.1 base, 248M parameters (Raffel et al. 2020, with gated GELU and an untied head).
tokenizer:
  vocab_size: 32000
model:
  arch: t5
  layers: 12
  width: 768
  heads: 12
  ffn: 2048
  feed_forward_proj: gated-gelu
  tie_word_embeddings: false
batch:
  max_length: 512
  tokens: 65536         # 128 x 512
optimizer:
  name: adafactor
  lr: 1e-2
  schedule: rsqrt
  warmup_steps: 10000
  weight_decay: 0
  clip_norm: null       # Adafactor clips its own updates
train:
  steps: 524288
  eval_every: 5000
  save_every: 5000
launch:
  tpu: v5e-16
