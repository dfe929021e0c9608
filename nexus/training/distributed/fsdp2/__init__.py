"""FSDP2: each of N ranks keeps 1/N of the weights, gradients and optimizer state.

A block's weights are all-gathered just before it runs. `full` frees them after the forward pass and
all-gathers them again for the backward pass, so it sends three times the model's size per step.
`shard_grad_op` keeps them in between: it sends twice the model's size, as DDP does, at a higher
peak memory. `hybrid` is `full` within each node and DDP between nodes, so only gradients cross the
inter-node link, and N is the number of ranks on a node. Zhao et al. 2023, arXiv 2304.11277.
"""

from nexus.training.distributed.fsdp2.api import wrap_model_fsdp2
from nexus.training.distributed.fsdp2.config import FSDP2Config

__all__ = ["FSDP2Config", "wrap_model_fsdp2"]
