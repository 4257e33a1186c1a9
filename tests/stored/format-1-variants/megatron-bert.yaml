# A mixture by temperature, gradient accumulation and both hooks.
output_dir: run
data:
  train: [data/a.txt, data/b.txt]
  temperature: 3
  holdout: 0.1
  transform: data/hooks.py:drop_moths
  cache_dir: cache
tokenizer: {vocab_size: 120, lowercase: true}
model: {arch: megatron-bert, layers: 2, width: 8, heads: 2, ffn: 8, dropout: 0.1}
objective: {collate: data/hooks.py:hide_a_token}
batch: {max_length: 32, tokens: 160, accumulate: 2}
optimizer: {schedule: rsqrt, lr: 1e-2, warmup_steps: 1, decay_steps: 7}
train: {steps: 2, log_every: 1}
