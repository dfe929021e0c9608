"""The environment variables that select a process's GPUs, on CUDA and on ROCm."""

import os
from collections.abc import Sequence

# On ROCm, the second overrides the first. Both index the GPUs that ROCR_VISIBLE_DEVICES leaves.
VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


def get_visible_gpu_ids(gpu_count: int, is_rocm: bool) -> list[str]:
    """Return the IDs by which `restrict_visible_gpus` selects the GPUs that torch lists.

    Args:
        gpu_count: The number of GPUs that torch lists in this environment.
        is_rocm: Whether torch is a ROCm build.
    """
    cuda_ids, hip_ids = map(os.environ.get, VISIBILITY_VARIABLES)
    if ids := (hip_ids if is_rocm else None) or cuda_ids:
        return [gpu_id.strip() for gpu_id in ids.split(",")][:gpu_count]
    return [str(index) for index in range(gpu_count)]


def restrict_visible_gpus(gpu_ids: Sequence[str]) -> None:
    """Hide all GPUs but `gpu_ids`, unless that is empty. Call it before CUDA is initialized."""
    if gpu_ids:
        os.environ.update(dict.fromkeys(VISIBILITY_VARIABLES, ",".join(gpu_ids)))
