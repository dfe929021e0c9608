# The claims that need a GPU and run on one. FSDP2's and ZeRO++'s overheads need several, and are in
# `claims`. Compilation takes most of the time, so add --time-limit to run it in parts.
name: The claims that need one GPU
base:
  model: gpt2-124m
  data: {name: python-stdlib, validation_tokens: 16384}
  precision: bf16
  batch_size: 16
  seq_len: 1024
  device: cuda
measure: [throughput]
claims:
  - lion-overhead
  - sophia-overhead
  - schedule-free-overhead
  - checkpoint-overhead
  - offload-memory
  - fused-optimizer
  - flash-speed
  - compile-transformer
  - compile-cnn
  - fp8-overhead
  - mxfp8-overhead
