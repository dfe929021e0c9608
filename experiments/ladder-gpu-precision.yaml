# The loss claims of precisions, on the rungs of `ladder-gpu` and at one fixed learning rate. An H100
# computes FP8 natively and emulates MXFP8. Run it in parts, each of which resumes the one before:
#
#     nexus-bench run ladder-gpu-precision --time-limit 7.5m
#
# Estimated for one H100 from the run times in `ladder-gpu`, with fp32 taken as 4 times and MXFP8 as
# 3 times as slow as bf16. Each rung has 18 runs, and needs about 1, 5 and 41 parts of 8 minutes.
name: Precisions from 10M to 122M parameters
base:
  data: torch-source
  optimizer: {name: adamw, lr: 0.001}
  precision: {name: bf16, master_weights: true}
  device: cuda
  seq_len: 1024
  save_interval: 30
ladder:
  - {model: gpt-10m, tokens: 8388608, batch_size: 32}
  - {model: gpt-30m, tokens: 33554432, batch_size: 64, accumulation: 2}
  - {model: gpt-120m, tokens: 134217728, batch_size: 128, accumulation: 4}
measure: [convergence]
seeds: 3
claims: [bf16-no-scaler, fp8-quality, fp8-quality-master, mxfp8-quality, mxfp8-quality-master]
