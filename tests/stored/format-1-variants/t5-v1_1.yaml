# T5 1.1 on a weighted mixture.
output_dir: run
data:
  train: [{path: data/a.txt, weight: 1}, {path: data/b.txt, weight: 2}]
  holdout: 0.1
  cache_dir: cache
tokenizer: {vocab_size: 340}
model: {arch: t5, layers: 2, decoder_layers: 3, width: 8, heads: 2, ffn: 8, dropout: 0.1, feed_forward_proj: gated-gelu, tie_word_embeddings: false, scan: true}
objective: {mean_noise_span_length: 2}
batch: {max_length: 32, tokens: 128}
optimizer: {name: adamw, lr: 1e-2, warmup_steps: 1, decay_steps: 7}
train: {steps: 2, log_every: 1}
