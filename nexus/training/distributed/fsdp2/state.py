"""The state of a sharded model, through which quantized collectives can be installed later."""

from dataclasses import dataclass, replace
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nexus.training._utils.mesh import ParallelState, get_parallel_state
from nexus.training.distributed.data_parallel import reshard_model
from nexus.training.distributed.fsdp2.collectives import QuantizedCollectives, is_matrix
from nexus.training.distributed.fsdp2.config import FSDP2Config
from nexus.training.distributed.fsdp2.wrap_policy import ParamRef
from nexus.training.distributed.quantized_collectives.config import ZeroPlusPlusConfig
from nexus.training.distributed.quantized_collectives.hierarchical_groups import (
    CommGroup,
    HierarchicalGroups,
)
from nexus.training.mixed_precision.conversion import CONVERTED_TYPES

_SHARDED_MODELS: WeakSet[nn.Module] = WeakSet()


@dataclass(eq=False)
class FSDPState(ParallelState):
    """The result of `wrap_model_fsdp2` for one model."""

    model: nn.Module
    config: FSDP2Config
    unit_params: dict[nn.Module, list[ParamRef]]
    scalar_names: list[str]  # of the parameters that had shape (), and now have (1,)
    collectives: QuantizedCollectives | None = None

    def should_reshard_after_forward(self, unit: nn.Module) -> bool:
        # The backward pass needs the root's weights first, so freeing them would save nothing.
        return self.config.sharding_strategy != "shard_grad_op" and unit is not self.model

    def attach(self, model: nn.Module) -> None:
        super().attach(model)
        _SHARDED_MODELS.add(model)

    def enable_zero_plusplus(self, zero_config: ZeroPlusPlusConfig) -> QuantizedCollectives:
        self.config = replace(self.config, zero_plusplus=zero_config)
        groups = HierarchicalGroups.from_mesh(self.mesh, zero_config.ranks_per_node)
        self.collectives = self._install_all_gather(zero_config, groups)
        for unit, params in self.unit_params.items():
            self.collectives.install_reduce_scatter(unit, params)
        return self.collectives

    def enable_fp8_all_gather(self, shard_group: dist.ProcessGroup) -> None:
        unquantized = ZeroPlusPlusConfig(quantize_weights=False, hierarchical_partition=False)
        self._install_all_gather(unquantized, HierarchicalGroups(CommGroup(shard_group)))

    def _install_all_gather(
        self, zero_config: ZeroPlusPlusConfig, groups: HierarchicalGroups
    ) -> QuantizedCollectives:
        should_quantize = is_matrix if zero_config.quantize_weights else None
        if self.config.fp8 and should_quantize is None:
            should_quantize = _is_low_precision_weight
            zero_config = replace(zero_config, weight_format="fp8")
        reshard_model(self.model)
        gather_dtype = self.config.param_dtype if self.config.mixed_precision else None
        for params in self.unit_params.values() if should_quantize else ():
            _require_one_dtype(params, gather_dtype)
        collectives = QuantizedCollectives(self.model, groups, zero_config)
        for unit, params in self.unit_params.items():
            collectives.install_all_gather(
                unit, params, should_quantize, self.should_reshard_after_forward(unit)
            )
        return collectives


def find_scalar_parameters(model: nn.Module) -> set[Tensor]:
    """Return the parameters that `wrap_model_fsdp2` reshaped from () to (1,)."""
    if not isinstance(state := get_parallel_state(model), FSDPState):
        return set()
    return set(map(state.model.get_parameter, state.scalar_names))


def _is_low_precision_weight(ref: ParamRef) -> bool:
    return isinstance(ref.module, CONVERTED_TYPES) and ref.name == "weight"


def get_zero_plusplus_collectives(
    params: list[Tensor], zero_config: ZeroPlusPlusConfig | None
) -> QuantizedCollectives:
    """Return the collectives of the model that owns `params`, enabling ZeRO++ if necessary."""
    models = [model for model in _SHARDED_MODELS if set(params) & set(model.parameters())]
    if len(models) != 1:
        raise ValueError(
            "ZeroPlusPlusOptimizer got sharded parameters that do not belong to exactly one model "
            "from wrap_model_fsdp2, so it cannot install the collectives for quantize_weights, "
            "quantize_gradients or hierarchical_partition. Shard each model with "
            "wrap_model_fsdp2(model, FSDP2Config(zero_plusplus=...)), and use any optimizer."
        )
    state = get_parallel_state(models[0])
    assert isinstance(state, FSDPState)
    if state.collectives is None or state.config.zero_plusplus is None:
        return state.enable_zero_plusplus(zero_config or ZeroPlusPlusConfig())
    if zero_config not in (None, state.config.zero_plusplus):
        raise ValueError(
            f"ZeroPlusPlusOptimizer was given {zero_config}, but the model already has "
            f"{state.config.zero_plusplus}. Set it only in FSDP2Config(zero_plusplus=...)."
        )
    return state.collectives


def _require_one_dtype(params: list[ParamRef], gather_dtype: torch.dtype | None) -> None:
    """Reject a unit of mixed dtypes: FSDP2 gathers it as raw bytes, which cannot be quantized."""
    stored_dtypes = {ref.parameter.dtype for ref in params}
    dtypes = {
        gather_dtype or dtype if dtype.is_floating_point else dtype for dtype in stored_dtypes
    }
    if len(dtypes) > 1 or not all(dtype.is_floating_point for dtype in dtypes):
        raise ValueError(
            f"a block holds weights of {sorted(map(str, stored_dtypes))}, and a quantized "
            "all-gather needs one floating-point dtype. Set mixed_precision=True, or quantize "
            "only the gradients."
        )
