output_dir: run
seed: 0
data:
  format: null
  unit: null
  column: null
  join: null
  header: null
  delimiter: null
  encoding: null
  on_error: null
  transform: null
  max_records: null
  holdout_by: null
  train:
  - path: a.txt
    weight: 1.0
  - path: b.txt
    weight: 1.0
  validation: null
  test: null
  holdout: 0.1
  overlong: auto
  deduplicate: true
  temperature: null
  cache_dir: cache
  disk_limit_gb: null
tokenizer:
  source: null
  kind: wordpiece
  vocab_size: 60
  lowercase: false
model:
  arch: bert
  init_from: null
  layers: 2
  width: 8
  heads: 2
  head_dim: 4
  ffn: 8
  dropout: 0.1
  attention_dropout: null
  tie_word_embeddings: true
  attention: auto
  remat: auto
  scan: auto
objective:
  rate: 0.15
  mask_replace_prob: 0.8
  random_replace_prob: 0.1
  whole_word: false
  collate: null
batch:
  max_length: 32
  buckets: auto
  packing: segments
  tokens: 128
  accumulate: auto
optimizer:
  name: adamw
  lr: 0.01
  schedule: linear
  warmup_steps: null
  decay_steps: 20
  end_lr: 0.0
  weight_decay: 0.01
  b1: 0.9
  b2: 0.999
  eps: 1.0e-08
  clip_norm: 1.0
train:
  steps: 9
  epochs: null
  log_every: 1
  eval_every: 1000
  save_every: 1000
  save_every_minutes: 30.0
  save_total_limit: 3
  keep_best: 1
  early_stopping_patience: null
  precision: auto
  platform: auto
  profile_steps: null
mesh:
  fsdp: 1
  tensor: 1
  pmap: false
launch:
  tpu: null
  zone: null
  project: null
  spot: false
  reserved: false
  runtime_version: null
  service_account: null
  network: null
  subnetwork: null
  image: null
  packages: []
  retries: 10
  keep: false
