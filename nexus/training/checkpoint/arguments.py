"""Keeps a checkpoint from overriding changed constructor arguments of optimizers and schedulers.

Their state dicts mix hyperparameters with state, and training changes some hyperparameters too: a
scheduler sets the learning rate, and a rollback halves it. A checkpoint therefore also stores the
initial arguments. An argument that differs from its stored initial value was changed by the user
and is kept. Every other value is restored.
"""

import inspect
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nexus.training.checkpoint.serialization import map_tensors

# These decide which tensors an optimizer's state holds, or what they mean.
_LAYOUT_ARGUMENTS = ("amsgrad", "centered", "estimator", "max_precond_dim")


def get_group_arguments(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    """Return the options of `group` that are arguments, without counters or scheduled values."""
    names = {"lr", *inspect.signature(type(getattr(optimizer, "base", optimizer))).parameters}
    names -= {"params", "momentum", "betas"} if "max_momentum" in group else {"params"}
    arguments = {name: value for name, value in group.items() if name in names}
    if "initial_lr" in group:
        arguments["lr"] = group["initial_lr"]
    copy: dict[str, Any] = map_tensors(Tensor.tolist, arguments)
    return copy


def apply_changed_arguments(
    options: dict[str, Any], saved: dict[str, Any], live: dict[str, Any]
) -> dict[str, Any]:
    """Return a group's saved `options`, with each argument in which `live` differs from `saved`."""
    options = dict(options)
    for name in _find_differences(saved, live):
        if name in _LAYOUT_ARGUMENTS:
            raise ValueError(
                f"its optimizer has {name}={saved[name]!r}, and that state is incompatible with "
                f"{name}={live[name]!r}. Pass the same value, or load only TrainingState(model)"
            )
        if name == "lr" and saved["lr"] and live["lr"] is not None:
            # Rescale, which preserves the effect of a scheduler or a rollback.
            for key in options.keys() & {"lr", "initial_lr"}:
                options[key] = options[key] / saved["lr"] * live["lr"]
        else:
            options[name] = live[name]
    return options


def get_scheduler_arguments(scheduler: LRScheduler) -> dict[str, Any]:
    """Return the arguments that the state dict of `scheduler` holds, and those of nested ones."""
    names = {"base_lrs", *inspect.signature(type(scheduler)).parameters}
    names -= {"last_epoch", "lr_lambdas", "schedulers"}
    state = {key.lstrip("_"): value for key, value in scheduler.state_dict().items()}
    arguments = {name: value for name, value in state.items() if name in names}
    for index, nested in enumerate(vars(scheduler).get("_schedulers", ())):
        arguments |= {f"{index}.{k}": v for k, v in get_scheduler_arguments(nested).items()}
    copy: dict[str, Any] = map_tensors(Tensor.tolist, arguments)
    return copy


def require_same_arguments(class_name: str, saved: dict[str, Any], live: dict[str, Any]) -> None:
    """Reject a changed argument: torch's schedulers derive each learning rate from the last."""
    for name in _find_differences(saved, live):
        raise ValueError(
            f"its {class_name} has {name}={saved[name]!r}, and cannot continue with {name}="
            f"{live[name]!r}. Pass the same value, or load only TrainingState(model). The "
            "schedules in nexus.training.schedulers can change their arguments"
        )


def _find_differences(saved: dict[str, Any], live: dict[str, Any]) -> list[str]:
    return [name for name in live if name in saved and saved[name] != live[name]]
