"""Pipeline parallelism: each rank holds consecutive blocks, and micro-batches pass through them.

Only hidden states and their gradients are sent, so slow links suffice. With S stages and M
micro-batches, each rank is idle for (S - 1) / (M + S - 1) of a step. GPipe runs all forward passes
first and holds the activations of M micro-batches. 1F1B alternates forward and backward passes,
and holds at most S. Huang et al. 2018, arXiv 1811.06965; Narayanan et al. 2021, arXiv 2104.04473.
"""

from nexus.training.distributed.pipeline_parallelism.api import PipelineConfig, apply_pipeline

__all__ = ["PipelineConfig", "apply_pipeline"]
