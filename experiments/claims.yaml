# The catalog's claims, except for the optimizers' and schedules' losses, which `ladder` tests. Three
# seeds and five rounds are a pilot: to get publishable verdicts, run it again with --pilot. Each
# group has the scale that its metric needs and 2 cores can afford.
name: The documented performance table
base:
  model: gpt-tiny
  data: {name: python-stdlib, validation_tokens: 32768}
  steps: 500
  eval_interval: 125
  batch_size: 16
  seq_len: 64
matrix:
  optimizer: [adamw, lion, sophia, {name: prodigy, lr: 1}, schedule_free, soap, muon]
measure: [memory, throughput]
seeds: 3
tune: {trials: 5}
claims:
  - smallest-quality
  - initial-loss

  # Precisions are compared at one fixed learning rate.
  - base: {optimizer: {lr: 0.001}, steps: 250}
    claims:
      - bf16-no-scaler
      - fp8-quality
      - fp8-quality-master
      - mxfp8-quality
      - mxfp8-quality-master
      - mxfp4-quality
      - mxfp4-quality-master
      - fp4-rounding
      - mxfp8-accuracy

  # Techniques that should not change the updates.
  - base: {optimizer: {lr: 0.001}, steps: 150}
    claims: [checkpoint-quality, accumulation, resume]
  - base: {optimizer: {lr: 0.001}, steps: 150, precision: bf16}
    claims: [fsdp2-quality, zeropp-quality, zeropp-differences-quality, cp-quality]

  # Memory and time, on a model whose step is compute-bound.
  - base: &small
      model: gpt-small
      data: {validation_tokens: 8192}
      batch_size: 8
      seq_len: 128
      eval_interval: none
    claims:
      - lion-state
      - lion-overhead
      - sophia-state
      - sophia-overhead
      - schedule-free-state
      - schedule-free-overhead
      - soap-state
      - fp8-weights
      - fp8-weights-master
      - mxfp8-weights
      - mxfp8-weights-master
      - mxfp8-weights-fp32
      - mxfp8-weights-fp32-master
      - fp4-weights
      - fp4-weights-master
      - fp8-overhead
      - mxfp8-overhead
      - fsdp2-memory
      - fsdp2-overhead
      - zeropp-communication
      - zeropp-overhead
      - cp-memory
      - cp-communication
      - compile-transformer
      - compile-cnn
      - flash-memory
      - flash-speed
      - inference-mode
      - fused-optimizer
      - zero-grad-none
      - eval-interval
  - base: {<<: *small, parallelism: {name: ddp, ranks: 2}}
    claims: [no-sync]

  # Deep enough that the blocks outweigh the embedding and the head.
  - base: &deep {<<: *small, model: {name: gpt-small, layers: 12}}
    claims:
      - smallest-bytes
      - checkpoint-memory
      - checkpoint-overhead
      - full-checkpoint-overhead
      - checkpoint-sqrt
  - base: {<<: *deep, offload_threshold_mb: 0.1}
    claims: [offload-memory]

  - base: {model: {layers: 1}, eval_interval: none}
    claims: [siglip-scaling, siglip-scaling-memory, siglip-scaling-communication]
  - base: {teacher: gpt-small, eval_interval: none}
    claims: [teacher-cache]

  # One thread trains, so that a core is free for the workers.
  - base:
      task: classify
      model: resnet-tiny
      data: nexus_bench.workloads.jpegs:Jpegs
      eval_interval: none
      threads: 1
    claims: [loader-workers]

  # These name their own model and GPUs, and are estimated.
  - fsdp2-7b
  - zeropp-communication-8x8
  - zeropp-differences-8x8
  - cp-32k
  - cp-32k-length
  - cp-million
