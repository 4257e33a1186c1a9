# A T5 1.1 of 2 + 2 layers, to try a corpus on a laptop.
tokenizer:
  vocab_size: 8000
model:
  arch: t5
  layers: 2
  width: 256
  heads: 4
  ffn: 512
  feed_forward_proj: gated-gelu
  tie_word_embeddings: false
batch:
  max_length: 512
  tokens: 4096
optimizer:
  name: adafactor
  lr: 2e-2
  weight_decay: 0
train:
  epochs: 3
