- id: lion-state
  documented: Lion keeps 50% less optimizer state than AdamW
  metric: optimizer_bytes
  cell: {optimizer: lion}
  baseline: {optimizer: adamw}
  unit: saving
  kind: at_least
  figure: 50
  tolerance: 2

- id: lion-overhead
  documented: Lion adds no step time to fused AdamW
  device: gpu
  metric: step_s
  cell: {optimizer: lion}
  baseline: {optimizer: adamw}
  unit: overhead
  kind: at_most
  figure: 0
  tolerance: 5

- id: lion-quality
  documented: Lion's loss equals or beats AdamW's, both tuned
  metric: val_loss
  cell: {optimizer: lion}
  baseline: {optimizer: adamw}
  tuned: true
  unit: overhead
  kind: at_most
  figure: 0
  tolerance: 1

- id: sophia-state
  documented: Sophia keeps as much optimizer state as AdamW
  metric: optimizer_bytes
  cell: {optimizer: sophia}
  baseline: {optimizer: adamw}
  kind: at_most
  figure: 1
  tolerance: 0.05

- id: sophia-overhead
  documented: Sophia adds 20% to the step time
  device: gpu
  metric: step_s
  cell: {optimizer: sophia}
  baseline: {optimizer: adamw}
  unit: overhead
  kind: at_most
  figure: 20

- id: sophia-convergence
  documented: Sophia converges 2x faster, so half the steps match tuned AdamW's loss
  metric: val_loss
  cell: {optimizer: sophia}
  length: 0.5
  baseline: {optimizer: adamw}
  tuned: true
  unit: overhead
  kind: at_most
  figure: 0
  tolerance: 1

- id: schedule-free-state
  documented: Schedule-Free keeps as much optimizer state as AdamW
  metric: optimizer_bytes
  cell: {optimizer: schedule_free, schedule: constant}
  baseline: {optimizer: adamw, schedule: cosine}
  kind: at_most
  figure: 1
  tolerance: 0.05

- id: schedule-free-overhead
  documented: Schedule-Free adds no step time
  device: gpu
  metric: step_s
  cell: {optimizer: schedule_free, schedule: constant}
  baseline: {optimizer: adamw, schedule: cosine}
  unit: overhead
  kind: at_most
  figure: 0
  tolerance: 5

- id: schedule-free-quality
  documented: Schedule-Free equals tuned AdamW with a cosine schedule
  metric: val_loss
  cell: {optimizer: schedule_free, schedule: constant}
  baseline: {optimizer: adamw, schedule: cosine}
  tuned: true
  unit: overhead
  kind: at_most
  figure: 0
  tolerance: 1

- id: prodigy-untuned
  documented: Prodigy needs no learning rate, and at lr 1 equals tuned AdamW
  metric: val_loss
  cell: {optimizer: {name: prodigy, lr: 1}}
  baseline: {optimizer: adamw}
  tuned: true
  unit: overhead
  kind: at_most
  figure: 0
  tolerance: 1

# Both keep two moments. Factors and eigenbases of 2x the parameters, give or take 5%, double that.
- id: soap-state
  documented: SOAP's preconditioners take about 2x the parameters, which doubles AdamW's state
  metric: optimizer_bytes
  cell: {optimizer: soap}
  baseline: {optimizer: adamw}
  kind: within
  figure: 2
  tolerance: 0.05

- id: soap-quality
  documented: SOAP converges faster than tuned AdamW, so its loss is lower after the same steps
  metric: val_loss
  cell: {optimizer: soap}
  baseline: {optimizer: adamw}
  tuned: true
  kind: better

- id: muon-quality
  documented: Muon helps transformers, against tuned AdamW
  metric: val_loss
  cell: {optimizer: muon}
  baseline: {optimizer: adamw}
  tuned: true
  kind: better

- id: wsd-quality
  documented: WSD replaces cosine at no worse a loss, both tuned
  metric: val_loss
  cell: {schedule: wsd}
  baseline: {schedule: cosine}
  tuned: true
  unit: overhead
  kind: at_most
  figure: 0
  tolerance: 1
