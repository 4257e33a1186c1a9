# ESM-2, 35M parameters.
extends: esm2-8m
model:
  layers: 12
  width: 480
  ffn: 1920
launch:
  tpu: v5e-32
