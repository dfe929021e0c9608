"""`TrainingState`: everything that the next training step depends on.

Checkpoints write it to disk and `Rollback` snapshots it in host memory, so both cover the same
state.
"""

import random
import sys
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nexus.training.checkpoint.serialization import copy_to_host, map_tensors
from nexus.training.checkpoint.stateful import (
    ComponentState,
    GeneratorAdapter,
    ModuleAdapter,
    OptimizerAdapter,
    SchedulerAdapter,
    StatefulAdapter,
)
from nexus.training.distributed.fsdp2.api import get_compute_device
from nexus.training.loop.step import TrainingStep
from nexus.training.schedulers import ClosedFormScheduler

RNG_STATE_KEY = "the random generators"  # a stored key


@dataclass
class StateSnapshot:
    step: int
    components: dict[str, ComponentState]
    rank_state: dict[str, Any]  # valid only for the same rank at the same world size

    def copy(self) -> "StateSnapshot":
        """Return a deep copy in host memory."""
        components = {
            name: ComponentState(*map_tensors(copy_to_host, p))
            for name, p in self.components.items()
        }
        return StateSnapshot(self.step, components, map_tensors(copy_to_host, self.rank_state))


class TrainingState:
    """The model, the optimizer, and any other stateful objects of a training run.

    The global random number generators, `step` and `best` are always included. Build it after the
    model has been sharded.

    Args:
        model: The model, with or without the wrappers of DDP and `torch.compile`.
        optimizer: The optimizer, if its state is to be saved or loaded.
        **components: Further objects by name, such as `scheduler`, `scaler`, `data` or `ema`. Each
            is a module, an optimizer, a `torch.Generator`, or an object with `state_dict` and
            `load_state_dict`. None is ignored.

    Attributes:
        step: The current step number, which `steps` advances.
        best: The best metric that a checkpoint was saved with, or None.
        loss: This rank's latest training loss, which selects the best checkpoint if no metric is
            given. `of` keeps it current; in a custom loop, set it.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer | None = None, **components: Any
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"TrainingState: model must be a module, not {type(model).__name__}")
        self.step = 0
        self.best: float | None = None
        self.loss: Tensor | float | None = None
        self.device = get_compute_device(model) if [*model.parameters()] else torch.device("cpu")
        self.components: dict[str, StatefulAdapter] = {}
        self.post_load_hooks: list[Callable[[], None]] = []  # called once a checkpoint has loaded
        self.excluded_from_rollback = {"data", "health", RNG_STATE_KEY}
        self._modules: dict[str, ModuleAdapter] = {}
        # A scheduler sets its optimizer's learning rates when it loads, so it must load later.
        objects = {"model": model, "optimizer": optimizer, **components}
        first_names = [name for name in objects if isinstance(objects[name], nn.Module | Optimizer)]
        for name in dict.fromkeys([*first_names, *objects]):
            self.add(name, objects[name])

    @classmethod
    def of(cls, step: TrainingStep, **components: Any) -> Self:
        """Build the state of a `TrainingStep`: its model, optimizer, scheduler and loss scaler.

        Args:
            step: The training step, as `apply_recipe` returns it.
            **components: Further objects by name, such as `data`.
        """
        scaler = step.scaler if step.scaler.is_enabled() else None
        state = cls(
            step.model, step.optimizer, scheduler=step.scheduler, scaler=scaler, **components
        )
        step.pre_update_hooks.append(state._record_loss)
        # A schedule-free optimizer may have been saved while it was evaluating.
        if train := getattr(step.optimizer, "train", None):
            state.post_load_hooks.append(train)
        return state

    def add(self, name: str, component: Any, *, rolls_back: bool = True) -> None:
        """Add a component to the state.

        Args:
            name: A unique name, under which checkpoints store it.
            component: A module, an optimizer, a `torch.Generator`, or an object with `state_dict`
                and `load_state_dict`. None is ignored.
            rolls_back: Whether a `Rollback` restores it. Generators and data loaders never roll
                back.
        """
        if name in self.components:
            raise ValueError(f"TrainingState already has a component named {name!r}")
        if not rolls_back or isinstance(component, torch.Generator) or _is_data_source(component):
            self.excluded_from_rollback.add(name)
        if isinstance(component, nn.Module):
            self.components[name] = self._modules[name] = ModuleAdapter(component)
        elif isinstance(component, Optimizer):
            self.components[name] = OptimizerAdapter(component, self._modules)
        elif isinstance(component, torch.Generator):
            self.components[name] = GeneratorAdapter(component)
        elif isinstance(component, LRScheduler) and not isinstance(component, ClosedFormScheduler):
            self.components[name] = SchedulerAdapter(component)
        elif hasattr(component, "state_dict") and hasattr(component, "load_state_dict"):
            self.components[name] = StatefulAdapter(component)
        elif component is not None:
            raise TypeError(
                f"TrainingState: {name} is a {type(component).__name__}, which has no state_dict() "
                "and load_state_dict(). Implement both; for a DataLoader, see "
                "docs/checkpoints.md."
            )

    def steps(self, last_step: int) -> Iterator[int]:
        """Increment and yield `step`, continuing from wherever a load or a rollback has set it.

        Args:
            last_step: The last step number to yield.
        """
        while self.step < last_step:
            self.step += 1
            yield self.step

    def get_snapshot(self, exclude: Container[str] = ()) -> StateSnapshot:
        """Return the current state, whose tensors alias the live ones.

        Call it on every rank, because an optimizer's `state_dict` may run collectives.

        Args:
            exclude: The names of components to omit.
        """
        owners = self._find_rank_state_owners().items()
        rank_state = {
            name: owner.rank_state_dict() for name, owner in owners if name not in exclude
        }
        components = {
            name: component.get_state()
            for name, component in self.components.items()
            if name not in exclude
        }
        return StateSnapshot(self.step, components, rank_state)

    def restore_snapshot(self, snapshot: StateSnapshot) -> None:
        """Restore the components that `snapshot` holds.

        Args:
            snapshot: The state to restore. The components may take ownership of its tensors.
        """
        for name, component in self.components.items():
            if name in snapshot.components:
                component.set_state(snapshot.components[name])
        for name, owner in self._find_rank_state_owners().items():
            if name in snapshot.rank_state:
                owner.load_rank_state_dict(snapshot.rank_state[name])
        self.step, self.loss = snapshot.step, None

    def _record_loss(self, loss: Tensor, *_: Any) -> None:
        self.loss = loss

    def _find_rank_state_owners(self) -> dict[str, Any]:
        owners = {
            f"{name}/{submodule_name}".rstrip("/"): owner
            for name, component in self.components.items()
            for submodule_name, owner in component.iter_named_objects()
            if hasattr(owner, "rank_state_dict")
        }
        return owners | {RNG_STATE_KEY: GlobalRNGs(self.device)}


def _is_data_source(component: Any) -> bool:
    """Return whether this is a loader or sampler. Rolling one back would repeat a bad batch."""
    is_iterable = hasattr(component, "__iter__") or hasattr(component, "__next__")
    return is_iterable and not isinstance(component, nn.Module)


@dataclass(frozen=True)
class GlobalRNGs:
    """The global generators of Python, torch (CPU and the model's GPU) and, if imported, NumPy."""

    device: torch.device

    def rank_state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"python": random.getstate(), "cpu": torch.get_rng_state()}
        if self.device.type == "cuda":
            state["cuda"] = torch.cuda.get_rng_state(self.device)
        if numpy := sys.modules.get("numpy"):
            method, words, *rest = numpy.random.get_state()
            state["numpy"] = (method, words.tolist(), *rest)
        return state

    def load_rank_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        torch.set_rng_state(state["cpu"])
        if self.device.type == "cuda" and "cuda" in state:
            torch.cuda.set_rng_state(state["cuda"], self.device)
        if "numpy" in state and (numpy := sys.modules.get("numpy")):
            numpy.random.set_state(state["numpy"])
