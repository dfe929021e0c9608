name: A small student, alone and with a teacher
base:
  model: gpt-tiny
  teacher: gpt-small        # trained in the first run, and cached
  data: python-stdlib
  steps: 400
  eval_interval: 100
matrix:
  loss:
    - {name: cross_entropy, label: alone}
    - {name: distillation, label: live teacher}
    - {name: distillation, cache: whole, label: cached}
    - {name: distillation, cache: top_k, label: cached top 32}
    - {name: distillation, cache: whole, learnable: true, label: learned temperature}
    - {name: distillation, cache: whole, temperature: 1, label: temperature 1}
measure: [memory, throughput, convergence]
seeds: 3
claims: [teacher-cache]
