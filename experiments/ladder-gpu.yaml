# The loss claims of optimizers and schedules on one GPU, from 10M to 122M parameters. The last rung
# makes about 1.3 passes over the data. Run it in parts, each of which resumes the one before:
#
#     nexus-bench run ladder-gpu --time-limit 7.5m
#
# Estimated for one H100, at an assumed 150 TFLOP/s on the first two rungs and 250 on the last, with
# 10 s to start a run and 7 minutes of progress in a part. SOAP's and Sophia's steps cost more, and
# nothing here has been timed. Lower rungs finish first, and each gives verdicts when it is complete.
#
#     Rung   One run   Runs   Parts of 8 minutes
#     10M    15 s      152    6
#     30M    1 min     64     9
#     120M   7.5 min   48     52
#
# One claim needs a quarter of that, and a later run of the whole ladder reuses its records:
#
#     nexus-bench run ladder-gpu --time-limit 7.5m --set claims=lion-quality \
#       --set 'optimizer=[adamw, lion]' --set 'include=[]'
name: Optimizers and schedules from 10M to 122M parameters
base:
  data: torch-source
  precision: bf16
  device: cuda
  seq_len: 1024
  save_interval: 30
ladder:
  - {model: gpt-10m, tokens: 8388608, batch_size: 32}
  - {model: gpt-30m, tokens: 33554432, batch_size: 64, accumulation: 2}
  - {model: gpt-120m, tokens: 134217728, batch_size: 128, accumulation: 4}
matrix:
  optimizer: [adamw, lion, {name: prodigy, lr: 1}, schedule_free, soap, muon]
include:
  - {schedule: wsd}
measure: [convergence]
seeds: 3
tune: {trials: [16, 5, 3], space: auto}
claims:
  - lion-quality
  - sophia-convergence
  - schedule-free-quality
  - prodigy-untuned
  - soap-quality
  - muon-quality
  - wsd-quality
