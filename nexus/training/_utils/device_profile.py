"""Performance parameters that depend on the device type: work sizes and the matmul dtype.

A CPU is fastest on blocks that fit its cache. A GPU needs much larger ones to amortize the kernel
launch. The sizes determine temporary memory, so a GPU memory estimate that runs on CPU tensors
selects the GPU's with `override_device_profile`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import torch

# A CPU with none of these instructions upcasts each operand to fp32, which only costs time.
_CPU_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


@dataclass(frozen=True)
class DeviceProfile:
    """The performance parameters of one device type.

    Args:
        logit_chunk_numel: The number of logits that an eager loss processes at once.
        logit_chunk_is_per_thread: Whether that number is multiplied by the intra-op thread count.
        head_chunk_numel: The number of logits that a fused head computes in one matmul.
        tile_size: The side of a similarity tile in the contrastive losses.
        unbucketed_numel: The size from which an optimizer updates a parameter in place, instead
            of copying it into a bucket.
        bucket_numel: The size at which a bucket of small parameters is full.
        update_backend: The backend that compiles an optimizer's update rule by default.
        matrix_batch_numel: The total size of the matrices that one rank of Muon or SOAP batches.
        matmul_dtype: The dtype with the fastest matmul.
    """

    logit_chunk_numel: int
    logit_chunk_is_per_thread: bool
    head_chunk_numel: int
    tile_size: int
    unbucketed_numel: int
    bucket_numel: int
    update_backend: Literal["inductor", "triton"]
    matrix_batch_numel: int
    matmul_dtype: torch.dtype


def has_native_cpu_matmul(dtype: torch.dtype) -> bool:
    """Return whether this CPU has matmul instructions for the 16-bit `dtype`."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in _CPU_INSTRUCTIONS.get(dtype, ()))


def create_cpu_profile() -> DeviceProfile:
    return DeviceProfile(
        logit_chunk_numel=1 << 17,
        logit_chunk_is_per_thread=True,
        head_chunk_numel=1 << 26,
        tile_size=1024,
        unbucketed_numel=1 << 14,
        bucket_numel=1 << 18,
        update_backend="inductor",
        matrix_batch_numel=1 << 19,
        matmul_dtype=torch.bfloat16 if has_native_cpu_matmul(torch.bfloat16) else torch.float32,
    )


CUDA_PROFILE = DeviceProfile(
    logit_chunk_numel=1 << 25,
    logit_chunk_is_per_thread=False,
    head_chunk_numel=1 << 28,  # 2,048 tokens of 128,256 classes: one wave of tiles on an H100
    tile_size=4096,
    unbucketed_numel=1 << 19,
    bucket_numel=1 << 24,
    update_backend="inductor" if torch.version.hip else "triton",
    matrix_batch_numel=1 << 25,
    matmul_dtype=torch.float16,  # as fast as bf16, with three more mantissa bits
)
_OTHER_ACCELERATOR_PROFILE = replace(
    CUDA_PROFILE, update_backend="inductor", matmul_dtype=torch.float32
)
_profiles = {"cpu": create_cpu_profile(), "cuda": CUDA_PROFILE}


def get_device_profile(device: torch.device) -> DeviceProfile:
    return _profiles.get(device.type, _OTHER_ACCELERATOR_PROFILE)


@contextmanager
def override_device_profile(device: torch.device, profile: DeviceProfile) -> Iterator[None]:
    """Use `profile` for all devices of the type of `device`, in every thread."""
    previous = get_device_profile(device)
    _profiles[device.type] = profile
    try:
        yield
    finally:
        _profiles[device.type] = previous
