- id: bf16-no-scaler
  documented: bf16 needs no loss scaling to equal fp32
  metric: val_loss
  beside: [param_bytes, activation_bytes]
  cell: {precision: bf16}
  baseline: {precision: fp32}
  unit: overhead
  kind: at_most
  figure: 0
  tolerance: 1

# Only the converted layers are evaluated. The ratio for the full model is a secondary metric.
- &weights
  id: fp8-weights
  documented: FP8 weights take 50% less than 16-bit weights
  metric: layer_bytes
  beside: [layer_bytes, param_bytes]
  cell: {precision: {name: fp8, master_weights: false}}
  baseline: {precision: {name: bf16, master_weights: false}}
  unit: saving
  kind: at_least
  figure: 50
  tolerance: 2

- <<: *weights
  id: fp8-weights-master
  documented: FP8 weights take 50% less than 16-bit weights, with master weights
  cell: {precision: {name: fp8, master_weights: true}}

- <<: *weights
  id: mxfp8-weights
  documented: MXFP8 weights take 50% less than 16-bit weights
  cell: {precision: {name: mxfp8, master_weights: false}}

- <<: *weights
  id: mxfp8-weights-master
  documented: MXFP8 weights take 50% less than 16-bit weights, with master weights
  cell: {precision: {name: mxfp8, master_weights: true}}

- <<: *weights
  id: mxfp8-weights-fp32
  documented: MXFP8 weights take about 75% less than fp32 weights
  cell: {precision: {name: mxfp8, master_weights: false}}
  baseline: {precision: fp32}
  figure: 75

- <<: *weights
  id: mxfp8-weights-fp32-master
  documented: MXFP8 weights take about 75% less than fp32 weights, with master weights
  cell: {precision: {name: mxfp8, master_weights: true}}
  baseline: {precision: fp32}
  figure: 75

# No block stays in high precision here, so that both sides count the same layers.
- <<: *weights
  id: fp4-weights
  documented: FP4 weights take about 87.5% less than fp32 weights (8x)
  cell: {precision: {name: mxfp4, master_weights: false, wide_share: 0}}
  baseline: {precision: fp32}
  figure: 87.5

- <<: *weights
  id: fp4-weights-master
  documented: FP4 weights take about 87.5% less than fp32 weights (8x), with master weights
  cell: {precision: {name: mxfp4, master_weights: true, wide_share: 0}}
  baseline: {precision: fp32}
  figure: 87.5

- &quality
  id: fp8-quality
  documented: FP8 costs under 1% of validation loss
  metric: val_loss
  beside: [param_bytes, activation_bytes]
  cell: {precision: {name: fp8, master_weights: false}}
  baseline: {precision: {name: bf16, master_weights: true}}
  unit: overhead
  kind: at_most
  figure: 1

- <<: *quality
  id: fp8-quality-master
  documented: FP8 costs under 1% of validation loss, with master weights
  cell: {precision: {name: fp8, master_weights: true}}

- <<: *quality
  id: mxfp8-quality
  documented: MXFP8 costs under 0.5% of validation loss
  cell: {precision: {name: mxfp8, master_weights: false}}
  figure: 0.5

- <<: *quality
  id: mxfp8-quality-master
  documented: MXFP8 costs under 0.5% of validation loss, with master weights
  cell: {precision: {name: mxfp8, master_weights: true}}
  figure: 0.5

- <<: *quality
  id: mxfp4-quality
  documented: MXFP4 costs about 2.5% of validation loss
  cell: {precision: {name: mxfp4, master_weights: false}}
  figure: 2.5

- <<: *quality
  id: mxfp4-quality-master
  documented: MXFP4 costs about 2.5% of validation loss, with master weights
  cell: {precision: {name: mxfp4, master_weights: true}}
  figure: 2.5

- id: fp4-rounding
  documented: FP4 is more accurate with stochastic rounding than with rounding to nearest
  metric: val_loss
  cell: {precision: {name: mxfp4, master_weights: true, stochastic_rounding: true}}
  baseline: {precision: {name: mxfp4, master_weights: true, stochastic_rounding: false}}
  kind: better

# With master weights, because a weight that is stored quantized has no error left to measure.
- id: mxfp8-accuracy
  documented: MXFP8 is more accurate than FP8 with per-tensor scaling
  metric: quantization_error
  beside: [weight_error, activation_error, gradient_error]
  cell: {precision: {name: mxfp8, master_weights: true}}
  baseline: {precision: {name: fp8, master_weights: true, scaling: tensor}}
  kind: better

- &overhead
  id: fp8-overhead
  documented: FP8 adds no step time to compiled bf16, on a GPU of compute capability 8.9 or later
  device: gpu
  metric: step_s
  cell: {precision: fp8}
  baseline: {precision: bf16, compile: default, device: cuda}
  unit: overhead
  kind: at_most
  figure: 0
  tolerance: 5

- <<: *overhead
  id: mxfp8-overhead
  documented: MXFP8 adds no step time to compiled bf16, on a Blackwell or MI355X GPU
  cell: {precision: mxfp8}
