# A frozen backbone, which has no optimizer state, on sentences of which some are split.
extends: finetune
output_dir: run
data: {train: data/tags.conll, holdout: 0.2, cache_dir: cache}
model: {init_from: data/bert, freeze_backbone: true}
objective: {name: tagging}
batch: {buckets: [12], tokens: 128}
optimizer: {lr: 1e-2, warmup_steps: 1, decay_steps: 7}
train: {steps: 2, log_every: 1, eval_every: 2}
