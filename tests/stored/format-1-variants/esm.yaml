# Cropped proteins, a holdout by donor, and a test split.
output_dir: run
data:
  train: data/donors.csv
  test: data/proteins.fasta
  holdout: 0.2
  holdout_by: donor
  cache_dir: cache
tokenizer: {source: protein}
model: {arch: esm, layers: 2, width: 8, heads: 2, ffn: 8, dropout: 0.1}
batch: {max_length: 32, tokens: 128}
optimizer: {schedule: constant, lr: 1e-2, warmup_steps: 1, decay_steps: 7}
train: {steps: 2, log_every: 1}
