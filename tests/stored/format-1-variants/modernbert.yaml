# Muon, concatenated rows, and a stack with a prefix, a scanned group and a suffix.
output_dir: run
data:
  train: data/a.txt
  holdout: 0.1
  cache_dir: cache
tokenizer: {vocab_size: 300}
model: {arch: modernbert, layers: 6, width: 8, heads: 2, ffn: 8, dropout: 0.1, local_attention: 8, global_attn_every_n_layers: 2, scan: true}
batch: {max_length: 32, packing: concat, tokens: 128}
optimizer: {name: muon, schedule: wsd, lr: 1e-2, warmup_steps: 1, decay_steps: 7}
train: {steps: 2, log_every: 1}
