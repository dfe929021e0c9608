"""Prodigy: AdamW with a learning rate set by d, a lower bound on the distance to the solution.

Keep `lr` at 1 and decay it with a schedule. Prodigy stores four buffers where AdamW stores two, and
reads the weights twice per step, because the update depends on a sum over all of them.
Mishchenko and Defazio 2024, arXiv 2306.06101.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from nexus.kernels.compile import CompileOption
from nexus.training._utils import dtensor
from nexus.training.optimizers import checks
from nexus.training.optimizers._param_batch import ParamBatch, ParamGroup
from nexus.training.optimizers.adamw import MOMENTS, apply_adamw_update, compute_bias_correction
from nexus.training.optimizers.base import RuleOptimizer

_GLOBAL_OPTIONS = ("d0", "d_coef", "growth_rate", "beta3")


def accumulate_distance_terms(
    weight: Tensor, grad: Tensor, origin: Tensor, grad_sum: Tensor, *, beta3: Tensor, gain: Tensor
) -> tuple[Tensor, Tensor]:
    """Update `grad_sum`, and return this tensor's terms in the numerator and denominator of d."""
    grad_sum.mul_(beta3).addcmul_(grad, gain)
    return (origin - weight).mul_(grad).sum(), grad_sum.abs().sum()


def apply_prodigy_update(
    weight: Tensor, grad: Tensor, *moments: Tensor, d: Tensor, **adamw: Tensor
) -> None:
    apply_adamw_update(weight, grad * d, *moments, **adamw)


class Prodigy(RuleOptimizer):
    """AdamW on the gradient d g with the learning rate d lr, where d is estimated during training.

    d grows to `sum <g, w0 - w> / |sum g|_1`. Both sums weight each step by d² lr and decay by
    `beta3`. All parameter groups and shards share one d, which stays on the device.

    Args:
        params: The parameters to optimize, or dicts that define parameter groups.
        lr: The factor on d. Keep it at 1 and decay it with a schedule.
        betas: The decay rates of Adam's moments.
        eps: The constant that is added to the denominator for numerical stability.
        weight_decay: The coefficient of decoupled weight decay.
        beta3: The decay rate of the two sums. None means the square root of `betas[1]`.
        d0: The initial value of d.
        d_coef: The factor on the estimate of d.
        growth_rate: The maximum factor by which d grows per step, after its first increase.
        use_bias_correction: Whether to apply Adam's bias correction.
        safeguard_warmup: Whether to omit `lr` from the denominator of the estimate, which keeps a
            warmup from inflating d.
        stages: The process group of ranks that hold different parameters, such as pipeline stages.
            Every rank in it must call `step`.
        state_bits: 32, or 8 to quantize the moment buffers of parameters with two or more
            dimensions.
        compile: Whether to compile the elementwise update into one kernel. None compiles from 2^22
            parameters on. "inductor" or "triton" also selects the backend.
    """

    algorithm = "Prodigy"
    buffers = (*MOMENTS, "origin", "grad_sum")
    # "estimate" holds d, the maximum bound so far and the bound's numerator. It is stored in the
    # groups because `torch.distributed.checkpoint` restores no state for a frozen stage.
    device_group_keys = ("estimate",)
    needs_all_gradients = True
    is_capturable = False
    requirements = {
        "betas": checks.BETAS,
        "beta3": checks.allow_none(checks.FRACTION),
        "eps": checks.POSITIVE,
        "d0": checks.POSITIVE,
        "d_coef": checks.POSITIVE,
        "growth_rate": checks.number_at_least(1),
        "use_bias_correction": checks.BOOLEAN,
        "safeguard_warmup": checks.BOOLEAN,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        beta3: float | None = None,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        stages: dist.ProcessGroup | None = None,
        state_bits: int = 32,
        compile: CompileOption = None,
    ) -> None:
        self.stages = stages
        super().__init__(
            params,
            compile,
            state_bits,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            beta3=beta3,
            d0=d0,
            d_coef=d_coef,
            growth_rate=growth_rate,
            use_bias_correction=use_bias_correction,
            safeguard_warmup=safeguard_warmup,
            estimate=[d0, d0, 0.0],
        )

    @property
    def d(self) -> float:
        """The current distance estimate. Reading it synchronizes the host with the GPU."""
        return float(self.param_groups[0]["estimate"][0])

    def set_pipeline_group(self, group: dist.ProcessGroup) -> None:
        """Share d across pipeline stages, unless `stages` is already set.

        Args:
            group: The process group of the pipeline stages.
        """
        if self.stages is None:
            self.stages = group

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Add a parameter group that shares the current estimate of d.

        Args:
            param_group: The parameters under "params", and options that override the defaults. It
                cannot override `d0`, `d_coef`, `growth_rate` or `beta3`.
        """
        for name in _GLOBAL_OPTIONS:
            if param_group.get(name, self.defaults[name]) != self.defaults[name]:
                raise ValueError(f"Prodigy: all groups share one d, so a group cannot set {name}")
        if self.param_groups:
            param_group["estimate"] = self.param_groups[0]["estimate"]
        super().add_param_group(param_group)

    def _get_estimate(self) -> Tensor:
        device = self._get_params()[0].device
        dtype = torch.float32 if device.type == "mps" else torch.float64
        estimate = self.param_groups[0]["estimate"]
        if isinstance(estimate, Tensor):
            return estimate.to(device, dtype)
        return torch.stack(list(self._context.uploader.upload_scalars(estimate, dtype, device)))

    def _step_without_gradients(self) -> None:
        self._update_batches([])  # other stages may be waiting in the all-reduce
        self._mark_state_initialized()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a saved state, including the estimate of d.

        Args:
            state_dict: The result of `Prodigy.state_dict()`.
        """
        super().load_state_dict(state_dict)
        self._mark_state_initialized()

    def _mark_state_initialized(self) -> None:
        """Give a frozen stage state, or `distributed.checkpoint` would step it alone and hang."""
        params = self._get_params()
        if self.stages is not None and not any(param.requires_grad for param in params):
            self.state.setdefault(params[0], {})

    def _update_batches(self, batches: list[ParamBatch]) -> None:
        active = [batch for batch in batches if batch.lr > 0]
        if not active and self.stages is None:
            return
        estimate = self._get_estimate()
        d = estimate[0]
        sums = sum((self._compute_distance_terms(batch, d) for batch in active), d.new_zeros(2))
        if self.stages is not None:
            dist.all_reduce(sums, group=self.stages)
        increment, norm = sums.unbind()
        # While all gradients are zero, d cannot be estimated and no update is applied.
        has_gradient = norm != 0
        next_estimate = self._compute_next_estimate(estimate, increment, norm)
        estimate = torch.where(has_gradient, next_estimate, estimate)
        for group in self.param_groups:
            group["estimate"] = estimate
        for batch in active:
            beta1, beta2 = batch.group["betas"]
            lr = d * has_gradient * _get_corrected_lr(batch)
            batch.update_weights(
                apply_prodigy_update,
                *MOMENTS,
                d=d,
                one_minus_beta1=1 - beta1,
                one_minus_beta2=1 - beta2,
                eps=estimate[0] * batch.group["eps"],
                lr=lr,
                decay=lr * batch.group["weight_decay"],
            )
            batch.increment_step()

    def _compute_distance_terms(self, batch: ParamBatch, d: Tensor) -> Tensor:
        """Return this batch's contribution to the numerator's increase and to the denominator."""
        if batch.step == 1:
            batch.copy_weights_to("origin")
        group = batch.group
        scale = d * d / group["d0"]  # divided by d0 so that the buffer does not underflow
        gain = scale * _get_corrected_lr(batch)
        parts = batch.update_state(
            accumulate_distance_terms,
            "origin",
            "grad_sum",
            beta3=self._get_beta3(),
            gain=scale if group["safeguard_warmup"] else gain,
        )
        sums = torch.stack([value for part in parts for value in part]).to(d).view(-1, 2).sum(0)
        sums[0].mul_(gain)
        return dtensor.sum_over_shards(batch.params[0], sums)

    def _compute_next_estimate(self, estimate: Tensor, increment: Tensor, norm: Tensor) -> Tensor:
        group = self.param_groups[0]
        d, max_bound, numerator = estimate.unbind()
        numerator = increment.add(numerator, alpha=self._get_beta3())
        bound = group["d_coef"] * numerator / norm
        max_bound = max_bound.maximum(bound)
        # `growth_rate` does not limit the first increase from d0.
        d = torch.where(d == group["d0"], d.maximum(bound), d)
        return torch.stack([max_bound.minimum(d * group["growth_rate"]), max_bound, numerator])

    def _get_beta3(self) -> float:
        group = self.param_groups[0]
        return math.sqrt(group["betas"][1]) if group["beta3"] is None else float(group["beta3"])

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "stages": self.stages}


def _get_corrected_lr(batch: ParamBatch) -> float:
    group = batch.group
    is_corrected = group["use_bias_correction"]
    return batch.lr * (compute_bias_correction(group["betas"], batch.step) if is_corrected else 1.0)
