name: Seven optimizers, equally tuned
base:
  model: gpt-small
  data: python-stdlib
  steps: 150
  batch_size: 32
  seq_len: 128
  eval_interval: 50
matrix:
  optimizer: [adamw, lion, sophia, {name: prodigy, lr: 1}, schedule_free, soap, muon]
measure: [memory, time_to_target]
seeds: 3
tune: {trials: 5}
claims:
  - lion-state
  - lion-overhead
  - lion-quality
  - sophia-state
  - sophia-overhead
  - sophia-convergence
  - schedule-free-state
  - schedule-free-overhead
  - schedule-free-quality
  - prodigy-untuned
  - soap-state
  - soap-quality
  - muon-quality
  - wsd-quality
