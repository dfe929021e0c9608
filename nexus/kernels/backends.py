"""The registry of kernel backends, and checks for the toolchains that they need.

An operation has a "torch" implementation for every device, and may have specialized ones for one
device type. The `triton=` options of the optimizers and the low-precision layers select a backend.
"""

import functools
import importlib.util
import os
import shutil
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

Backend = Literal["torch", "triton"]
Kernel = Callable[..., Any]
KernelT = TypeVar("KernelT", bound=Kernel)

_ANY_DEVICE = "any"
_KERNELS: dict[tuple[str, str, Backend], Kernel] = {}


def register_kernel(
    operation: str, backend: Backend, device_type: str = _ANY_DEVICE
) -> Callable[[KernelT], KernelT]:
    """Return a decorator that registers a function as an implementation of `operation`.

    Args:
        operation: The name under which callers look the kernel up.
        backend: The backend that the function belongs to.
        device_type: The device type that it runs on. By default it runs on any device.
    """

    def register(kernel: KernelT) -> KernelT:
        _KERNELS[operation, device_type, backend] = kernel
        return kernel

    return register


def get_kernel(operation: str, device_type: str, backend: Backend = "torch") -> Kernel:
    """Return the implementation of `operation`, preferring one specialized for `device_type`.

    Args:
        operation: The name under which the kernel was registered.
        device_type: The device type of the operands, such as "cuda".
        backend: The backend to use. Another backend is never substituted for it.
    """
    for key in ((operation, device_type, backend), (operation, _ANY_DEVICE, backend)):
        if key in _KERNELS:
            return _KERNELS[key]
    raise ValueError(f"{operation} has no {backend!r} kernel for device type {device_type!r}")


def can_compile(device_type: str) -> bool:
    """Return whether the toolchain that compiles kernels is installed, without running it.

    Args:
        device_type: "cpu", which needs a C++ compiler, or "cuda", which needs Triton.
    """
    return find_missing_toolchain(device_type) is None


def can_launch_triton(device: torch.device) -> bool:
    """Return whether Triton kernels run on `device`, which on a CPU needs Triton's interpreter."""
    return device.type == ("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda")


def get_triton_unsupported_reason(tensor: Tensor) -> str | None:
    """Return why the Triton matmul kernel cannot run on `tensor`, or None if it can."""
    if not tensor.is_cuda or tensor.dtype == torch.float64:
        return f"it needs fp32 or 16 bits on a CUDA device, not {tensor.dtype} on {tensor.device}"
    return find_missing_toolchain("cuda")


@functools.cache
def find_missing_toolchain(device_type: str) -> str | None:
    """Return which build tool is missing for `device_type`, or None if all are installed."""
    if device_type == "cpu":
        default_compiler = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
        if not shutil.which(os.environ.get("CXX", default_compiler)):
            return "no C++ compiler"
    elif device_type == "cuda":
        if importlib.util.find_spec("triton") is None:
            return "no Triton"
        if not any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"])):
            return "no C compiler for Triton's launcher"
    else:
        return f"no compiler for {device_type}"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "no Python headers"
    return None
