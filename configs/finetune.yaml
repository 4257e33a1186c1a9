# Fine-tune model.init_from on labelled data, with the settings that are usual for BERT.
data:
  holdout: 0.1
model:
  dropout: 0.1
objective:
  name: classification
batch:
  tokens: 2048
optimizer:
  name: adamw
  lr: 5e-5
train:
  epochs: 3
  eval_every: epoch
  save_total_limit: 1
