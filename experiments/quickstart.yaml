name: "Quickstart: three optimizers, bf16 and sharding"
base:
  model: gpt-tiny
  data: {name: python-stdlib, validation_tokens: 8192}
  steps: 120
  batch_size: 16
  seq_len: 32
  eval_interval: 20
matrix:
  optimizer: [adamw, lion, muon]
include:
  - {precision: bf16}
  - {parallelism: fsdp2}
seeds: 3
rounds: 3
tune: {trials: 5}
claims: [lion-state, lion-quality, muon-quality, checkpoint-memory, fsdp2-memory, no-sync]
