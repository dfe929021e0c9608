# Why each refuted claim failed, in one sentence, by claim ID. docs/verdicts.md shows these reasons.
cp-32k: >-
  The sequence's activations are divided among the ranks, but each rank also holds 2.0 GB of bf16 copies
  of the weights for its backward pass, and those are not divided.
fsdp2-7b: >-
  The claim allows 12 bytes per parameter, and fp32 weights, gradients and AdamW's two moments take
  16; [other recipes](estimates.md) meet it.
siglip-scaling-memory: >-
  Both losses are tiled here and never materialize the N x N matrix, so their peaks are the same; the
  advertised gain is over a softmax that does.
soap-state: >-
  A matrix of m x n keeps a factor and an eigenbasis for each axis, 2(m² + n²) numbers, which is at
  least 4 for each weight and more where it is not square.
fp8-weights-master: &master >-
  With master weights, the fp32 copy is what is stored, and it is quantized again in each pass.
mxfp8-weights-master: *master
mxfp8-weights-fp32-master: *master
fp4-weights-master: *master
sophia-convergence: >-
  The gap halves from the middle rung to the last, but tuning does not close it. At the middle rung, a long warm-up with twice the learning
  rate was the best of four further attempts, at +13% on one seed; the others changed rho, lowered
  beta1 to 0.4, or used the paper's betas and rho. No batch above 4,096 tokens was tried.
loader-workers: >-
  Two workers and the trainer share 2 cores, and an epoch of 16 steps ends in a stall; with epochs of
  128 steps the wait fell by 77% on a Zen 5, which still misses the claim.
checkpoint-overhead: >-
  The recomputation adds only 9% of FLOPs, so the time is likely this implementation's Python. With
  tensors of negligible size, the same step takes 77 ms on a CPU instead of 20, and the plain step on
  the GPU takes only 48 ms. It was not profiled on the GPU, or measured with `compile` or a larger model.
