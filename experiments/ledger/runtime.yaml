- id: accumulation
  documented: Gradient accumulation is equivalent to one large batch
  metric: val_loss
  cell: {accumulation: 4}
  baseline: {accumulation: 1}
  unit: overhead
  kind: within
  figure: 0
  tolerance: 1

- id: no-sync
  documented: With no_sync, DDP exchanges gradients once a step, however many micro-batches
  metric: comm_bytes
  cell: {accumulation: 4}
  baseline: {parallelism: {name: ddp, no_sync: true}, accumulation: 1}
  kind: within
  figure: 1
  tolerance: 0.05

- id: compile-transformer
  documented: torch.compile trains a transformer 1.3-1.8x as fast, on an A100
  device: gpu
  metric: step_s
  cell: {compile: default}
  baseline: {compile: none}
  unit: factor
  kind: at_least
  figure: 1.3
  tolerance: 0.015

- id: compile-cnn
  documented: torch.compile trains a CNN 1.2-1.5x as fast, on an A100
  device: gpu
  metric: step_s
  cell: {compile: default}
  baseline: {task: classify, model: resnet-tiny, data: shapes, batch_size: 64, compile: none}
  unit: factor
  kind: at_least
  figure: 1.2
  tolerance: 0.01

- id: flash-memory
  documented: With flash attention, activations grow linearly with length
  metric: activation_bytes
  beside: [peak_bytes]
  cell: {seq_len: 2048}
  baseline: {attention: flash, seq_len: 512, batch_size: 2}
  kind: at_most
  figure: 4
  relative_tolerance: 0.05

- id: flash-speed
  documented: Flash attention is 2-4x as fast as the math backend on long sequences
  device: gpu
  metric: step_s
  beside: [activation_bytes]
  cell: {attention: flash}
  baseline: {attention: math, seq_len: 2048, batch_size: 2}
  unit: factor
  kind: at_least
  figure: 2
  tolerance: 0.05

- id: inference-mode
  documented: A forward pass is 5-10% faster under inference_mode than under no_grad
  metric: eval_s
  cell: {eval_mode: inference_mode}
  baseline: {eval_mode: no_grad}
  unit: factor
  kind: at_least
  figure: 1.05
  tolerance: 0.0025

- id: fused-optimizer
  documented: AdamW's fused step beats foreach, which beats the loop
  device: gpu
  metric: update_s
  beside: [step_s]
  cases:
    - cell: {optimizer: {implementation: fused}}
      baseline: {optimizer: {name: adamw, implementation: foreach}}
    - cell: {optimizer: {implementation: foreach}}
      baseline: {optimizer: {name: adamw, implementation: loop}}
  kind: better

- id: zero-grad-none
  documented: Setting gradients to None is faster than zeroing them in place
  metric: step_s
  beside: [peak_bytes]
  cell: {zero_grad: set_to_none}
  baseline: {zero_grad: in_place}
  kind: better

- id: eval-interval
  documented: The overhead of evaluation falls from an interval of 100 to 300 to 500 steps
  metric: eval_share
  cases:
    - {cell: {eval_interval: 300}, baseline: {eval_interval: 100}}
    - {cell: {eval_interval: 500}, baseline: {eval_interval: 300}}
  kind: better
