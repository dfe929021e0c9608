# The project's own regression gate: bytes and losses, never time. The learning rates are fixed and
# low, so that another processor's rounding moves a loss by far less than the threshold.
name: Bytes and losses that must not regress
base:
  model: {name: gpt-tiny, width: 32}
  data: {name: synthetic, validation_tokens: 1024}
  steps: 60
  batch_size: 8
  seq_len: 16
  eval_interval: 60
  device: cpu
  threads: 1
matrix:
  optimizer:
    - {name: adamw, lr: 0.01}
    - {name: lion, lr: 0.003}
    - {name: sophia, lr: 0.003, hessian_interval: 3}
    - {name: prodigy, lr: 1, d0: 0.001}
    - {name: schedule_free, lr: 0.01}
    - {name: soap, lr: 0.01, precondition_frequency: 3}
    - {name: muon, lr: 0.01, product_dtype: float32}
include:
  - {precision: [bf16, fp16]}
  - {parallelism: [ddp, fsdp2]}
  - {checkpointing: heavy_ops}
measure: [memory, communication, convergence]
seeds: 1
claims: [lion-state, no-sync]
gate: {bytes: 0.001, loss: 0.01}
