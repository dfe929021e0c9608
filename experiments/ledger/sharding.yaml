- id: fsdp2-memory
  documented: FSDP2's weights, gradients and optimizer state fall linearly with ranks
  metric: state_bytes
  beside: [peak_bytes]
  baseline: {parallelism: {name: fsdp2, ranks: 1}}
  cases:
    - {cell: {parallelism: {name: fsdp2, ranks: 2}}, figure: 0.5}
    - {cell: {parallelism: {name: fsdp2, ranks: 4}}, figure: 0.25}
  kind: within
  relative_tolerance: 0.05

- id: fsdp2-overhead
  documented: FSDP2 adds minimal step time to DDP
  device: gpu
  metric: step_s
  cell: {parallelism: {name: fsdp2, ranks: 2}}
  baseline: {parallelism: {name: ddp, ranks: 2}}
  unit: overhead
  kind: at_most
  figure: 0
  tolerance: 10

- id: fsdp2-quality
  documented: FSDP2 has no impact on quality
  metric: val_loss
  cell: {parallelism: {name: fsdp2, ranks: 4, ranks_per_node: 2, reduce_dtype: bf16}}
  baseline: {parallelism: single}
  unit: overhead
  kind: at_most
  figure: 0
  tolerance: 1

- id: zeropp-communication
  documented: ZeRO++ sends 4x less between nodes than 16-bit FSDP2
  metric: cross_node_bytes
  beside: [comm_bytes]
  cell: &zeropp
    parallelism: {name: zero++, ranks: 4, ranks_per_node: 2, reduce_dtype: bf16}
  baseline: &fsdp2
    parallelism: {name: fsdp2, ranks: 4, ranks_per_node: 2, reduce_dtype: bf16}
    precision: bf16
  unit: factor
  kind: at_least
  figure: 4
  relative_tolerance: 0.05

- id: zeropp-overhead
  documented: ZeRO++ adds no step time to FSDP2
  device: gpu
  metric: step_s
  cell: *zeropp
  baseline: *fsdp2
  unit: overhead
  kind: at_most
  figure: 0
  tolerance: 5

- id: zeropp-quality
  documented: ZeRO++ has no impact on quality
  metric: val_loss
  cell: *zeropp
  baseline: *fsdp2
  unit: overhead
  kind: at_most
  figure: 0
  tolerance: 1

- id: zeropp-differences-quality
  documented: ZeRO++ with weight differences in 2 bits has no impact on quality
  origin: nexus
  metric: val_loss
  cell:
    parallelism: {name: zero++, ranks: 4, ranks_per_node: 2, reduce_dtype: bf16, difference_bits: 2}
  baseline: *fsdp2
  unit: overhead
  kind: at_most
  figure: 0
  tolerance: 1

- id: zeropp-differences-8x8
  documented: ZeRO++ with weight differences in 2 bits sends 8x less between 8 nodes of 8
  origin: nexus
  metric: cross_node_bytes
  beside: [comm_bytes, peak_bytes]
  baseline:
    model: llama-7b
    estimate: true
    device: h100
    precision: bf16
    optimizer: adamw
    checkpointing: all
    seq_len: 4096
    batch_size: 64
    parallelism: {name: fsdp2, ranks: 64, ranks_per_node: 8, reduce_dtype: bf16}
  cell:
    parallelism: {name: zero++, ranks: 64, ranks_per_node: 8, reduce_dtype: bf16, difference_bits: 2}
  unit: factor
  kind: at_least
  figure: 8
