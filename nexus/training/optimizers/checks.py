"""Validation of hyperparameters, gradients and state dicts, before any weight is modified."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, StateDict

from nexus.training._utils import dtensor
from nexus.training.optimizers._buckets import ParamState
from nexus.training.optimizers._param_batch import ParamGroup


class Requirement(NamedTuple):
    """A predicate on an argument, with the description that error messages use."""

    description: str
    is_satisfied: Callable[[Any], bool]


def _is_number(value: Any) -> bool:
    is_scalar = value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)
    return is_scalar and not isinstance(value, bool)


NON_NEGATIVE = Requirement("a finite number >= 0", lambda x: _is_number(x) and 0 <= x < math.inf)
POSITIVE = Requirement("a finite number > 0", lambda x: _is_number(x) and 0 < x < math.inf)
FRACTION = Requirement("a number in [0, 1)", lambda x: _is_number(x) and 0 <= x < 1)
BETAS = Requirement(
    "two numbers in [0, 1)",
    lambda x: isinstance(x, tuple | list) and len(x) == 2 and all(map(FRACTION.is_satisfied, x)),
)
BOOLEAN = Requirement("True or False", lambda x: isinstance(x, bool))
COMPILE_OPTION = Requirement(
    "True or False, 'inductor', 'triton', or None",
    lambda x: isinstance(x, bool | None) or x in ("inductor", "triton"),
)


def integer_at_least(minimum: int) -> Requirement:
    return Requirement(
        f"an integer >= {minimum}",
        lambda x: _is_number(x) and x >= minimum and isinstance(x, Integral),
    )


def number_at_least(minimum: float) -> Requirement:
    return Requirement(f"a number >= {minimum}", lambda x: _is_number(x) and x >= minimum)


def one_of(*choices: Any) -> Requirement:
    return Requirement(" or ".join(map(repr, choices)), lambda x: x in choices)


def allow_none(requirement: Requirement) -> Requirement:
    return Requirement(
        f"{requirement.description}, or None", lambda x: x is None or requirement.is_satisfied(x)
    )


def check_arguments(owner: str, requirement: Requirement, **values: Any) -> None:
    """Raise a `ValueError` that names `owner` if any of `values` fails `requirement`."""
    for name, value in values.items():
        if not requirement.is_satisfied(value):
            raise ValueError(f"{owner}: {name} must be {requirement.description}, not {value!r}")


def get_params_with_gradients(algorithm: str, params: list[Tensor]) -> list[Tensor]:
    """Return the parameters that have a gradient. Raise if a gradient is sparse or complex."""
    active = []
    for param in params:
        grad = param.grad
        if grad is None:
            continue
        if grad.layout is not torch.strided or grad.is_complex():
            raise RuntimeError(
                f"{algorithm} needs dense, real gradients, but a parameter of shape "
                f"{tuple(param.shape)} has a {'complex' if grad.is_complex() else 'sparse'} one. "
                "Use another optimizer for it, or set sparse=False if it is an embedding."
            )
        active.append(param)
    return active


def match_state(
    optimizer: Optimizer,
    algorithm: str,
    saved: StateDict,
    get_shapes: Callable[[Tensor, ParamGroup], dict[str, tuple[int, ...]]],
    upgrade_state: Callable[[Tensor, ParamGroup, ParamState], ParamState],
) -> list[tuple[Tensor, int, ParamState]]:
    """Return (parameter, group index, saved state) triples. Raise if `saved` does not match."""
    error_prefix = f"{algorithm} cannot load this state dict"
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError(f"{error_prefix}: it lacks the keys 'state' and 'param_groups'")
    for group in saved["param_groups"]:
        if (saved_by := group.get("algorithm", "another optimizer")) != algorithm:
            raise ValueError(f"{error_prefix}: it was saved by {saved_by}")
    group_sizes, saved_group_sizes = (
        [len(group["params"]) for group in groups]
        for groups in (optimizer.param_groups, saved["param_groups"])
    )
    if group_sizes != saved_group_sizes:
        raise ValueError(
            f"{error_prefix}: it is for another model, "
            f"with groups of {saved_group_sizes} parameters, not {group_sizes}"
        )

    matched = []
    for index, group in enumerate(optimizer.param_groups):
        saved_group = saved["param_groups"][index]
        for param, key in zip(group["params"], saved_group["params"], strict=True):
            state = saved["state"].get(key)
            if state := state and upgrade_state(param, saved_group, state):
                if mismatch := _find_state_mismatch(param, state, get_shapes(param, saved_group)):
                    raise ValueError(f"{error_prefix}: for parameter {key}, {mismatch}")
                matched.append((param, index, state))
    return matched


def _find_state_mismatch(
    param: Tensor, state: ParamState, shapes: dict[str, tuple[int, ...]]
) -> str | None:
    if missing := {"step", *shapes} - state.keys():
        return f"it lacks {', '.join(sorted(missing))}"
    for name, shape in shapes.items():
        if state[name].shape != shape:
            saved_shape = tuple(state[name].shape)
            return f"{name} has shape {saved_shape}, not {tuple(shape)}. Is it from another model?"
        if dtensor.get_mesh_shape(state[name]) != dtensor.get_mesh_shape(param):
            return f"{name} is sharded differently. Reshard it with torch.distributed.checkpoint."
    return None
