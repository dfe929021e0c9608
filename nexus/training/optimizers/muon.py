"""Muon: momentum updates that are orthogonalized, so that all singular values are close to 1.

Rare directions of the gradient are then updated as much as dominant ones. This suits the hidden
matrices of a network. Embeddings, the output head and vectors use AdamW within the same optimizer.
Jordan et al. 2024, kellerjordan.github.io/posts/muon; Liu et al. 2025, arXiv 2502.16982.
"""

import math
import warnings
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from nexus.kernels.compile import CompileOption
from nexus.training._utils.device_profile import get_device_profile
from nexus.training._utils.outer_layers import find_outer_layers
from nexus.training._utils.weight_layouts import (
    WeightLayout,
    get_weight_layout,
    is_vector,
    mark_weight_layouts,
)
from nexus.training.optimizers import checks
from nexus.training.optimizers._buckets import ParamState, RuleCall
from nexus.training.optimizers._matrix_optimizer import (
    MATMUL_DTYPES,
    MatrixBucket,
    MatrixOptimizer,
    count_matrices_per_chunk,
)
from nexus.training.optimizers._newton_schulz import orthogonalize_matrices
from nexus.training.optimizers._param_batch import ParamBatch, ParamGroup
from nexus.training.optimizers.adamw import MOMENTS, step_adamw

# The default ratio of AdamW's learning rate to Muon's, for each `adjust_lr_fn`.
_ADAMW_LR_RATIOS = {"original": 0.1, "match_rms_adamw": 1.0}


def update_nesterov_momentum(
    update: Tensor, grad: Tensor, momentum: Tensor, *, one_minus_beta: Tensor, lookahead: Tensor
) -> None:
    torch.lerp(grad, momentum.lerp_(grad, one_minus_beta), lookahead, out=update)


class Muon(MatrixOptimizer):
    """Update each hidden matrix along its orthogonalized momentum, and other parameters by AdamW.

    The update is `w <- (1 - lr weight_decay) w - lr scale orthogonalize(momentum)`. Each expert in
    a stack is a separate matrix, and a convolution kernel is flattened after its first dimension.

    Args:
        model: A module, whose hidden matrices are found by `muon_groups`, or parameters. Of
            parameters, all with two or more dimensions are orthogonalized, except in groups with
            `use_muon=False`.
        lr: The learning rate.
        weight_decay: The coefficient of decoupled weight decay.
        momentum: The decay rate of the momentum.
        nesterov: Whether to use Nesterov momentum.
        ns_steps: The number of Newton-Schulz iterations.
        adjust_lr_fn: "original" sets the scale to sqrt(max(1, rows / columns)). "match_rms_adamw"
            sets it to 0.2 sqrt(max(rows, columns)), so that a learning rate tuned for AdamW
            transfers.
        adamw_lr_ratio: The learning rate of the AdamW parameters, divided by `lr`. None means 0.1
            with "original" and 1 with "match_rms_adamw".
        betas: The decay rates of AdamW's moments.
        eps: The constant in AdamW's denominator.
        product_dtype: The dtype of the Newton-Schulz matmuls: "float32", "float16" or "bfloat16".
            None selects the fastest one on the device.
        triton: Whether to use the Triton kernel for symmetric matmuls. It requires CUDA.
        state_bits: 32, or 8 to quantize the moment buffers of parameters with two or more
            dimensions.
        compile: Whether to compile the elementwise update into one kernel. None compiles from 2^22
            parameters on. "inductor" or "triton" also selects the backend.
    """

    algorithm = "Muon"
    matrix_buffers = ("momentum_buffer",)
    requirements = MatrixOptimizer.requirements | {
        "momentum": checks.FRACTION,
        "nesterov": checks.BOOLEAN,
        "ns_steps": checks.integer_at_least(1),
        "adjust_lr_fn": checks.one_of(*_ADAMW_LR_RATIOS),
        "adamw_lr_ratio": checks.allow_none(checks.NON_NEGATIVE),
        "product_dtype": checks.one_of(None, *MATMUL_DTYPES),
        "use_muon": checks.BOOLEAN,
    }

    def __init__(
        self,
        model: nn.Module | ParamsT,
        lr: float = 0.02,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        *,
        ns_steps: int = 5,
        adjust_lr_fn: str = "original",
        adamw_lr_ratio: float | None = None,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        product_dtype: str | None = None,
        triton: bool = False,
        state_bits: int = 32,
        compile: CompileOption = None,
    ) -> None:
        super().__init__(
            muon_groups(model) if isinstance(model, nn.Module) else model,
            compile,
            state_bits,
            triton,
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            adamw_lr_ratio=adamw_lr_ratio,
            betas=betas,
            eps=eps,
            product_dtype=product_dtype,
            use_muon=True,
        )

    def _is_matrix(self, param: Tensor, group: ParamGroup) -> bool:
        return bool(group["use_muon"]) and self._has_matrices(param)

    def _get_state_shapes(self, param: Tensor, group: ParamGroup) -> dict[str, tuple[int, ...]]:
        names = self.matrix_buffers if self._is_matrix(param, group) else MOMENTS
        return dict.fromkeys(names, param.shape)

    def _upgrade_state(self, param: Tensor, group: ParamGroup, saved: ParamState) -> ParamState:
        if "momentum_buffer" not in saved or self._is_matrix(param, group):
            return saved
        warnings.warn(
            f"Muon: a parameter of shape {tuple(param.shape)} was saved as a hidden matrix and now "
            "uses AdamW, so its moments restart from zero.",
            stacklevel=2,
        )
        return {}

    def _update_batch(self, batch: ParamBatch) -> None:
        group, param = batch.group, batch.params[0]
        if not self._is_matrix(param, group):
            ratio = group["adamw_lr_ratio"]
            step_adamw(batch, _ADAMW_LR_RATIOS[group["adjust_lr_fn"]] if ratio is None else ratio)
            return
        rows, columns = _get_matrix_shape(param, self._get_layout(param))
        if group["adjust_lr_fn"] == "original":
            scale = math.sqrt(max(1, rows / columns))
        else:
            scale = 0.2 * math.sqrt(max(rows, columns))
        beta = group["momentum"]
        scalars = batch.create_scalars(
            {"one_minus_beta": 1 - beta, "lookahead": beta if group["nesterov"] else 1.0}, 1
        )
        momentum_call = RuleCall(update_nesterov_momentum, self.matrix_buffers, scalars)
        direction = partial(self._compute_direction, group, momentum_call)
        batch.apply_direction(direction, lr=batch.lr * scale, decay=batch.decay)

    def _compute_direction(
        self, group: ParamGroup, momentum_call: RuleCall, bucket: MatrixBucket
    ) -> Tensor:
        update = bucket.allocate_concatenated()
        bucket.run_rule(self._context, momentum_call, output=update)
        if group["product_dtype"] is not None:
            dtype = MATMUL_DTYPES[group["product_dtype"]]
        elif update.dtype == torch.float64:
            dtype = update.dtype
        else:
            dtype = get_device_profile(update.device).matmul_dtype
        matmul = self._get_symmetric_matmul(update.device)

        def orthogonalize_all(matrices: Tensor) -> Tensor:
            if not bucket.is_matrix_batch:
                return orthogonalize_matrices(matrices.flatten(2), group["ns_steps"], dtype, matmul)
            chunk_size = count_matrices_per_chunk(matrices[0].numel(), matrices.device)
            for chunk in matrices.split(chunk_size):  # chunks bound the temporary memory
                chunk.copy_(orthogonalize_matrices(chunk, group["ns_steps"], dtype, matmul))
            return matrices

        return bucket.run_on_owners(orthogonalize_all, update, dtype)


def _get_matrix_shape(param: Tensor, layout: WeightLayout) -> tuple[int, int]:
    """Return the fan-out and the fan-in of each matrix in `param`."""
    if layout is WeightLayout.STACKED_MATRICES:
        return param.shape[1], param.shape[2]
    if layout in (WeightLayout.TRANSPOSED, WeightLayout.STACKED_TRANSPOSED):
        return param.shape[-1], param.shape[-2]
    return param.shape[0], math.prod(param.shape[1:])


def muon_groups(model: nn.Module) -> list[ParamGroup]:
    """Return a parameter group of hidden matrices, and one of the rest with `use_muon=False`.

    The second group holds the embeddings and the output head with their adapters, vectors, the
    stacked biases of experts, and tensors whose first dimension is 1, such as learned class tokens
    and position embeddings.

    Args:
        model: The model whose parameters are partitioned.
    """
    mark_weight_layouts(model)
    outer = find_outer_layers(model)
    excluded = {p for module in outer.embeddings | outer.heads for p in module.parameters()}

    groups: dict[bool, list[Tensor]] = {True: [], False: []}
    for param in model.parameters():
        is_matrix = get_weight_layout(param).is_matrix_batch or (
            not is_vector(param) and len(param) > 1
        )
        groups[is_matrix and param not in excluded].append(param)
    if not groups[True]:
        raise ValueError(
            f"Muon found no hidden matrix in this {type(model).__name__}, so all of it would use "
            "AdamW. To use Muon on its embeddings or its head, pass model.parameters()."
        )
    return [{"params": params, "use_muon": hidden} for hidden, params in groups.items() if params]
