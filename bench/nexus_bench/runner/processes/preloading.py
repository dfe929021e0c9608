"""Imports modules into the fork server, and undoes an import that makes forking unsafe.

A child cannot use CUDA if its parent has initialized it, and some packages do so on import. An
import cannot be reverted, so the server first forks a standby copy of itself. After a safe import
it kills the standby. After any other, it exits and the standby takes over.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import signal
import sys
import threading
from pathlib import Path

_CUDA_ERROR_NOT_INITIALIZED = 3


def preload_module(name: str) -> bool:
    """Import the module `name`, and return whether the process that continues has it.

    Args:
        name: A dotted module name. The caller must have no child process that it has yet to reap,
            because the process that returns may be the standby.
    """
    reader, writer = os.pipe()
    if (standby := os.fork()) == 0:
        os.close(writer)
        os.read(reader, 1)  # returns when the parent exits
        os.close(reader)
        return False
    os.close(reader)
    try:
        _import_module(name)
        if not _is_fork_safe():
            os._exit(0)
    except BaseException:  # the worker that needs the module reports the error
        os._exit(0)
    os.kill(standby, signal.SIGKILL)
    os.waitpid(standby, 0)
    os.close(writer)
    return True


def list_imported_files() -> set[Path]:
    """Return the file of each top-level module or package that this process has imported."""
    modules = [module for name, module in list(sys.modules.items()) if "." not in name]
    # Read `__dict__`, because `getattr` makes a lazy module run its imports.
    files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    return {Path(file).resolve() for file in files if isinstance(file, str)}


def _import_module(name: str) -> None:
    # With this, torch.cuda.is_available() does not initialize CUDA.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    gc.disable()
    importlib.import_module(name)
    gc.freeze()  # or each worker's first collection would copy every page of these objects
    gc.enable()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # so that no later import starts OpenMP's thread pool


def _is_fork_safe() -> bool:
    torch = sys.modules.get("torch")
    if threading.active_count() > 1 or (torch and torch.cuda.is_initialized()):
        return False
    # Triton, CuPy and JAX initialize the driver without torch's knowledge.
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        status: int = driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
        return status == _CUDA_ERROR_NOT_INITIALIZED
    return True
