"""The two terms of model FLOPs utilization (MFU): a step's model FLOPs, and the devices' peak."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nexus._torch import OpOverload
from nexus.training import TrainingStep
from nexus.training._utils.process_group import all_gather_objects
from nexus.training.mixed_precision import PrecisionConfig
from nexus_bench.harness._torch import get_operator_name, is_in_function_forward, iter_plain_tensors
from nexus_bench.harness.probes.flops import FlopCounter
from nexus_bench.harness.probes.profiling.annotations import wrap_backward_passes, wrap_hessian_pass
from nexus_bench.spec.gpus import DENSE_BF16_FLOPS

_GPU_MATMUL_SIZE = 8192
_CPU_MATMUL_SIZE = 1024  # for one thread; the FLOPs of a matmul grow with the thread count
_SAMPLE_COUNT = 5
_MIN_SAMPLE_S = 0.05
# A fused attention kernel's backward pass recomputes the scores: one matmul of its five.
_ATTENTION_RECOMPUTED_FRACTION = 1 / 5


class PeakRate(NamedTuple):
    flops_per_s: float  # of all ranks together
    source: str


class ModelFlopCounter(FlopCounter):
    """Counts the FLOPs that the ranks spend on the model, apart from those that they repeat.

    Tensor-parallel peers each run the layers that are not sharded, such as the head. Those matmuls
    have equal results, by which they are recognized and counted once.
    """

    def __init__(self, step: TrainingStep, tp_degree: int) -> None:
        super().__init__()
        self._step, self._tp_degree = step, tp_degree
        self._matmuls: list[tuple[int, Tensor | float]] = []  # the FLOPs and the result's checksum
        self._recomputed_flops = 0
        self._contexts: list[str] = []

    def install_hooks(self) -> AbstractContextManager[Any]:
        hooks = ExitStack()
        hooks.enter_context(super().install_hooks())
        hooks.enter_context(wrap_backward_passes(partial(self._track_context, "backward")))
        hooks.enter_context(wrap_hessian_pass(self._step, partial(self._track_context, "hessian")))
        return hooks

    def observe(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        flops_before = self.flops
        result = super().observe(op, args, kwargs)
        flops = self.flops - flops_before
        if not flops or "hessian" in self._contexts:
            return result
        # Only a forward pass records a graph, so one that runs during backward is a recomputation.
        if self._contexts and (torch.is_grad_enabled() or is_in_function_forward()):
            self._recomputed_flops += flops
            return result
        if "attention" in (name := get_operator_name(op)) and name.endswith("_backward"):
            flops -= round(flops * _ATTENTION_RECOMPUTED_FRACTION)
        output = next(iter_plain_tensors(result))
        checksum = output.sum(dtype=torch.float32) if self._tp_degree > 1 else 0.0
        self._matmuls.append((flops, checksum))
        return result

    def sum_model_flops(self) -> int:
        """Return the total of all ranks, which must all call it."""
        local_matmuls = Counter((flops, float(checksum)) for flops, checksum in self._matmuls)
        by_group: dict[int, Counter[tuple[int, float]]] = defaultdict(Counter)
        for rank, matmuls in enumerate(all_gather_objects(local_matmuls)):
            by_group[rank // self._tp_degree] |= matmuls
        return sum(flops for matmuls in by_group.values() for flops, _ in matmuls.elements())

    def sum_recomputed_flops(self) -> int:
        """Return the total of all ranks, which must all call it."""
        return sum(all_gather_objects(self._recomputed_flops))

    @contextmanager
    def _track_context(self, name: str) -> Iterator[None]:
        self._contexts.append(name)
        try:
            yield
        finally:
            self._contexts.pop()


def find_peak_rate(device: torch.device) -> PeakRate:
    """Return the data sheet's dense bf16 rate, or else a measured one. All ranks must call it."""
    names = all_gather_objects(torch.cuda.get_device_name(device) if device.type == "cuda" else "")
    if all(name in DENSE_BF16_FLOPS for name in names):
        return PeakRate(sum(DENSE_BF16_FLOPS[name] for name in names), "data sheet, dense bf16")
    # The fastest format bounds a cell in any of them. Without bf16 hardware, that is not bf16.
    precisions = [PrecisionConfig(name) for name in ("bf16", "fp16", "fp32")]
    return max(
        PeakRate(_measure_matmul_rate(device, precision.dtype), f"measured {precision.name} matmul")
        for precision in precisions
        if all(all_gather_objects(precision.is_native(device)))
    )


def _measure_matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Return the best total FLOP/s of all ranks. They run at once, as they may share a CPU."""
    size = _GPU_MATMUL_SIZE
    if device.type == "cpu":
        size = _CPU_MATMUL_SIZE * math.ceil(torch.get_num_threads() ** (1 / 3))
    # Random values, because a GPU multiplies zeros at a higher clock rate.
    generator = torch.Generator(device).manual_seed(0)
    operand = torch.randn(size, size, generator=generator, device=device, dtype=dtype)
    product = torch.empty_like(operand)

    def measure_once() -> float:
        start, count = time.perf_counter(), 0
        while not count or time.perf_counter() - start < _MIN_SAMPLE_S:
            torch.mm(operand, operand.T, out=product)
            product[0, 0].item()  # waits for the GPU
            count += 1
        return 2.0 * size**3 * count / (time.perf_counter() - start)

    return max(sum(all_gather_objects(measure_once())) for _ in range(_SAMPLE_COUNT))
