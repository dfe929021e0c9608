"""Enables a dispatch mode only for the torch functions whose operators it needs to see.

Dispatching an operator through Python costs as much as a small matmul. The profile therefore
records which torch functions never run a candidate (an operator whose result may be cached) or
mutate an argument, and later passes run those functions without the mode. `linear` is three
views and a matmul, so it is decomposed here, and only its matmul is intercepted.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nexus._torch import OperatorMode, OpOverload, is_in_function_transform, view_untracked


@dataclass(frozen=True)
class FunctionProfiles:
    """What profiling recorded about each torch function that a block calls, by name."""

    # The number of candidate operators per call, or None if it varies.
    candidate_counts: Mapping[str, int | None] = field(default_factory=dict)
    mutating_functions: frozenset[str] = frozenset()

    @cached_property
    def irrelevant_functions(self) -> frozenset[str]:
        """The functions that neither run a candidate nor mutate an argument."""
        names = (name for name, count in self.candidate_counts.items() if count == 0)
        return frozenset(names) - self.mutating_functions

    @property
    def covers_all_operators(self) -> bool:
        """False if relevant operators also run outside any torch function, as in compiled code."""
        return (
            NO_FUNCTION not in self.candidate_counts and NO_FUNCTION not in self.mutating_functions
        )


NO_FUNCTION = ""
_PLAIN_TYPES = frozenset({Tensor, nn.Parameter, type(None)})


class FilteredDispatchMode(OperatorMode):
    """A dispatch mode that is active only inside the torch functions that may affect `plan`."""

    def __init__(
        self, profiles: FunctionProfiles, plan: Collection[int], decomposes_linear: bool
    ) -> None:
        super().__init__()
        self._decomposes_linear = decomposes_linear
        self._profiles, self._plan = profiles, plan
        self._candidate_index = 0  # the number of candidates that have run
        self._is_filtered = profiles.covers_all_operators
        self.irrelevant_functions = profiles.irrelevant_functions  # these need no `call_function`

    def activate(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._is_filtered else self

    def call_function(
        self, name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if not (self._is_filtered and self._should_intercept(name, kwargs)):
            return func(*args, **kwargs)
        if func is F.linear and self._decomposes_linear and not kwargs and _is_single_matmul(*args):
            return self._call_linear(*args)
        with self:
            return func(*args, **kwargs)

    def _call_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Run the operators that `F.linear` runs, so that its results are bitwise equal."""
        operands = x.view(-1, x.shape[-1]), weight.t()
        shape = *x.shape[:-1], weight.shape[0]
        if bias is None:
            return view_untracked(self._call_matmul(torch.ops.aten.mm.default, operands), shape)
        return self._call_matmul(torch.ops.aten.addmm.default, (bias, *operands)).view(shape)

    def _call_matmul(self, op: OpOverload, operands: tuple[Tensor, ...]) -> Tensor:
        with self:
            result: Tensor = op(*operands)
        return result

    def _should_intercept(self, name: str, kwargs: dict[str, Any]) -> bool:
        """Return whether this call needs the mode. If not, advance the candidate index past it."""
        count = self._profiles.candidate_counts.get(name)
        if count is None or self._may_mutate(name, kwargs):
            return True
        indices = range(self._candidate_index, self._candidate_index + count)
        if any(map(self._plan.__contains__, indices)):
            return True
        self._candidate_index += count
        return False

    def _may_mutate(self, name: str, kwargs: dict[str, Any]) -> bool:
        requests_mutation = bool(kwargs.get("inplace")) or kwargs.get("out") is not None
        is_unknown = name not in self._profiles.candidate_counts
        return requests_mutation or is_unknown or name in self._profiles.mutating_functions


def _is_single_matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Return whether `F.linear` only flattens `x`, multiplies it, and unflattens the result."""
    return (
        _PLAIN_TYPES.issuperset(map(type, (x, weight, bias)))
        and x.layout is weight.layout is torch.strided
        and (x.is_cpu or x.is_cuda)
        and not (x.is_nested or is_in_function_transform())
        and x.ndim > weight.ndim == 2
        and (bias is None or bias.shape == weight.shape[:1])
        and x.is_contiguous()
        and x.numel() > 0
    )
