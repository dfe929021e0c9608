"""ZeRO++: sharded training that sends a quarter of the bytes between nodes.

16-bit FSDP2 sends three times the model's size per step. ZeRO++ all-gathers 8-bit weights for the
forward pass (qwZ, half the size), uses an intra-node copy for the backward pass (hpZ, no inter-node
traffic), and reduces 4-bit gradients (qgZ, a quarter). The costs are rounding error, quantization
time, and memory for that copy and the error feedback, so it suits runs that are bound by the
inter-node bandwidth. Wang et al. 2023, arXiv 2306.10209.

`FSDP2Config(zero_plusplus=...)` works with any optimizer. `ZeroPlusPlusOptimizer` is for code that
has only the parameters. Both use the `quantized_collectives` package.
"""

from nexus.training.distributed.quantized_collectives.config import ZeroPlusPlusConfig
from nexus.training.distributed.zero_plusplus.optimizer import ZeroPlusPlusOptimizer

__all__ = ["ZeroPlusPlusConfig", "ZeroPlusPlusOptimizer"]
