name: Checkpoint resumption and the initial loss
base:
  model: gpt-tiny
  data: {name: python-stdlib, validation_tokens: 8192}
  steps: 40
  eval_interval: 20
matrix:
  restart: [false, true]
measure: [convergence]
seeds: 3
claims: [initial-loss, resume]
