# Everything has a default. `nexus-bench list` shows the settings, names and options, and
# `nexus-bench schema` prints a JSON Schema for your editor.
name: My first matrix

base:                         # every cell starts from these settings
  model: gpt-tiny             # or with options: {name: gpt-tiny, layers: 4}
  data: python-stdlib
  steps: 200
  batch_size: 16              # global, so that every parallelism sees the same data
  seq_len: 64

matrix:                       # every combination is a cell; any setting can be an axis
  optimizer:
    - adamw
    - {name: lion, weight_decay: {sweep: [0.3, 1.0]}}
  # precision: [fp32, bf16]
  # parallelism: [single, {name: fsdp2, ranks: 2}]

# exclude: [{optimizer: lion, precision: bf16}]
# include: [{accumulation: 4}]

baseline: {optimizer: adamw}  # each cell is compared with the one that shares its other axes
measure: [memory, throughput, communication, convergence]   # time_to_target is a fifth
seeds: 3                      # a count, or a list
tune: {trials: 5}             # an equal learning-rate search for each cell that gives no lr
claims: [lion-state]          # IDs from the claim catalog, or inline definitions
