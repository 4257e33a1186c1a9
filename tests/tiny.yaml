data: {holdout: 0.05}
tokenizer: {vocab_size: 330}
model: {layers: 2, width: 32, heads: 2, ffn: 64, scan: true}
batch: {buckets: [32, 64], tokens: 320}
optimizer: {lr: 1e-2, warmup_steps: 2, decay_steps: 40}
train: {steps: 12, log_every: 1, eval_every: 4, save_every: 4}
