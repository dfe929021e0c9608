"""SOAP: Adam in the eigenbases of Shampoo's factors, the gradient's Gram matrices along each axis.

An axis of length n costs two n x n matrices of state and three matmuls per step. Both moments are
stored in the rotated basis, which saves a fourth. Vyas et al. 2024, arXiv 2409.11321.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim.optimizer import ParamsT, StateDict

from nexus.kernels import batched_matmul
from nexus.kernels.compile import CompileOption
from nexus.training._utils import dtensor
from nexus.training._utils.weight_layouts import mark_weight_layouts
from nexus.training.optimizers import _eigenbases as eigenbases
from nexus.training.optimizers import _state_storage as storage
from nexus.training.optimizers import checks
from nexus.training.optimizers._buckets import ParamState
from nexus.training.optimizers._matrix_optimizer import MATMUL_DTYPES, MatrixBucket, MatrixOptimizer
from nexus.training.optimizers._param_batch import ParamBatch, ParamGroup
from nexus.training.optimizers.adamw import (
    MOMENTS,
    apply_adamw_update,
    compute_adam_direction,
    compute_bias_correction,
)


class SOAP(MatrixOptimizer):
    """Run Adam in the eigenbases of the Shampoo preconditioner.

    The update is `w <- (1 - lr weight_decay) (w - lr rotate_back(Adam(rotate(g))))`. The first step
    only computes the bases. Vectors use plain Adam, and each expert in a stack has its own factors.
    Under sharding, all state of a matrix lives on its owner rank, so every rank must call
    `state_dict` and `load_state_dict`.

    Args:
        params: Parameters, parameter groups, or a module. A module distinguishes stacks of experts
            from convolution kernels regardless of their shapes.
        lr: The learning rate.
        betas: The decay rates of Adam's moments.
        eps: The constant that is added to the denominator for numerical stability.
        weight_decay: The coefficient of decoupled weight decay.
        shampoo_beta: The decay rate of the factors. None means `betas[1]`.
        precondition_frequency: The number of updates between power iterations on the bases.
        max_precond_dim: The maximum length of an axis that is rotated.
        product_dtype: "bfloat16" runs the per-step matmuls in bf16. None uses the state's dtype.
        triton: Whether to use the Triton kernel for symmetric matmuls. It requires CUDA.
        state_bits: 32, or 8 to quantize the moment buffers of parameters with two or more
            dimensions.
        compile: Whether to compile the elementwise update into one kernel. None compiles from 2^22
            parameters on. "inductor" or "triton" also selects the backend.
    """

    algorithm = "SOAP"
    buffers = MOMENTS
    is_capturable = False
    requirements = MatrixOptimizer.requirements | {
        "shampoo_beta": checks.allow_none(checks.FRACTION),
        "precondition_frequency": checks.integer_at_least(1),
        "max_precond_dim": checks.integer_at_least(0),
        # The Gram matrix of a gradient exceeds the dynamic range of fp16.
        "product_dtype": checks.one_of(None, "bfloat16"),
    }

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        shampoo_beta: float | None = None,
        precondition_frequency: int = 10,
        max_precond_dim: int = 10_000,
        product_dtype: str | None = None,
        triton: bool = False,
        state_bits: int = 32,
        compile: CompileOption = None,
    ) -> None:
        if isinstance(params, nn.Module):
            mark_weight_layouts(params)
            params = params.parameters()
        super().__init__(
            params,
            compile,
            state_bits,
            triton,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            shampoo_beta=shampoo_beta,
            precondition_frequency=precondition_frequency,
            max_precond_dim=max_precond_dim,
            product_dtype=product_dtype,
        )

    def _update_batch(self, batch: ParamBatch) -> None:
        group, update_count = batch.group, batch.step - 1
        is_matrix, grad_scale = self._is_matrix(batch.params[0], group), self._context.grad_scale
        if update_count == 0:
            for bucket in batch.buckets:
                if isinstance(bucket, MatrixBucket):
                    initialize = partial(self._initialize_bases, bucket, group)
                    bucket.run_on_owners(initialize, bucket.get_upcast_grad(grad_scale))
            return
        beta1, beta2 = group["betas"]
        adam = {"one_minus_beta1": 1 - beta1, "one_minus_beta2": 1 - beta2, "eps": group["eps"]}
        lr = batch.lr * compute_bias_correction(group["betas"], update_count) * (1 - batch.decay)
        if not is_matrix:
            batch.update_weights(apply_adamw_update, *MOMENTS, lr=lr, decay=batch.decay, **adam)
            return
        scalars = batch.create_scalars(adam, 1, scales_grad=False)

        def get_direction(bucket: MatrixBucket) -> Tensor:
            compute_direction = partial(self._compute_direction, batch, scalars, bucket)
            return bucket.run_on_owners(compute_direction, bucket.get_upcast_grad(grad_scale))

        batch.apply_direction(get_direction, lr=lr, decay=batch.decay)

    def _initialize_bases(self, bucket: MatrixBucket, group: ParamGroup, grads: Tensor) -> Tensor:
        self._update_factors(bucket, group, grads)
        for axis, factor in _get_state_by_axis(bucket, "factor").items():
            _get_state_by_axis(bucket, "basis")[axis].copy_(eigenbases.compute_eigenbasis(factor))
        return grads

    def _compute_direction(
        self, batch: ParamBatch, adam: dict[str, Tensor], bucket: MatrixBucket, grads: Tensor
    ) -> Tensor:
        group, update_count, compute_dtype = batch.group, batch.step - 1, grads.dtype
        matmul_dtype = MATMUL_DTYPES.get(group["product_dtype"], compute_dtype)
        grads = grads.to(matmul_dtype)
        bases = {
            axis: basis.to(matmul_dtype)
            for axis, basis in _get_state_by_axis(bucket, "basis").items()
        }
        rotated = eigenbases.rotate_to_bases(grads, bases)
        moments = [bucket.get_buffer(name) for name in MOMENTS]
        direction = storage.run_update_rule(
            self._dispatcher,
            _compute_rotated_direction,
            rotated.view(moments[0].shape),
            moments,
            adam,
        )
        direction = direction.to(matmul_dtype).view(grads.shape)
        direction = eigenbases.rotate_from_bases(direction, bases)

        self._update_factors(bucket, group, grads)
        if update_count % group["precondition_frequency"] == 0:
            _refresh_bases(bucket)
        return direction.to(compute_dtype)

    def _update_factors(self, bucket: MatrixBucket, group: ParamGroup, grads: Tensor) -> None:
        beta = group["betas"][1] if group["shampoo_beta"] is None else group["shampoo_beta"]
        matmul = self._get_symmetric_matmul(grads.device)
        for axis, factor in _get_state_by_axis(bucket, "factor").items():
            eigenbases.update_factor(factor, grads, axis, beta, matmul)

    def _get_rotated_axes(self, param: Tensor, group: ParamGroup) -> list[int]:
        first = 1 if self._get_layout(param).is_matrix_batch else 0
        axes = range(first, param.ndim) if self._has_matrices(param) else ()
        return [axis for axis in axes if 1 < param.shape[axis] <= group["max_precond_dim"]]

    def _is_matrix(self, param: Tensor, group: ParamGroup) -> bool:
        return bool(self._get_rotated_axes(param, group))

    def _get_state_shapes(self, param: Tensor, group: ParamGroup) -> dict[str, tuple[int, ...]]:
        shapes = super()._get_state_shapes(param, group)
        experts = param.shape[:1] if self._get_layout(param).is_matrix_batch else ()
        for axis in self._get_rotated_axes(param, group):
            size = param.shape[axis]
            shapes[f"factor_{axis}"] = shapes[f"basis_{axis}"] = (*experts, size, size)
        return shapes

    def _create_state(self, param: Tensor, group: ParamGroup) -> ParamState:
        if not self._is_matrix(param, group):
            return super()._create_state(param, group)
        shapes, exchange = self._get_state_shapes(param, group), self._create_exchange(param)
        if self._get_owner_ranks([param])[param] != exchange.rank:
            return dict.fromkeys(shapes)
        bits = group["state_bits"]
        return {
            name: storage.to_state_storage(
                _create_zeros(param, exchange.get_owned_shape(shape)), name, bits
            )
            for name, shape in shapes.items()
        }

    def _create_matrix_bucket(
        self, states: dict[Tensor, ParamState], group: ParamGroup
    ) -> MatrixBucket:
        bucket = super()._create_matrix_bucket(states, group)
        bucket.stack_owned_state(self._get_state_shapes(bucket.params[0], group))
        return bucket

    def state_dict(self) -> StateDict:
        """Return the state, with the owners' tensors sharded so that any world size can load it."""
        saved = super().state_dict()
        for param, group, key in self._iter_saved_params(saved):
            if self._is_matrix(param, group) and dtensor.get_sharding_spec(param) is not None:
                state = saved["state"][key] = dict(saved["state"][key])
                exchange = self._create_exchange(param)
                owner = self._get_owner_ranks([param])[param]
                for name, shape in self._get_state_shapes(param, group).items():
                    owned = _create_zeros(param, shape) if state[name] is None else state[name]
                    state[name] = exchange.distribute_state(storage.upcast_tensor(owned), owner)
        return saved

    def _restore_param_state(
        self, param: Tensor, group: ParamGroup, saved: ParamState
    ) -> ParamState:
        if not self._is_matrix(param, group):
            return super()._restore_param_state(param, group, saved)
        state = {"step": saved["step"]} | self._create_state(param, group)
        for name in self._get_state_shapes(param, group):
            owned = self._create_exchange(param).gather_state(saved[name])
            if state[name] is not None:
                state[name].copy_(owned)
        return state

    def _upgrade_state(self, param: Tensor, group: ParamGroup, saved: ParamState) -> ParamState:
        """Split by expert the state of a stack that was preconditioned as one tensor."""
        is_stack = self._get_layout(param).is_matrix_batch or not self._has_matrices(param)
        bases = {axis: f"basis_{axis}" for axis in range(param.ndim) if f"basis_{axis}" in saved}
        is_shared = bool(bases) and all(saved[name].ndim == 2 for name in bases.values())
        if not (is_stack and is_shared and saved["exp_avg"].shape == param.shape):
            return saved
        full = {
            name: storage.upcast_tensor(
                value.full_tensor() if isinstance(value, DTensor) else value
            )
            for name, value in saved.items()
            if name != "step"
        }
        for axis in bases.keys() - self._get_rotated_axes(param, group):
            basis = full[bases[axis]][None]
            # Adam treats the rotated components as uncorrelated, so their variances add.
            for name, weights in zip(MOMENTS, (basis, basis.square()), strict=True):
                full[name] = eigenbases.rotate_from_bases(full[name][None], {axis + 1: weights})[0]
        state = {"step": saved["step"]}
        for name, shape in self._get_state_shapes(param, group).items():
            # A shared factor is the sum of the experts' factors.
            value = full[name] / len(param) if name.startswith("factor") else full[name]
            state[name] = value = value.expand(shape)
            if isinstance(param, DTensor):
                mesh, placements = param.device_mesh, param.placements
                state[name] = distribute_tensor(value, mesh, placements, src_data_rank=None)
        return state


def _compute_rotated_direction(
    exp_avg: Tensor, grad: Tensor, exp_avg_sq: Tensor, **adam: Tensor
) -> Tensor:
    return compute_adam_direction(grad, exp_avg, exp_avg_sq, **adam)


def _refresh_bases(bucket: MatrixBucket) -> None:
    """Update the bases. The momentum is rotated into them; the second moment is only permuted."""
    exp_avg, exp_avg_sq = (bucket.get_matrices(name) for name in MOMENTS)
    factors, transitions = _get_state_by_axis(bucket, "factor"), {}
    for axis, basis in _get_state_by_axis(bucket, "basis").items():
        new_basis, order = eigenbases.run_power_iteration(factors[axis], basis)
        exp_avg_sq.copy_(eigenbases.permute_axis(exp_avg_sq, axis, order))
        transitions[axis] = batched_matmul(basis.mT, new_basis)
        basis.copy_(new_basis)
    exp_avg.copy_(eigenbases.rotate_to_bases(exp_avg, transitions))


def _get_state_by_axis(bucket: MatrixBucket, prefix: str) -> dict[int, Tensor]:
    """Return the stacked factors or bases, keyed by the axis that they belong to."""
    offset = 0 if bucket.is_matrix_batch else 1
    names = {axis + offset: f"{prefix}_{axis}" for axis in range(bucket.params[0].ndim)}
    state = bucket.owned_states[0]
    return {axis: bucket.get_matrices(name) for axis, name in names.items() if name in state}


def _create_zeros(param: Tensor, shape: tuple[int, ...]) -> Tensor:
    return torch.zeros(shape, dtype=storage.get_compute_dtype(param.dtype), device=param.device)
