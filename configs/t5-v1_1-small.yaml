# T5 1.1 small, 77M parameters.
extends: t5-v1_1-base
model:
  layers: 8
  width: 512
  heads: 6
  head_dim: 64
  ffn: 1024
launch:
  tpu: v5e-8
