"""A step must not make the host wait for the device."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn

from nexus.training import HealthMonitor, Objective, Recipe, TrainingState, apply_recipe
from nexus.training._utils.host_copy import HostCopy
from nexus.training.mixed_precision import PrecisionConfig
from nexus.training.monitoring.gradient_monitor import INSPECTION_WINDOW
from tests.support.host_reads import defer_health_checks, record_host_waits
from tests.support.training_runs import OPTIMIZERS, SCHEDULES

PRECISIONS = {
    **{name: PrecisionConfig(name) for name in ("fp32", "bf16", "fp8", "mxfp8", "fp4", "mxfp4")},
    **{f"{name}-only": PrecisionConfig(name, master_weights=False) for name in ("bf16", "mxfp8")},
}
CASES = [(name, "fp32") for name in OPTIMIZERS] + [("adamw", name) for name in PRECISIONS][1:]
OTHER_CASES = [
    pytest.param(optimizer, precision, marks=pytest.mark.slow)
    for optimizer in OPTIMIZERS
    for precision in PRECISIONS
    if (optimizer, precision) not in CASES and not (optimizer == "torch" and "only" in precision)
]
STEADY_STEPS = 3  # includes a Hessian pass, a preconditioner update and a gradient inspection


def create_warm_step(optimizer, precision, device="cpu", has_monitor=True, clip=1.0, **options):
    """Return a function that runs a step with accumulation, after the first steps."""
    torch.manual_seed(0)
    layers = nn.Linear(32, 32), nn.Dropout(0.1), nn.Linear(32, 32), nn.Linear(32, 32)
    recipe = Recipe(OPTIMIZERS[optimizer], SCHEDULES["cosine"], precision, max_grad_norm=clip)
    step = apply_recipe(nn.Sequential(*layers), recipe, device, **options)
    TrainingState.of(step, health=HealthMonitor.of(step, interval=2) if has_monitor else None)
    batch = torch.randn(32, 32, device=device), torch.arange(32, device=device)
    step.scaler.scale(torch.ones((), device=device))
    step.scaler.update(1.0)  # so that no update is skipped
    for _ in range(INSPECTION_WINDOW):
        step(batch)
    return lambda: step(batch, batch)


def list_waits(run_step):
    waits = []
    for _ in range(STEADY_STEPS):
        with defer_health_checks(), record_host_waits() as locations:
            run_step()
        waits += locations
    return waits


@pytest.mark.parametrize(
    "read",
    [
        float,
        bool,
        torch.Tensor.nonzero,
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: HostCopy(x).tolist(),
        lambda x: torch.tensor(1.0, device=x.device),
    ],
)
def test_recorder_detects_each_kind_of_wait(read):
    values = torch.ones(1)
    with record_host_waits() as locations:
        read(values)
    assert locations == ["test_host_synchronization.py"]


@pytest.mark.parametrize(("optimizer", "precision"), CASES + OTHER_CASES)
def test_step_does_not_wait(optimizer, precision):
    waits = list_waits(create_warm_step(optimizer, PRECISIONS[precision]))
    assert waits == (["sophia.py"] if optimizer == "sophia" else [])  # once per Hessian pass


def test_step_without_clipping_and_with_integer_count_does_not_wait():
    objective = Objective(count=lambda batch: len(batch[1]))
    run_step = create_warm_step("adamw", PRECISIONS["fp32"], clip=None, objective=objective)
    assert list_waits(run_step) == []


def test_fp16_step_reads_only_the_overflow_flag():
    run_step = create_warm_step("adamw", PrecisionConfig("fp16"), has_monitor=False)
    # torch reads the flag to decide on the update, and the scaler reads its earlier copy.
    assert list_waits(run_step) == ["step.py", "grad_scaler.py"] * STEADY_STEPS


@contextmanager
def raise_on_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize(("optimizer", "precision"), [c for c in CASES if c[0] != "sophia"])
def test_step_does_not_synchronize_gpu(optimizer, precision):
    run_step = create_warm_step(optimizer, PRECISIONS[precision], "cuda")
    with raise_on_synchronization():
        results = [run_step() for _ in range(STEADY_STEPS)]
        with pytest.raises(RuntimeError, match="synchronizing"):
            results[-1].loss.item()
    assert results[-1].loss.isfinite()
