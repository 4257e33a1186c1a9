# Pairs in two buckets, with a lower learning rate for the backbone, and the best step by a score.
extends: finetune
output_dir: run
data: {train: data/pairs.jsonl, column: text, pair: second, label: label, holdout: 0.2, cache_dir: cache}
model: {init_from: data/bert}
batch: {buckets: [12, 16], tokens: 128}
optimizer: {lr: 1e-2, backbone_lr: 1e-3, warmup_steps: 1, decay_steps: 7}
train: {steps: 2, log_every: 1, eval_every: 2, best_metric: accuracy}
