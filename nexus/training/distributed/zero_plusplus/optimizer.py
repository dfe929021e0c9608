"""`ZeroPlusPlusOptimizer`, which enables ZeRO++ given only a model's parameters."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, overload

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from nexus.training._utils.mesh import require_process_group
from nexus.training.distributed.fsdp2.state import get_zero_plusplus_collectives
from nexus.training.distributed.quantized_collectives.config import ZeroPlusPlusConfig
from nexus.training.distributed.zero_plusplus.replicated import ReplicatedParams
from nexus.training.optimizers.base import RuleOptimizer

_RESIDUAL_KEY, _RANK_STATE_KEY = "zero_carry", "zero_plusplus"


class ZeroPlusPlusOptimizer(Optimizer):
    """Updates this rank's shard of each parameter, and communicates with ZeRO++.

    For an unsharded model it provides the data parallelism, so do not add DDP. For a model from
    `wrap_model_fsdp2` it installs the ZeRO++ collectives in that model. The base optimizer receives
    `DTensor`s, as under FSDP2, and its methods can be called on this wrapper.

    Args:
        params: The parameters or parameter groups to optimize.
        base_optimizer: An optimizer class or factory, which receives the shards and `options`.
        config: The ZeRO++ options. None uses those of the sharded model, or else the defaults.
        **options: Keyword arguments for `base_optimizer`, such as `lr`.
    """

    base: Optimizer

    def __init__(
        self,
        params: ParamsT,
        base_optimizer: Callable[..., Optimizer] = torch.optim.AdamW,
        config: ZeroPlusPlusConfig | None = None,
        **options: Any,
    ) -> None:
        require_process_group("ZeroPlusPlusOptimizer")
        if isinstance(base_optimizer, Optimizer) or not callable(base_optimizer):
            raise TypeError(
                "ZeroPlusPlusOptimizer builds base_optimizer itself, so pass its class, such as "
                f"torch.optim.AdamW, and not this {type(base_optimizer).__name__}"
            )
        if not isinstance(config, ZeroPlusPlusConfig | None):
            raise TypeError(f"config must be a ZeroPlusPlusConfig, not a {type(config).__name__}")
        super().__init__(params, {})
        all_params = [param for group in self.param_groups for param in group["params"]]
        self._replicas = None
        if not any(isinstance(param, DTensor) for param in all_params):
            self._replicas = ReplicatedParams(all_params[0].device, config or ZeroPlusPlusConfig())
        self._collectives = self._replicas or get_zero_plusplus_collectives(all_params, config)
        base = base_optimizer(
            [self._build_base_group(group) for group in self.param_groups], **options
        )
        if getattr(base, "needs_double_backward", False):
            raise ValueError(
                "Sophia's hutchinson estimator differentiates with respect to the optimized "
                "tensors, which under ZeroPlusPlusOptimizer are shards. Use "
                "estimator='gauss_newton'."
            )
        self.base, self.defaults = base, base.defaults
        self._copy_from_base()

    @property
    def process_group(self) -> dist.ProcessGroup | None:
        """The group over which this optimizer averages gradients, or None if the model does."""
        return self._replicas.mesh.get_group() if self._replicas else None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a parameter group to this optimizer and to the base optimizer.

        Args:
            param_group: The parameters and their options.
        """
        super().add_param_group(param_group)
        if "base" in vars(self):
            with self._delegate_to_base():
                self.base.add_param_group(self._build_base_group(self.param_groups[-1]))

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update the local shards, and all-gather the updates if the model is unsharded.

        Args:
            closure: An optional function that recomputes the gradients and returns the loss.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        if self._replicas:
            self._replicas.begin_step()
        with self._delegate_to_base():
            self.base.step()
        if self._replicas:
            self._replicas.all_gather_updates()
            self._copy_from_base()
        return loss

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients locally, as DDP's `no_sync` does, until a later backward pass."""
        if self._replicas is None:
            raise RuntimeError(
                "no_sync() needs an unsharded model. On a sharded model, call "
                "set_requires_gradient_sync(False)."
            )
        previous, self._replicas.should_sync = self._replicas.should_sync, False
        try:
            yield
        finally:
            self._replicas.should_sync = previous

    def __getattr__(self, name: str) -> Any:
        """Forward other attributes, such as `eval` and `update_hessian`, to the base optimizer."""
        if name.startswith("_") or name == "base":
            raise AttributeError(name)
        member = getattr(self.base, name)
        if not inspect.ismethod(member):
            return member

        @wraps(member)
        def call(*args: Any, **kwargs: Any) -> Any:
            with self._delegate_to_base():
                if self._replicas and name in ("train", "eval"):
                    return self._replicas.switch_weights(member)
                return member(*args, **kwargs)

        return call

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(
            "ZeroPlusPlusOptimizer cannot be pickled or copied, because it holds process groups "
            "and gradient hooks. Save its state_dict() instead."
        )

    def state_dict(self) -> StateDict:
        """Return the base optimizer's state dict, with this rank's residuals and error feedback."""
        with self._delegate_to_base():
            saved = self.base.state_dict()
        state = dict(saved["state"])
        for index, param in enumerate(self._list_params()):
            if _RESIDUAL_KEY in (param_state := self.state.get(param, {})):
                state[index] = {**state.get(index, {}), _RESIDUAL_KEY: param_state[_RESIDUAL_KEY]}
        return {**saved, "state": state, _RANK_STATE_KEY: self._collectives.state_dict()}

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load the state of this optimizer or of the base optimizer.

        Args:
            state_dict: The saved state. Its tensors may be shards or full tensors.
        """
        indices = [index for group in state_dict["param_groups"] for index in group["params"]]
        masters = [(p, group) for group in self.base.param_groups for p in group["params"]]
        state, residuals = dict(state_dict["state"]), []
        # The base optimizer reports a mismatch in length.
        for index, (master, group) in zip(indices, masters, strict=False):
            entries = state.pop(index, {}).items()
            entries = {
                name: self._distribute_state_value(name, value, master, group)
                for name, value in entries
            }
            residuals.append(entries.pop(_RESIDUAL_KEY, None))
            if entries:
                state[index] = entries
        base_state = {name: value for name, value in state_dict.items() if name != _RANK_STATE_KEY}
        self.base.load_state_dict(base_state | {"state": state})
        if self._replicas:
            self._replicas.load_residuals(residuals)
        self._collectives.load_state_dict(state_dict.get(_RANK_STATE_KEY, {}))
        self._copy_from_base()

    def _distribute_state_value(
        self, name: str, value: Any, master: DTensor, group: dict[str, Any]
    ) -> Any:
        if not isinstance(value, Tensor) or value.ndim == 0:
            return value
        base, mesh = self.base, master.device_mesh
        # Nexus optimizers declare their sharded entries. For others, infer that from the shape.
        sharded_shapes = (
            base._get_state_shapes(master, group) if isinstance(base, RuleOptimizer) else None
        )
        if sharded_shapes is not None and name not in (_RESIDUAL_KEY, "y", *sharded_shapes):
            return value.full_tensor() if isinstance(value, DTensor) else value
        if isinstance(value, DTensor):
            return value
        fallback = [Replicate() if sharded_shapes is None else Shard(0)] * mesh.ndim
        placements = master.placements if value.shape == master.shape else fallback
        return distribute_tensor(value, mesh, placements, src_data_rank=None)

    def _list_params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _build_base_group(self, group: dict[str, Any]) -> dict[str, Any]:
        params = group["params"]
        return group | {"params": self._replicas.add_params(params) if self._replicas else params}

    @contextmanager
    def _delegate_to_base(self) -> Iterator[None]:
        """Copy hyperparameters and gradients to the base optimizer, and its state back on exit."""
        for outer_group, base_group in zip(self.param_groups, self.base.param_groups, strict=False):
            base_group.update(outer_group, params=base_group["params"])
        if self._replicas:
            with self._replicas.attach_master_gradients():
                yield
        else:
            yield
        self._copy_from_base()

    def _copy_from_base(self) -> None:
        self.state.clear()
        for outer_group, base_group in zip(self.param_groups, self.base.param_groups, strict=True):
            outer_group.update(base_group, params=outer_group["params"])
            for param, master in zip(outer_group["params"], base_group["params"], strict=True):
                if state := dict(self.base.state.get(master, {})):
                    self.state[param] = state
                residual = self._replicas.shards[param].residual if self._replicas else None
                if residual is not None:
                    self.state[param][_RESIDUAL_KEY] = residual
