# A small ESM-2 for antibodies, from units of the Observed Antibody Space as they are shipped.
data:
  column: sequence_alignment_aa*    # the amino acids of an unpaired unit, or both chains of a paired one
  deduplicate: true
  # join: "."                       # heavy and light chain as one record
  # holdout_by: file                # or Subject, so that no donor is on both sides
tokenizer:
  source: protein
model:
  arch: esm
  layers: 6
  width: 320
  heads: 5
  ffn: 1280
batch:
  max_length: 256
  tokens: 32768
optimizer:
  name: adamw
  lr: 4e-4
  b2: 0.98
train:
  epochs: 10
launch:
  tpu: v5e-4
