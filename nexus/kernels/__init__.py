"""The kernel registry, the dispatch between compiled and eager code, and the matmul kernels."""

from nexus.kernels.backends import can_compile, get_kernel, register_kernel
from nexus.kernels.compile import (
    KernelDispatcher,
    get_fusion_fallback,
    is_being_compiled,
    run_fused,
)
from nexus.kernels.matmul import SymmetricMatmul, batched_matmul

__all__ = [
    "KernelDispatcher",
    "SymmetricMatmul",
    "batched_matmul",
    "can_compile",
    "get_fusion_fallback",
    "get_kernel",
    "is_being_compiled",
    "register_kernel",
    "run_fused",
]
