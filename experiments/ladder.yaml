# The loss claims of optimizers and schedules, at three scales that a CPU can afford: about three
# core-hours. Each rung has four times the tokens and twice the batch of the one before, and the last
# makes less than one pass over the data.
# Lower rungs finish first, and the report of an interrupted run covers them.
name: Optimizers and schedules at three scales
base:
  model: gpt-tiny
  data: {name: python-stdlib, validation_tokens: 65536}
  seq_len: 64
  eval_interval: 250
ladder:
  - {tokens: 512k, batch_size: 16}
  - {tokens: 2048k, batch_size: 32}
  - {tokens: 8192k, batch_size: 64}
matrix:
  optimizer: [adamw, lion, {name: prodigy, lr: 1}, schedule_free, soap, muon]
include:
  - {schedule: wsd}
measure: [convergence]
seeds: 3
tune: {trials: [16, 5, 2], space: auto}
claims:
  - lion-quality
  - sophia-convergence
  - schedule-free-quality
  - prodigy-untuned
  - soap-quality
  - muon-quality
  - wsd-quality
