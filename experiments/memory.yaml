name: Activation memory against recomputation
base:
  model: {name: gpt-small, layers: 12}
  data: {name: python-stdlib, validation_tokens: 4096}
  optimizer: {name: adamw, lr: 0.002}
  steps: 30
  batch_size: 8
  seq_len: 128
  offload_threshold_mb: 0.1
matrix:
  checkpointing:
    - none
    - alternate
    - heavy_ops
    - {name: auto, budget: {sweep: [0.5, 0.25]}}
    - {name: all, segment_length: {sweep: [1, sqrt]}}
measure: [memory, throughput]
claims:
  - checkpoint-memory
  - checkpoint-overhead
  - checkpoint-quality
  - full-checkpoint-overhead
  - checkpoint-sqrt
  - offload-memory
