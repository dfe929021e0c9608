"""Tracks the in-place mutations of a checkpointed call, so that its recomputation can undo them.

A mutation through `.data` advances no version counter, so the call itself has to be intercepted. A
`TorchFunctionMode` does that at a far lower cost than a `TorchDispatchMode`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, UntypedStorage
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from nexus._torch import get_traceable_function, get_version_counter
from nexus.training.gradient_methods.recompute.execution_state import ExecutionState
from nexus.training.gradient_methods.recompute.operator_filter import FilteredDispatchMode
from nexus.training.gradient_methods.recompute.verification import (
    ACCUMULATING_FUNCTIONS,
    OBSERVED_FUNCTIONS,
    RecomputeVerifier,
)
from nexus.training.gradient_methods.storage import get_storages, iter_tensors

# Recomputation stops at the last saved tensor, and these functions can still mutate a tensor after
# that. For example, RReLU saves its slopes before it samples them.
_DATA: Any = Tensor.data
_MUTATE_AFTER_SAVING = {F.rrelu, torch.rrelu, _DATA.__get__, _DATA.__set__}
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_ASSIGNMENTS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}
_VALUE_PRESERVING = {"requires_grad_", "detach_", "share_memory_"}


class TensorBackups:
    """Copy-on-write backups, by `id`, of the tensors that a call may mutate."""

    def __init__(self, expect_mutations: bool) -> None:
        self.copies: dict[int, Tensor] = {}
        self._expect_mutations = expect_mutations
        self._tracked: dict[int, tuple[Tensor, int | None]] = {}
        self._unwritten: dict[UntypedStorage, list[Tensor]] | None = None
        self._written: set[int] = set()

    def track(self, tensor: Tensor, is_weight: bool = False) -> None:
        """Track `tensor`. Compiled code cannot be intercepted, so expected mutations copy early."""
        self._tracked[id(tensor)] = tensor, None if is_weight else get_version_counter(tensor)
        self._unwritten = None
        if self._expect_mutations and not is_weight:
            self._back_up_tensor(tensor)

    def back_up_storage(self, storage: UntypedStorage) -> None:
        """Copy the tracked tensors that use `storage`, which is about to be written."""
        if self._unwritten is None:
            self._unwritten = {}
            for tensor, _ in self._tracked.values():
                for tensor_storage in get_storages(tensor):
                    self._unwritten.setdefault(tensor_storage, []).append(tensor)
        for tensor in self._unwritten.pop(storage, ()):
            self._written.add(id(tensor))
            self._back_up_tensor(tensor)

    def finish(self) -> None:
        """End the forward pass, and keep only the backups of tensors that it mutated."""
        version_changed = {
            k for k, (t, old) in self._tracked.items() if old not in (None, get_version_counter(t))
        }
        if version_changed - self.copies.keys():
            raise RuntimeError(
                "a checkpointed block mutated its input or a buffer in place, inside compiled "
                "code or a custom operator. Its earlier calls did not, so no backup exists for "
                "the recomputation. Mutate a clone instead, or mutate from the first call on"
            )
        self.copies = {key: self.copies[key] for key in version_changed | self._written}
        self._tracked, self._unwritten = {}, None

    def _back_up_tensor(self, tensor: Tensor) -> None:
        if id(tensor) not in self.copies:
            # Not `clone`, which `keep_ops` may name: the recomputation makes no backup, so the
            # operator indices of the two passes would differ.
            values = tensor.detach()
            self.copies[id(tensor)] = torch.empty_like(values).copy_(values)


class MutationTracker(TorchFunctionMode):
    """Observes the torch functions of one pass, for the backups, the RNG and the verifier."""

    def __init__(
        self,
        backups: Sequence[TensorBackups],
        execution_state: ExecutionState,
        verifier: RecomputeVerifier,
        dispatch_mode: FilteredDispatchMode | None,
    ) -> None:
        super().__init__()
        self.mutates_after_saving = False
        self._backups, self._execution_state = backups, execution_state
        self._verifier, self._dispatch_mode = verifier, dispatch_mode

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        verifier = self._verifier
        if torch.compiler.is_compiling():
            for accumulate in ACCUMULATING_FUNCTIONS:
                if func is accumulate:
                    verifier.observe_accumulation(args)
            return get_traceable_function(func)(*args, **kwargs)
        name, qualified_name, has_side_effects = _describe_function(func)
        if (has_side_effects or kwargs) and self._backups:
            self._record_side_effects(func, args, kwargs)
        verifier.function, mode = (name, args), self._dispatch_mode
        try:
            if mode is None or (qualified_name in mode.irrelevant_functions and not kwargs):
                return func(*args, **kwargs)
            return mode.call_function(qualified_name, func, args, kwargs)
        finally:
            verifier.function = "", ()
            if name in OBSERVED_FUNCTIONS:
                verifier.observe_function(name, args)

    @contextmanager
    def activate(self) -> Iterator[None]:
        with self._dispatch_mode.activate() if self._dispatch_mode else nullcontext(), self:
            yield

    def _record_side_effects(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if func in _MUTATE_AFTER_SAVING:
            self.mutates_after_saving = True
        if _is_in_place(func) or kwargs.get("inplace"):
            self._back_up_targets(args[0] if args else kwargs)
        if "out" in kwargs:
            self._back_up_targets(kwargs["out"])
        if generator := kwargs.get("generator"):
            self._execution_state.add_generator(generator)

    def _back_up_targets(self, targets: Any) -> None:
        tensors = (tensor for tensor in iter_tensors(targets) if not is_lazy(tensor))
        with suppress(NotImplementedError):  # under vmap a tensor has no storage
            for storage in (
                tensor_storage for tensor in tensors for tensor_storage in get_storages(tensor)
            ):
                for backups in self._backups:
                    backups.back_up_storage(storage)


@lru_cache(maxsize=4096)
def _describe_function(func: Any) -> tuple[str, str, bool]:
    """Return a torch function's name, its qualified name, and whether it has side effects."""
    has_side_effects = func in _MUTATE_AFTER_SAVING or _is_in_place(func)
    return getattr(func, "__name__", ""), repr(func), has_side_effects


@lru_cache(maxsize=4096)
def _is_in_place(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    by_name = name.endswith("_") and not name.endswith("__") and name not in _VALUE_PRESERVING
    return by_name or name in _ASSIGNMENTS or func == _DATA.__set__
