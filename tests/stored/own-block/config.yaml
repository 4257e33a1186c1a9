# An own block and an extra loss. It was trained for two steps on the lines of ../recipe-variants/data/b.txt, as a list.
output_dir: run
data: {holdout: 0, cache_dir: cache}
tokenizer: {vocab_size: 300}
model: {arch: modernbert, layers: 2, width: 8, heads: 2, ffn: 8, dropout: 0.1, block: "run/block_code/my.py:Block"}
objective: {extra_loss: "run/block_code/my.py:loss"}
batch: {buckets: [32], tokens: 128}
optimizer: {lr: 1e-2, warmup_steps: 1, decay_steps: 7}
train: {steps: 2, log_every: 1}
