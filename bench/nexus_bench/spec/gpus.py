"""The GPU models that `device` can name, and the peak rates of those that MFU can rely on."""

import re
from dataclasses import dataclass, field
from typing import Final, Literal

GpuName = Literal["v100", "t4", "a100", "a10", "l4", "l40s", "rtx4090", "h100", "h200", "b200"]

COMPUTE_CAPABILITIES: Final[dict[str, tuple[int, int]]] = {
    "v100": (7, 0),
    "t4": (7, 5),
    "a100": (8, 0),
    "a10": (8, 6),
    "l4": (8, 9),
    "l40s": (8, 9),
    "rtx4090": (8, 9),
    "h100": (9, 0),
    "h200": (9, 0),
    "b200": (10, 0),
}
DEFAULT_ESTIMATE_GPU: Final = "h100"  # for `device: cuda` on a machine without a GPU

# FLOP/s without sparsity, which is half of what most data sheets headline. The key is the driver's
# whole name, because variants of one model differ, and a MIG slice or a vGPU has only a part. Any
# other GPU is measured.
DENSE_BF16_FLOPS: Final[dict[str, float]] = {
    "NVIDIA A100-SXM4-40GB": 312e12,
    "NVIDIA A100-SXM4-80GB": 312e12,
    "NVIDIA A100-PCIE-40GB": 312e12,
    "NVIDIA A100 80GB PCIe": 312e12,
    "NVIDIA A10": 125e12,
    "NVIDIA L4": 121e12,
    "NVIDIA L40S": 362e12,
    "NVIDIA H100 80GB HBM3": 989e12,  # SXM
    "NVIDIA H100 NVL": 835e12,
    "NVIDIA H100 PCIe": 756e12,
    "NVIDIA H200": 989e12,  # SXM
    "NVIDIA H200 NVL": 835e12,
    "NVIDIA B200": 2250e12,
}


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    id: str = ""  # its entry in CUDA_VISIBLE_DEVICES
    memory_bytes: int = field(default=0, compare=False)

    def matches_name(self, gpu_model: str) -> bool:
        """Return whether this GPU is the model `gpu_model`, a key of `COMPUTE_CAPABILITIES`."""
        # The lookahead keeps "l4" from matching an L40.
        match = re.search(" ?".join(gpu_model) + r"(?!\d)", self.name.lower())
        return self.capability == COMPUTE_CAPABILITIES[gpu_model] and match is not None
