- id: smallest-bytes
  documented: The smallest recipe takes 2.5 bytes per parameter, where fp32 AdamW takes 16
  origin: nexus
  metric: state_bytes
  cell:
    optimizer: muon
    precision: {name: mxfp8, master_weights: false}
    state_bits: 8
    step_in_backward: true
    clip: none
  baseline: {optimizer: adamw, precision: fp32}
  unit: factor
  kind: at_least
  figure: 6.4
- id: smallest-quality
  documented: The smallest recipe reaches tuned fp32 AdamW's loss in the same steps
  origin: nexus
  metric: val_loss
  cell:
    optimizer: muon
    precision: {name: mxfp8, master_weights: false}
    state_bits: 8
    step_in_backward: true
    clip: none
  baseline: {optimizer: adamw, precision: fp32}
  tuned: true
  unit: overhead
  kind: at_most
  figure: 0
