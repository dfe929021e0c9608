"""A deferred optimizer constructor, needed because sharding replaces the model's parameters."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from nexus.training._utils.weight_layouts import is_vector, mark_weight_layouts
from nexus.training.optimizers._param_batch import ParamGroup


@dataclass(frozen=True)
class OptimizerConfig:
    """Builds an optimizer for the trainable parameters of a model.

    For example, `OptimizerConfig(partial(Lion, lr=1e-4))(model)` returns a `Lion`.

    Args:
        optimizer: A function that takes parameter groups and returns an optimizer. It receives a
            plain list of parameters if `groups` is None and `spare_vectors` is False.
        groups: An optional function that partitions the model's parameters into groups, such as
            `muon_groups`.
        spare_vectors: Whether to exclude scalars and vectors, such as normalization gains, biases
            and temperatures, from weight decay.
    """

    optimizer: Callable[[Any], Optimizer]
    groups: Callable[[nn.Module], Iterable[ParamGroup]] | None = None
    spare_vectors: bool = True

    def __call__(self, model: nn.Module) -> Optimizer:
        mark_weight_layouts(model)
        if not (self.groups or self.spare_vectors):
            return self.optimizer(_filter_trainable(model.parameters()))
        groups = self.groups(model) if self.groups else [{"params": model.parameters()}]
        groups = [group | {"params": _filter_trainable(group["params"])} for group in groups]
        if self.spare_vectors:
            groups = [part for group in groups for part in _split_by_weight_decay(group)]
        return self.optimizer([group for group in groups if group["params"]])


def _filter_trainable(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter for parameter in parameters if parameter.requires_grad]


def _split_by_weight_decay(group: ParamGroup) -> tuple[ParamGroup, ParamGroup]:
    matrices = [parameter for parameter in group["params"] if not is_vector(parameter)]
    vectors = [parameter for parameter in group["params"] if is_vector(parameter)]
    return group | {"params": matrices}, group | {"params": vectors, "weight_decay": 0.0}
