# The claim states no number. Reading the logits and a second softmax cannot be free, so the step may
# take 1.15 times that of the student alone. The cache must also be faster than an online teacher.
- id: teacher-cache
  documented: With the teacher's logits cached, only the student limits speed
  metric: step_s
  cell: {task: distill, loss: {name: distillation, cache: whole}}
  kind: at_most
  cases:
    - {baseline: {task: lm, loss: cross_entropy}, figure: 1.15}
    - {baseline: {task: distill, loss: {name: distillation, cache: none}}, figure: 1}
