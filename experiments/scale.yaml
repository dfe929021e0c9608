name: A 7B model on 80 GB GPUs
base:
  model: llama-7b
  estimate: true
  device: h100
  precision: bf16
  checkpointing: all
  batch_size: 8
  seq_len: 4096
matrix:
  optimizer: [adamw, lion]
  parallelism: {name: fsdp2, ranks: {sweep: [1, 2, 4, 8]}}
include:
  # Two more recipes that may meet the documented values of fsdp2-7b.
  - parallelism: &ends {name: fsdp2, ranks: {sweep: [1, 8]}}
    precision: {name: bf16, master_weights: false}
  - {parallelism: *ends, state_bits: 8}

  # One GPU: first the activations shrink, and then the state.
  - {parallelism: single, checkpointing: none}
  - {parallelism: single, checkpointing: none, accumulation: 8}
  - {parallelism: single, checkpointing: [heavy_ops, all]}
  - {parallelism: single, state_bits: 8, optimizer: [adamw, lion]}
  - parallelism: single
    state_bits: 8
    optimizer: lion
    precision: {name: bf16, master_weights: false}
    step_in_backward: [false, true]

  # A million tokens in one sequence. The budget finds the fewest GPUs.
  - {parallelism: {name: fsdp2, ranks: 16, cp: 16}, batch_size: 1, seq_len: 1048576}
budget: 80GB
seeds: 1
claims: [fsdp2-7b, cp-million]
