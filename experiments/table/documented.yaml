# The documented performance table, which opens the README and the claims report. Each cell names
# the catalog's claims that test it, with the words that follow their measured values.
- technique: Lion (vs AdamW)
  memory: {documented: 50% of optimizer state, claims: {lion-state: state}}
  overhead: {documented: None, claims: {lion-overhead: step time}}
  quality: {documented: Equal or better, claims: {lion-quality: loss}}

- technique: Sophia (vs Adam)
  memory: {documented: None, claims: {sophia-state: state}}
  overhead: {documented: +20%, claims: {sophia-overhead: step time}}
  quality:
    documented: 2x faster convergence
    claims: {sophia-convergence: loss at half the steps}

- technique: Schedule-Free
  memory: {documented: None, claims: {schedule-free-state: state}}
  overhead: {documented: None, claims: {schedule-free-overhead: step time}}
  quality: {documented: Equal, claims: {schedule-free-quality: loss}}

- technique: FP8
  memory:
    documented: 50% of weights
    claims: {fp8-weights: without master weights, fp8-weights-master: with them}
  overhead: {documented: None, claims: {fp8-overhead: step time}}
  quality:
    documented: Under 1% degradation
    claims: {fp8-quality: loss without master weights, fp8-quality-master: with them}

- technique: MXFP8
  memory:
    documented: 50% of weights
    claims: {mxfp8-weights: without master weights, mxfp8-weights-master: with them}
  overhead: {documented: None, claims: {mxfp8-overhead: step time}}
  quality:
    documented: Under 0.5% degradation
    claims: {mxfp8-quality: loss without master weights, mxfp8-quality-master: with them}

- technique: FSDP2
  memory: {documented: Linear in GPUs, claims: {fsdp2-memory: state per rank}}
  overhead: {documented: Minimal, claims: {fsdp2-overhead: step time}}
  quality: {documented: None, claims: {fsdp2-quality: loss}}

- technique: ZeRO++
  memory: {documented: 4x less communication, claims: {zeropp-communication: across nodes}}
  overhead: {documented: None, claims: {zeropp-overhead: step time}}
  quality: {documented: None, claims: {zeropp-quality: loss}}

- technique: Context parallelism
  memory: {documented: Linear, claims: {cp-memory: activations per rank}}
  overhead: {documented: Ring communication, claims: {cp-communication: the bytes of 2 ranks}}
  quality: {documented: None, claims: {cp-quality: loss}}

- technique: Selective checkpointing
  memory: {documented: 50-90% of activations, claims: {checkpoint-memory: activations}}
  overhead: {documented: +30% recomputation, claims: {checkpoint-overhead: step time}}
  quality: {documented: None, claims: {checkpoint-quality: loss}}
