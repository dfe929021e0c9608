- id: checkpoint-memory
  documented: Selective checkpointing saves 50-90% of the activations
  metric: activation_bytes
  beside: [peak_bytes]
  cell: {checkpointing: heavy_ops}
  baseline: {checkpointing: none}
  unit: saving
  kind: at_least
  figure: 50
  tolerance: 2

- id: checkpoint-overhead
  documented: Selective checkpointing adds 30% to the step time
  device: gpu
  metric: step_s
  beside: [flops]
  cell: {checkpointing: heavy_ops}
  baseline: {checkpointing: none}
  unit: overhead
  kind: at_most
  figure: 30

- id: checkpoint-quality
  documented: Selective checkpointing has no impact on quality
  metric: val_loss
  cell: {checkpointing: heavy_ops}
  baseline: {checkpointing: none}
  unit: overhead
  kind: within
  figure: 0
  tolerance: 1

- id: full-checkpoint-overhead
  documented: Checkpointing every block adds 33% compute
  metric: flops
  cell: {checkpointing: {name: all, segment_length: 1}}
  baseline: {checkpointing: none}
  unit: overhead
  kind: at_most
  figure: 33

- id: checkpoint-sqrt
  documented: With segments, activation memory grows as the square root of depth (2x for 4x layers)
  metric: activation_bytes
  beside: [peak_bytes]
  cell: {model: {layers: 36}}
  baseline: {checkpointing: {name: all, segment_length: sqrt}, model: {layers: 9}}
  kind: at_most
  figure: 2
  relative_tolerance: 0.05

- id: offload-memory
  documented: Offloading frees 50% or more of the device's activations
  device: gpu
  metric: activation_bytes
  beside: [peak_bytes]
  cell: {offload: true}
  baseline: {offload: false}
  unit: saving
  kind: at_least
  figure: 50
  tolerance: 2
