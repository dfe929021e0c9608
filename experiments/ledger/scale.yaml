# Claims about large GPU clusters. Their cells are estimated.

# 84 GB is 12 bytes for each of 7 billion parameters.
- id: fsdp2-7b
  documented: FSDP2 holds a 7B model in 84, 42, 21 and 10.5 GB on 1, 2, 4 and 8 GPUs
  metric: state_bytes
  beside: [peak_bytes]
  baseline: &llama-7b
    model: llama-7b
    estimate: true
    device: h100
    precision: bf16
    optimizer: adamw
    checkpointing: all
    seq_len: 4096
    batch_size: 8
  cases:
    - {cell: {parallelism: {name: fsdp2, ranks: 1}}, figure: 84}
    - {cell: {parallelism: {name: fsdp2, ranks: 2}}, figure: 42}
    - {cell: {parallelism: {name: fsdp2, ranks: 4}}, figure: 21}
    - {cell: {parallelism: {name: fsdp2, ranks: 8}}, figure: 10.5}
  unit: GB
  kind: at_most
  relative_tolerance: 0.05

- id: zeropp-communication-8x8
  documented: ZeRO++ sends 4x less between 8 nodes of 8 than 16-bit FSDP2
  metric: cross_node_bytes
  beside: [comm_bytes, peak_bytes]
  baseline:
    <<: *llama-7b
    batch_size: 64
    parallelism: {name: fsdp2, ranks: 64, ranks_per_node: 8, reduce_dtype: bf16}
  cell: {parallelism: {name: zero++, ranks: 64, ranks_per_node: 8, reduce_dtype: bf16}}
  unit: factor
  kind: at_least
  figure: 4
  relative_tolerance: 0.05

# The documented values name no model, so their ratios are evaluated.
- id: cp-32k
  documented: At 32K tokens, context parallelism holds 24, 6, 3 and 1.5 GB on 1, 4, 8 and 16 GPUs
  metric: activation_bytes
  beside: [peak_bytes]
  baseline: &one-sequence
    <<: *llama-7b
    model: llama-1b
    checkpointing: none
    batch_size: 1
    seq_len: 32768
    parallelism: single
  cases:
    - {cell: {parallelism: {name: cp, ranks: 4}}, figure: 0.25}
    - {cell: {parallelism: {name: cp, ranks: 8}}, figure: 0.125}
    - {cell: {parallelism: {name: cp, ranks: 16}}, figure: 0.0625}
  kind: at_most
  relative_tolerance: 0.05

- id: cp-32k-length
  documented: Memory that fits 32K tokens on 1 GPU fits 128K, 256K and 512K on 4, 8 and 16 GPUs
  metric: peak_bytes
  beside: [activation_bytes]
  baseline: *one-sequence
  cases:
    - {cell: {parallelism: {name: cp, ranks: 4}, seq_len: 131072}}
    - {cell: {parallelism: {name: cp, ranks: 8}, seq_len: 262144}}
    - {cell: {parallelism: {name: cp, ranks: 16}, seq_len: 524288}}
  kind: at_most
  figure: 1
  relative_tolerance: 0.05

# On two nodes of 8. With a `budget`, this cell in a matrix gives the fewest GPUs.
- id: cp-million
  documented: Context parallelism trains on a million tokens (a 7B model, on 80 GB GPUs)
  metric: peak_bytes
  beside: [activation_bytes]
  baseline: {<<: *llama-7b, batch_size: 1, seq_len: 1048576}
  cell: {parallelism: {name: fsdp2, ranks: 16, cp: 16}}
  unit: GB
  kind: at_most
  figure: 80
