"""Tensor parallelism: the ranks divide each attention's heads and each MLP's hidden units.

The first projections of a module are sharded by output (column-parallel) and the last by input
(row-parallel), so no communication is needed in between. One all-reduce sums the outputs, and one
sums the input gradients. That makes four per block, all on the critical path, so keep the ranks on
one node. Shoeybi et al. 2019, arXiv 1909.08053.
"""

from nexus.training.distributed.tensor_parallelism.api import apply_tensor_parallel
from nexus.training.distributed.tensor_parallelism.regions import TensorParallelConfig

__all__ = ["TensorParallelConfig", "apply_tensor_parallel"]
