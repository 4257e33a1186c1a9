# A mixture with two windows in an epoch, of a file that is cut into pieces. The next steps cross into the second.
output_dir: run
data:
  train: [{path: data/more-peptides.txt, weight: 99}, {path: data/proteins.fasta, weight: 1}]
  holdout: 0.001
  deduplicate: true
  cache_dir: cache
tokenizer: {source: protein}
model: {arch: esm, layers: 1, width: 8, heads: 2, ffn: 8, dropout: 0.1}
batch: {max_length: 32, tokens: 16384}
optimizer: {lr: 1e-3, decay_steps: 400}
train: {steps: 270, log_every: 2}
