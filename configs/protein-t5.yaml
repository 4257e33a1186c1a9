# T5 1.1 small for protein sequences, with one token per residue.
tokenizer:
  source: protein
model:
  arch: t5
  layers: 8
  width: 512
  heads: 6
  head_dim: 64
  ffn: 1024
  feed_forward_proj: gated-gelu
  tie_word_embeddings: false
batch:
  max_length: 512
  tokens: 65536
optimizer:
  name: adafactor
  lr: 1e-2
  weight_decay: 0
train:
  epochs: 10
launch:
  tpu: v5e-8
