- id: cp-memory
  documented: Context parallelism's activations fall linearly with ranks
  metric: activation_bytes
  beside: [peak_bytes]
  baseline: {parallelism: single}
  cases:
    - {cell: {parallelism: {name: cp, ranks: 2}}, figure: 0.5}
    - {cell: {parallelism: {name: cp, ranks: 4}}, figure: 0.25}
  kind: within
  relative_tolerance: 0.05

# In a ring of n ranks, each sends (n - 1)/n of the keys and values, so 2 ranks send half of the
# limit. The gradient all-reduce, which is counted too, has the same factor.
- id: cp-communication
  documented: With ring communication, the bytes that a rank sends stay bounded as ranks grow
  metric: comm_bytes
  baseline: {parallelism: {name: cp, ranks: 2}}
  cases:
    - {cell: {parallelism: {name: cp, ranks: 4}}}
    - {cell: {parallelism: {name: cp, ranks: 8}}}
  kind: at_most
  figure: 2
  relative_tolerance: 0.05

- id: cp-quality
  documented: Context parallelism has no impact on quality
  metric: val_loss
  baseline: {parallelism: single}
  cell: {parallelism: {name: cp, ranks: 2}}
  unit: overhead
  kind: at_most
  figure: 0
  tolerance: 1
