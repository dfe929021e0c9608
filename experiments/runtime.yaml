name: Compilation and runtime options
base:
  model: gpt-small
  data: {name: python-stdlib, validation_tokens: 8192}
  batch_size: 8
  seq_len: 128
matrix:
  compile: [none, default]
include:
  - {compile: reduce-overhead}
measure: [memory, throughput]
claims:
  - compile-transformer
  - compile-cnn
  - flash-memory
  - flash-speed
  - inference-mode
  - fused-optimizer
  - zero-grad-none
  - eval-interval
  - loader-workers
  - no-sync
