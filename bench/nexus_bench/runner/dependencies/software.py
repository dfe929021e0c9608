"""The software that every result depends on, as named digests."""

import os
import re
import shutil
import subprocess
import sys
from functools import cache

from nexus_bench.workloads.digests import (
    compute_digest,
    compute_source_digest,
    get_package_versions,
)

# Variables that select kernels, allocators, thread pools or algorithms.
_CODE_PATH_VARIABLE = re.compile(
    r"(TORCH(?!ELASTIC_)|PYTORCH|TRITON_|ATEN_|ONEDNN_|DNNL_|MKL_|OPENBLAS_|G?OMP_|KMP_|MALLOC_"
    r"|CUBLAS|CUDNN_|NCCL_|NVIDIA_TF32|CUDA_LAUNCH_BLOCKING|CUDA_DEVICE_MAX_CONNECTIONS).*"
)
# Those among them that only control logging, error handling, locations or authentication.
_INERT_VARIABLE = re.compile(
    r"NCCL_DEBUG.*|TORCH_LOGS.*|TORCH_TRACE|PYTORCH_NVML_BASED_CUDA_CHECK"
    r"|KMP_DUPLICATE_LIB_OK|KMP_INIT_AT_FORK"  # scikit-learn sets them in a process that imports it
    r"|.*_(DIR|HOME|VERBOSE|LOG_LEVEL|STACKTRACES|ASYNC_ERROR_HANDLING|TOKEN|KEY|SECRET|PASSWORD)"
)


def collect_software_dependencies() -> dict[str, str]:
    """Return a digest for Nexus's source, each core package, variable and compiler."""
    variables = {
        f"environment:{name}": compute_digest(value)
        for name, value in os.environ.items()
        if _CODE_PATH_VARIABLE.fullmatch(name) and not _INERT_VARIABLE.fullmatch(name)
    }
    # Inductor compiles CPU kernels with the first, and Triton its launchers with the second.
    compilers = [
        os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++"),
        os.environ.get("CC", "gcc"),
    ]
    executables = map(shutil.which, compilers)
    return {
        "source": compute_source_digest(),
        **{
            f"package:{name}": compute_digest(version)
            for name, version in get_package_versions().items()
        },
        **variables,
        "compiler": compute_digest([path and _read_compiler_version(path) for path in executables]),
    }


@cache
def _read_compiler_version(executable: str) -> str:
    """Return the compiler's version line, which does not depend on its install location."""
    output = subprocess.run([executable, "--version"], capture_output=True, errors="replace").stdout
    return output.partition("\n")[0]
