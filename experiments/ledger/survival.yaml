# "About" is taken as within 5%. The metric is a ratio already, so the claim needs no second cell.
- id: initial-loss
  documented: An untrained model's first loss is about ln(classes)
  metric: first_loss_ratio
  kind: within
  figure: 1
  tolerance: 0.05

- id: resume
  documented: A run that is resumed from a checkpoint is identical to an uninterrupted one
  metric: same_weights
  cell: {restart: true}
  baseline: {restart: false}
  kind: at_least
  figure: 1
  beside: [val_loss]
