"""The base of Muon and SOAP: matrices of one shape are batched, and each has an owner rank."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from nexus.kernels import SymmetricMatmul
from nexus.kernels.backends import Backend, get_triton_unsupported_reason
from nexus.kernels.compile import CompileOption
from nexus.training._utils.device_profile import get_device_profile
from nexus.training._utils.weight_layouts import WeightLayout, get_weight_layout
from nexus.training.optimizers import _state_storage as storage
from nexus.training.optimizers import checks
from nexus.training.optimizers._buckets import ParamBucket, ParamState, RuleCall, build_buckets
from nexus.training.optimizers._matrix_exchange import MatrixExchange, create_exchange
from nexus.training.optimizers._param_batch import ParamBatch, ParamGroup
from nexus.training.optimizers._step_context import StepContext
from nexus.training.optimizers._table_bucket import build_table_buckets
from nexus.training.optimizers.base import RuleOptimizer

# Options name dtypes by string, so that a state dict holds only plain values.
MATMUL_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

# A symmetric matmul has half as many tiles, and so needs a larger batch to fill the last wave.
_SYMMETRIC_BATCH_FACTOR = 4


def count_matrices_per_chunk(matrix_elements: int, device: torch.device) -> int:
    """Return how many matrices of this size one rank processes at once."""
    return max(get_device_profile(device).matrix_batch_numel // matrix_elements, 1)


class MatrixBucket(ParamBucket):
    """A bucket of parameters with equal shapes, ordered by owner rank.

    The matmuls need the matrices in one tensor. The weights and the buffers in `names` are not
    copied for that: smaller buckets or one table update them.
    """

    def __init__(
        self,
        states: dict[Tensor, ParamState],
        names: Sequence[str],
        owners: dict[Tensor, int],
        layout: WeightLayout,
        uses_tables: bool,
    ) -> None:
        states = {param: states[param] for param in sorted(states, key=owners.__getitem__)}
        super().__init__(states, ())
        # A table addresses the concatenated operands in the memory order of the weights.
        uses_tables &= all(weight.is_contiguous() for weight in self._get_local_weights())
        self._parts = [*(build_table_buckets if uses_tables else build_buckets)(states, names)]
        if [id(param) for part in self._parts for param in part.params] != [*map(id, states)]:
            self._parts = [ParamBucket({param: state}, names) for param, state in states.items()]
        self.is_matrix_batch = layout.is_matrix_batch
        self._exchange = create_exchange(self.params[0], self.is_matrix_batch)
        self._owners = [owners[param] for param in self.params]
        self.owned_states = [states[p] for p in self.params if owners[p] == self._exchange.rank]

    def run_rule(
        self,
        context: StepContext,
        call: RuleCall,
        source: Tensor | None = None,
        output: Tensor | None = None,
    ) -> list[Any]:
        return self._run_in_parts(self._parts, context, call, source, output)

    def has_valid_views(self) -> bool:
        return super().has_valid_views() and all(part.has_valid_views() for part in self._parts)

    def allocate_concatenated(self) -> Tensor:
        """Return an uninitialized tensor for the local shards, in the compute dtype."""
        weight = self._get_local_weights()[0]
        shape = len(self.params) * len(weight), *weight.shape[1:]
        dtype = storage.get_compute_dtype(weight.dtype)
        return torch.empty(shape, dtype=dtype, device=weight.device)

    def stack_owned_state(self, names: Iterable[str]) -> None:
        """Stack the state that only owners keep, and replace its entries with views."""
        for name in names if self.owned_states else ():
            tensors = [state[name] for state in self.owned_states]
            if len(tensors) == 1 and tensors[0].is_contiguous():  # avoids a copy in every step
                self._register_flat_buffer(name, tensors[0][None], self.owned_states, tensors)
                continue
            stacked = storage.concatenate_tensors(tensors).view(len(tensors), *tensors[0].shape)
            self._register_flat_buffer(name, stacked, self.owned_states, list(stacked))

    def get_matrices(self, name: str) -> Tensor:
        """Return a view of an owned buffer whose first axis counts matrices, experts included."""
        return self._merge_experts(self.get_buffer(name))

    def _merge_experts(self, stacked: Tensor) -> Tensor:
        return stacked.flatten(0, 1) if self.is_matrix_batch else stacked

    def run_on_owners(
        self, function: Callable[[Tensor], Tensor], shards: Tensor, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Apply `function` to each full matrix on its owner, and return the shards of its results.

        Args:
            function: A function of a batch of matrices that preserves their size.
            shards: The concatenated local shards.
            dtype: The dtype of the results, if it differs from that of `shards`.
        """
        matrices = self._exchange.gather_to_owners(shards.contiguous().view(-1), self._owners)
        if matrices.numel():
            with torch.autocast(shards.device.type, enabled=False):
                matrices = function(self._merge_experts(matrices)).contiguous()
        matrices = matrices.to(dtype or shards.dtype)  # also on a rank that owns none
        return self._exchange.scatter_from_owners(matrices, self._owners).view(shards.shape)

    def get_upcast_grad(self, scale: Tensor | None) -> Tensor:
        grad = storage.upcast_tensor(self.get_grad())
        return grad if scale is None else grad * scale.to(grad)


class MatrixOptimizer(RuleOptimizer):
    """An optimizer that puts the parameters for which `_is_matrix` holds in `MatrixBucket`s."""

    requirements = {"betas": checks.BETAS, "eps": checks.POSITIVE}
    matrix_buffers: ClassVar[tuple[str, ...]] = ()  # those that are sharded like their matrix
    _owner_indices: dict[Tensor, int]

    def __init__(
        self,
        params: ParamsT,
        compile: CompileOption,
        state_bits: int,
        triton: bool,
        **defaults: Any,
    ) -> None:
        checks.check_arguments(self.algorithm, checks.BOOLEAN, triton=triton)
        # The backend depends on the machine, so it stays out of param_groups and state dicts.
        self._backend: Backend = "triton" if triton else "torch"
        self._layouts: dict[Tensor, WeightLayout] = {}
        super().__init__(params, compile, state_bits, **defaults)

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Validate and add a parameter group, and record the weight layouts of its parameters.

        Args:
            param_group: The parameters under "params", and options that override the defaults.
        """
        if "triton" in param_group:
            raise ValueError(
                f"{self.algorithm}: a parameter group cannot set triton. "
                f"Pass triton={param_group['triton']!r} to the optimizer."
            )
        super().add_param_group(param_group)
        self._layouts |= {p: get_weight_layout(p) for p in self.param_groups[-1]["params"]}
        self._owner_indices = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_backend": self._backend, "_layouts": self._layouts}

    def _restore_group(self, group: ParamGroup, saved: ParamGroup) -> ParamGroup:
        restored = super()._restore_group(group, saved)
        restored.pop("triton", None)  # earlier versions saved it
        return restored

    def _get_layout(self, param: Tensor) -> WeightLayout:
        """Prefer the layout seen at construction, since a copied parameter loses its mark."""
        return self._layouts.get(param) or get_weight_layout(param)

    def _create_exchange(self, param: Tensor) -> MatrixExchange:
        return create_exchange(param, self._get_layout(param).is_matrix_batch)

    def _has_matrices(self, param: Tensor) -> bool:
        is_vectors = self._get_layout(param) is WeightLayout.STACKED_VECTORS
        return param.ndim >= 2 and param.numel() > 0 and not is_vectors

    def _is_matrix(self, param: Tensor, group: ParamGroup) -> bool:
        raise NotImplementedError

    def _create_matrix_bucket(
        self, states: dict[Tensor, ParamState], group: ParamGroup
    ) -> MatrixBucket:
        param, owners = next(iter(states)), self._get_owner_ranks(states)
        layout, uses_tables = self._get_layout(param), self._uses_tables(param.device)
        return MatrixBucket(states, self.matrix_buffers, owners, layout, uses_tables)

    def _update_batches(self, batches: list[ParamBatch]) -> None:
        for batch in batches if self._backend == "triton" else ():
            if reason := get_triton_unsupported_reason(batch.params[0]):
                raise ValueError(f"{self.algorithm}: cannot use triton=True: {reason}")
        super()._update_batches(batches)

    def _get_symmetric_matmul(self, device: torch.device) -> SymmetricMatmul:
        return self._dispatcher.select_kernel("symmetric_matmul", device, self._backend)

    def _get_owner_ranks(self, params: Iterable[Tensor]) -> dict[Tensor, int]:
        if not self._owner_indices:
            # Assign owners round-robin within each shape. Adding a group changes no earlier owner.
            ordered = [
                param
                for group in self.param_groups
                for param in sorted(group["params"], key=lambda param: tuple(param.shape))
                if param.ndim >= 2
            ]
            self._owner_indices = {param: index for index, param in enumerate(ordered)}
        return {
            param: self._owner_indices[param] % self._create_exchange(param).world_size
            for param in params
        }

    def _reset_plan(self) -> None:
        super()._reset_plan()
        self._owner_indices = {}

    def _get_batch_key(self, param: Tensor, group: ParamGroup) -> Hashable:
        matrix = (param.shape, self._get_layout(param)) if self._is_matrix(param, group) else None
        return super()._get_batch_key(param, group), matrix

    def _build_buckets(
        self, states: dict[Tensor, ParamState], group: ParamGroup
    ) -> Iterable[ParamBucket]:
        params = list(states)
        if not self._is_matrix(params[0], group):
            return super()._build_buckets(states, group)
        count = count_matrices_per_chunk(params[0].numel(), params[0].device)
        count *= self._create_exchange(params[0]).world_size
        if self._backend == "triton":
            count *= _SYMMETRIC_BATCH_FACTOR
        chunks = (params[start : start + count] for start in range(0, len(params), count))
        return [self._create_matrix_bucket({p: states[p] for p in each}, group) for each in chunks]
