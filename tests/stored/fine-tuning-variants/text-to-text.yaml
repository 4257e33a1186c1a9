# T5 with a prefix, packed by the sizes of both input and target.
extends: finetune
output_dir: run
data: {train: data/texts.jsonl, column: text, label: label, holdout: 0.2, cache_dir: cache}
model: {init_from: data/t5}
objective: {name: text_to_text, source_prefix: "a "}
batch: {buckets: [32], max_target_length: 12, tokens: 128}
optimizer: {lr: 1e-2, warmup_steps: 1, decay_steps: 7}
train: {steps: 2, log_every: 1, eval_every: 2}
