"""Data parallelism for parameters that get no gradient on some ranks, or on any.

All ranks must reduce the same tensors, so a rank contributes zeros for a missing gradient. If the
gradient is missing on every rank, it must be reset to `None`. Otherwise weight decay and momentum
would update a parameter that single-process training leaves unchanged.

torch's `find_unused_parameters` detects this with a graph traversal and an all-reduce in every
backward pass. Here a rank that has all gradients does no extra work. A rank with a missing gradient
increments a counter in the process group's store before the reduction, and reads it afterwards. A
parameter can be unused everywhere only if all ranks have incremented the counter, and only then do
they compare their lists.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from nexus._torch import queue_post_backward_callback, tree_flatten
from nexus.training.distributed._torch import defer_gradient_hooks, register_fsdp_pre_reduce_hook

_TRACKER_COUNTS = WeakKeyDictionary[dist.ProcessGroup, int]()  # to give each tracker its own keys


class UnusedParameterTracker:
    """Resets the gradients that are zero only because no rank of `group` had one.

    For each reduction, a rank calls `report` before it sends zeros, and all ranks call `resolve`
    afterwards.
    """

    def __init__(self, model: nn.Module, group: dist.ProcessGroup, device_type: str) -> None:
        self._model, self._group, self._device_type = model, group, device_type
        _TRACKER_COUNTS[group] = _TRACKER_COUNTS.get(group, 0) + 1
        self._prefix = f"nexus/unused/{_TRACKER_COUNTS[group]}"
        self._reduction_count = 0
        self._unused: set[Tensor] = set()
        self._is_fake = dist.get_backend(group) == "fake"  # simulated ranks are identical

    def report(self, params: Iterable[Tensor]) -> None:
        unused = {param for param in params if param.grad is None}
        if unused and not self._unused and not self._is_fake:
            self._group.get_group_store().add(self._key, 1)
        self._unused |= unused

    def resolve(self) -> None:
        if self._unused:
            for param in self._unused if self._is_fake else self._find_unused_on_all_ranks():
                param.grad = None
        self._unused = set()
        self._reduction_count += 1

    @property
    def _key(self) -> str:
        return f"{self._prefix}/{self._reduction_count}"

    def _find_unused_on_all_ranks(self) -> Sequence[Tensor]:
        # Once the reduction has finished on the device, every rank has made its report.
        torch.get_device_module(self._device_type).synchronize()
        store, unused = self._group.get_group_store(), []
        if store.add(self._key, 0) == self._group.size():
            params = list(self._model.parameters())
            flags = [param in self._unused for param in params]
            is_unused = torch.tensor(flags, dtype=torch.uint8, device=self._device_type)
            dist.all_reduce(is_unused, dist.ReduceOp.MIN, self._group)
            unused = [p for p, flag in zip(params, is_unused.tolist(), strict=True) if flag]
        if store.add(self._key, -1) == 0:
            store.delete_key(self._key)
        return unused


class _DDPReduction:
    """Completes each synchronized backward pass with zeros for the missing gradients."""

    def __init__(self, model: DistributedDataParallel) -> None:
        named, ignored = model.module.named_parameters(), model.parameters_to_ignore
        self._params = [p for name, p in named if p.requires_grad and name not in ignored]
        device_type = self._params[0].device.type
        self._tracker = UnusedParameterTracker(model.module, model.process_group, device_type)
        reached_ids = self.reached_ids = set[int]()
        for param in self._params:
            param.register_post_accumulate_grad_hook(lambda param: reached_ids.add(id(param)))

    def finish(self) -> None:
        if not self.reached_ids:  # `torch.autograd.grad`, which DDP does not reduce
            return
        missing = [param for param in self._params if id(param) not in self.reached_ids]
        self._tracker.report(missing)
        _accumulate_zeros(missing)
        self._tracker.resolve()
        self.reached_ids.clear()


# Outside the modules, so that they can still be copied and pickled.
_DDP_REDUCTIONS = WeakKeyDictionary[DistributedDataParallel, _DDPReduction]()


def allow_unused_parameters_in_ddp(model: DistributedDataParallel) -> None:
    """Allow a backward pass of `model` to skip any parameters. Further calls have no effect."""
    if not (model.find_unused_parameters or model.static_graph or model in _DDP_REDUCTIONS):
        _DDP_REDUCTIONS[model] = _DDPReduction(model)
        model.register_forward_hook(_hook_ddp_output)


def _hook_ddp_output(model: DistributedDataParallel, _: Any, output: Any) -> None:
    reduction = _DDP_REDUCTIONS.get(model)
    if reduction and model.require_backward_grad_sync and torch.is_grad_enabled():
        reduction.reached_ids.clear()
        _call_after_backward(output, reduction.finish)


def allow_unused_parameters_in_fsdp(
    model: nn.Module, group: dist.ProcessGroup, device_type: str
) -> None:
    """Make each unit reduce all its trainable parameters, whichever of them this rank used."""
    tracker, deferred_hooks = UnusedParameterTracker(model, group, device_type), ExitStack()

    def fill_gradients(sharded: Sequence[Tensor], unsharded: Sequence[Tensor]) -> None:
        tracker.report(sharded)
        for param in sharded:  # an optimizer that steps in such a hook must wait for the result
            deferred_hooks.enter_context(defer_gradient_hooks(param))
        _accumulate_zeros(unsharded)

    def finish_reduction() -> None:
        tracker.resolve()
        deferred_hooks.close()

    for module in model.modules():
        if isinstance(module, FSDPModule):
            register_fsdp_pre_reduce_hook(module, fill_gradients)
    model.register_forward_hook(lambda _, __, out: _call_after_backward(out, finish_reduction))


def _accumulate_zeros(params: Sequence[Tensor]) -> None:
    """Accumulate zero gradients through autograd, which triggers the hooks of the reducers."""
    with ExitStack() as stack:
        for param in params:
            if not param.requires_grad:  # frozen after DDP was built
                stack.callback(param.requires_grad_().requires_grad_, False)
        zeros = [torch.zeros((), dtype=p.dtype, device=p.device).expand(p.shape) for p in params]
        if params:
            torch.autograd.backward(params, zeros)


def _call_after_backward(output: Any, callback: Callable[[], None]) -> None:
    """Hook `output`, because a parameter's hook may run in a nested, reentrant backward pass."""
    leaves = tree_flatten(output)[0]
    fields = [
        vars(leaf) for leaf in leaves if hasattr(leaf, "__dict__") and not torch.is_tensor(leaf)
    ]
    tensors = [t for t in leaves + tree_flatten(fields)[0] if torch.is_tensor(t) and t.grad_fn]
    if tensors:
        register_multi_grad_hook(
            tensors, lambda _: queue_post_backward_callback(callback), mode="any"
        )
