name: Three losses that pair functions with their docstrings
base:
  task: contrastive
  model: {name: gpt-tiny, layers: 1}
  data: python-stdlib
  steps: 150
  batch_size: 64
  seq_len: 48
  eval_interval: 50
matrix:
  loss: [infonce, siglip, vicreg]
measure: [memory, throughput, convergence]
seeds: 3
tune: {trials: 5}
claims: [siglip-scaling, siglip-scaling-memory, siglip-scaling-communication]
