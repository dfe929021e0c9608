"""Marks the phases of a step as profiler ranges. The library has none, so it pays for none."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

import torch
from torch.profiler import record_function

from nexus.training import TrainingStep
from nexus.training.losses._linear_logits import _GradientAccumulator
from nexus_bench.harness.probes.profiling.timeline import HESSIAN_RANGE, PHASE_RANGES
from nexus_bench.harness.probes.step_hooks import hook_optimizer_updates

ContextFactory = Callable[[], AbstractContextManager[Any]]


def wrap_calls(owner: object, name: str, enter: ContextFactory) -> AbstractContextManager[Any]:
    """Patch the function `name` of `owner`, so that each call runs in the context `enter()`."""
    function = getattr(owner, name)

    @wraps(function)
    def call_in_context(*args: Any, **kwargs: Any) -> Any:
        with enter():
            return function(*args, **kwargs)

    return patch.object(owner, name, call_in_context)


@contextmanager
def wrap_backward_passes(enter: ContextFactory) -> Iterator[None]:
    """Run each call of autograd's engine in the context `enter()`."""
    with wrap_calls(torch.autograd, "backward", enter), wrap_calls(torch.autograd, "grad", enter):
        yield


def wrap_hessian_pass(step: TrainingStep, enter: ContextFactory) -> AbstractContextManager[Any]:
    """Run Sophia's Hessian estimate, which is the optimizer's work, in the context `enter()`."""
    return wrap_calls(step, "_refresh_hessian", enter)


@contextmanager
def annotate_phases(step: TrainingStep) -> Iterator[None]:
    """Mark the backward passes and the updates of `step`. `Timeline` infers the rest."""
    mark_backward = partial(record_function, PHASE_RANGES["backward"])

    def begin_update(_: object) -> None:
        update.enter_context(record_function(PHASE_RANGES["optimizer"]))

    with (
        ExitStack() as update,
        hook_optimizer_updates(begin_update, update.close, exclude_closures=True),
        wrap_hessian_pass(step, partial(record_function, HESSIAN_RANGE)),
        wrap_backward_passes(mark_backward),
        # A fused head runs its two gradient matmuls during the forward pass.
        wrap_calls(_GradientAccumulator, "add_chunk", mark_backward),
    ):
        yield
