"""Optimizer-in-backward: update each parameter as soon as its gradient is ready, then free it.

The gradients never exist at the same time, which saves 4 bytes per parameter, and the update is
unchanged. Features that need all gradients before the first update are unavailable: clipping by the
global norm, gradient accumulation, and skipping an update on fp16 overflow. See Lv et al. 2023,
arXiv 2306.09782.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from nexus._torch import queue_post_backward_callback
from nexus.compatibility import require_compatible
from nexus.training._utils.mesh import mesh_of
from nexus.training.gradient_methods.recompute.mismatch import assert_pending_results
from nexus.training.optimizers._param_batch import ParamGroup
from nexus.training.optimizers.base import RuleOptimizer


class _FreedGradient(Tensor):
    """A placeholder for a freed gradient, which raises on any computation."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("__get__", "__repr__"):
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        raise _create_unsupported_error(
            f"{func.__name__} was called on a gradient that has been applied and freed. "
            "Remove the code that clips or reads gradients, such as clip_grad_norm_"
        )


class BackwardStepper:
    """Applies the optimizer update to each parameter during the backward pass.

    Run the backward pass inside `stepping()`. The following `optimizer.step()` only finalizes the
    step: it advances counters and calls hooks.

    >>> model = nn.Linear(4, 2)
    >>> optimizer = torch.optim.AdamW(model.parameters())
    >>> stepper = BackwardStepper(model, optimizer)
    >>> with stepper.stepping():
    ...     model(torch.ones(4)).sum().backward()
    >>> optimizer.step()
    >>> model.weight.grad is None
    True

    Args:
        model: The model, after parallelism has been applied.
        optimizer: An optimizer from `nexus.training.optimizers` or `torch.optim` that updates each
            parameter independently.
        max_grad_norm: The loop's clipping threshold. Only None is supported.
        scaler: The loop's loss scaler. It must be None or disabled.
        set_to_none: The loop's argument to `zero_grad`. Only True is supported.
        guard_gradients: Whether code that reads the gradients before `optimizer.step()`, such as
            `clip_grad_norm_`, raises an error instead of finding none.

    Raises:
        ValueError: If the model, the optimizer or the loop needs all gradients at once.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        max_grad_norm: float | None = None,
        scaler: torch.amp.GradScaler | None = None,
        set_to_none: bool = True,
        guard_gradients: bool = True,
    ) -> None:
        is_rule_optimizer = isinstance(optimizer, RuleOptimizer)
        mesh = mesh_of(model)
        require_compatible(
            {"optimizer": type(optimizer).__name__},
            step_in_backward=True,
            clipping=max_grad_norm is not None,
            loss_scaling=scaler is not None and scaler.is_enabled(),
            zero_in_place=not set_to_none,
            pipeline=mesh is not None and mesh.pp > 1,
            replicas=_has_replicas(model),
            all_gradients_optimizer=getattr(optimizer, "needs_all_gradients", False),
            unknown_optimizer=not (
                is_rule_optimizer or _is_per_parameter_torch_optimizer(optimizer)
            ),
        )
        self.optimizer = optimizer
        self._is_step_pending = False
        self._guard_gradients = guard_gradients
        self._guarded_param: Tensor | None = None
        optimizer.register_step_pre_hook(self._remove_guard)
        optimizer.register_step_post_hook(self._end_step)
        optimizer.register_load_state_dict_post_hook(self._end_step)

    def stepping(self, micro_batches: int = 1) -> AbstractContextManager[None]:
        """Return a context in which a backward pass updates the parameters.

        Args:
            micro_batches: The number of micro-batches in the step. Only 1 is supported.
        """
        require_compatible(
            step_in_backward=True, accumulation=self._is_step_pending or micro_batches > 1
        )
        return self._step_during_backward()

    @contextmanager
    def _step_during_backward(self) -> Iterator[None]:
        # A shallow copy of a torch optimizer shares its state, but not its hooks or group list.
        optimizer = self.optimizer
        if not isinstance(optimizer, RuleOptimizer):
            optimizer = copy.copy(optimizer)

        def step_parameter(param: Tensor, group: ParamGroup) -> None:
            self._remove_guard()
            self.update_parameter(optimizer, param, group)
            if self._guard_gradients:
                queue_post_backward_callback(partial(self._install_guard, param))

        try:
            with consume_gradients(self.optimizer, step_parameter):
                yield
        except BaseException:
            self._remove_guard()
            raise
        self._is_step_pending = True

    def _install_guard(self, param: Tensor) -> None:
        if self._guarded_param is None:
            zero = torch.zeros((), dtype=param.dtype, device=param.device)
            param.grad = zero.expand(param.shape).as_subclass(_FreedGradient)
            self._guarded_param = param
            # A second backward pass must not accumulate into the guard.
            self._guard_hook = param.register_hook(self._remove_guard)

    def _remove_guard(self, *_: Any) -> None:
        if self._guarded_param is not None:
            self._guard_hook.remove()
            self._guarded_param.grad, self._guarded_param = None, None

    def update_parameter(self, optimizer: Optimizer, param: Tensor, group: ParamGroup) -> None:
        """Apply the optimizer update to one parameter.

        Args:
            optimizer: The optimizer, or a shallow copy of it whose `param_groups` may be replaced.
            param: The parameter, whose gradient is ready.
            group: The parameter group of `param`.
        """
        if isinstance(optimizer, RuleOptimizer):
            optimizer.step_parameter(param, group)
        else:
            optimizer.param_groups = [group | {"params": [param]}]
            optimizer.step()

    def _end_step(self, *_: Any) -> None:
        self._remove_guard()
        self._is_step_pending = False


@contextmanager
def consume_gradients(
    optimizer: Optimizer, callback: Callable[[Tensor, ParamGroup], Any]
) -> Iterator[None]:
    """Call `callback(param, group)` on each ready (under FSDP2, reduced) gradient, then free it."""
    consumed: set[Tensor] = set()

    def consume_gradient(group: ParamGroup, param: Tensor) -> None:
        if param in consumed:
            raise _create_unsupported_error(
                f"a parameter of shape {tuple(param.shape)} got a second gradient after its step. "
                "Call backward once, on the sum of the losses, and checkpoint with "
                "use_reentrant=False"
            )
        if param.grad is not None:
            consumed.add(param)
            assert_pending_results()
            _wait_for_offloaded_gradient(param)
            callback(param, group)
            param.grad = None

    with ExitStack() as hooks:
        for group in optimizer.param_groups:
            for param in (param for param in group["params"] if param.requires_grad):
                hooks.enter_context(
                    param.register_post_accumulate_grad_hook(partial(consume_gradient, group))
                )
        yield


def _wait_for_offloaded_gradient(param: Tensor) -> None:
    """Wait for FSDP2's copy of `param.grad` to the host, which runs on the current stream.

    Older torch, 2.11 included, calls the hook before that copy has finished (pytorch 180666).
    """
    if isinstance(param, DTensor) and param.is_cpu and param.device_mesh.device_type == "cuda":
        torch.cuda.current_stream().synchronize()


def _has_replicas(model: nn.Module) -> bool:
    mesh = mesh_of(model)
    is_sharded = any(isinstance(module, FSDPModule) for module in model.modules())
    has_ddp = any(isinstance(module, DistributedDataParallel) for module in model.modules())
    return has_ddp or (mesh is not None and mesh.dp * mesh.cp > 1 and not is_sharded)


def _is_per_parameter_torch_optimizer(optimizer: Optimizer) -> bool:
    cls = type(optimizer)
    return cls.__module__.startswith("torch.optim.") and cls is not torch.optim.LBFGS


def _create_unsupported_error(reason: str) -> ValueError:
    return ValueError(f"cannot step during the backward pass: {reason}.")
