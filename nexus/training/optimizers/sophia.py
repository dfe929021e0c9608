"""Sophia: momentum divided by an estimate of the Hessian's diagonal, clipped elementwise.

The estimate costs an extra forward and backward pass every few steps. Each estimator is a loss
whose gradient contains the estimate, so it works with DDP, FSDP2 and gradient accumulation.
`TrainingStep` runs the extra pass automatically. Liu et al. 2023, arXiv 2305.14342.
"""

import math
from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.optim.optimizer import ParamsT

from nexus._torch import is_fake
from nexus.compatibility import require_compatible
from nexus.kernels.compile import CompileOption
from nexus.training._utils import dtensor
from nexus.training._utils.constants import IGNORE
from nexus.training._utils.logit_chunks import iter_logit_chunks
from nexus.training.optimizers import checks
from nexus.training.optimizers._buckets import ParamState
from nexus.training.optimizers._param_batch import ParamBatch, ParamGroup, apply_update
from nexus.training.optimizers.base import RuleOptimizer


def apply_sophia_update(
    weight: Tensor,
    grad: Tensor,
    momentum: Tensor,
    hessian: Tensor,
    *,
    one_minus_beta1: Tensor,
    rho: Tensor,
    **coefficients: Tensor,
) -> None:
    momentum.lerp_(grad, one_minus_beta1)
    # Hutchinson's estimate can be negative; there the step is the sign of the momentum.
    curvature = (hessian * rho).clamp_min_(0).add_(1e-15)
    apply_update(weight, (momentum / curvature).clamp_(-1, 1), **coefficients)


def update_gauss_newton_average(
    _: Tensor, grad: Tensor, hessian: Tensor, *, one_minus_beta2: Tensor, tokens: Tensor
) -> None:
    hessian.lerp_((grad * tokens).mul_(grad), one_minus_beta2)


def update_hutchinson_average(
    _: Tensor, grad: Tensor, hessian: Tensor, *, one_minus_beta2: Tensor
) -> None:
    hessian.lerp_(grad, one_minus_beta2)


def _update_hessian_average(
    batch: ParamBatch, tokens: int | Tensor | None, update_index: int
) -> None:
    for state in batch.states:
        state["hessian_update"] = update_index
    one_minus_beta2 = 1 - batch.group["betas"][1]
    if tokens is None:
        batch.update_state(update_hutchinson_average, "hessian", one_minus_beta2=one_minus_beta2)
    else:
        batch.update_state(
            update_gauss_newton_average, "hessian", one_minus_beta2=one_minus_beta2, tokens=tokens
        )


def _find_zero_gradient_params(params: list[Tensor]) -> list[Tensor]:
    """Return the parameters whose gradient is zero, which a compiled graph gives in place of None.

    Each rank decides for its local shard. If the model's output depends on a shard and this
    gradient is still zero, then so is the training gradient that replaces it.
    """
    grads = {p: dtensor.get_local_tensor(p.grad) for p in params if p.grad is not None}
    nonzero = {p: grad.any() for p, grad in grads.items() if not (is_fake(grad) or grad.is_sparse)}
    if not nonzero:
        return []
    device = next(iter(nonzero)).device
    flags = torch.stack([flag.to(device) for flag in nonzero.values()]).tolist()  # one host read
    return [param for param, has_nonzero in zip(nonzero, flags, strict=True) if not has_nonzero]


class Sophia(RuleOptimizer):
    """A second-order optimizer that preconditions with a diagonal Hessian estimate h.

    The update is `w <- (1 - lr weight_decay) w - lr clip(m / (rho h + 1e-15), -1, 1)`. h is a
    moving average of estimates, and the Gauss-Newton estimate includes its factor of the token
    count. A parameter that gets no gradient from the sampled labels, such as one that only the loss
    uses, uses its next training gradient instead (the empirical Fisher).

    Args:
        params: The parameters to optimize, or dicts that define parameter groups.
        lr: The learning rate.
        betas: The decay rates of the momentum m and of h.
        rho: The factor on h. A larger value gives smaller updates, of which fewer are clipped.
        weight_decay: The coefficient of decoupled weight decay.
        hessian_interval: The number of steps between Hessian estimates.
        estimator: "gauss_newton" for cross-entropy losses, or "hutchinson" for any loss.
        state_bits: 32, or 8 to quantize the moment buffers of parameters with two or more
            dimensions.
        compile: Whether to compile the elementwise update into one kernel. None compiles from 2^22
            parameters on. "inductor" or "triton" also selects the backend.

    Example:
        In a custom loop, update the estimate before the training backward pass:

        >>> model, inputs = torch.nn.Linear(4, 3), torch.randn(8, 4)
        >>> optimizer = Sophia(model.parameters())
        >>> if optimizer.hessian_due:
        ...     optimizer.sampled_label_loss(model(inputs)).backward()
        ...     optimizer.update_hessian(tokens=8)
        >>> optimizer.hessian_due
        False
    """

    algorithm = "Sophia"
    buffers = ("exp_avg", "hessian")
    requirements = {
        "betas": checks.BETAS,
        "rho": checks.POSITIVE,
        "hessian_interval": checks.integer_at_least(1),
        "estimator": checks.one_of("gauss_newton", "hutchinson"),
    }
    device_group_keys = ("hessian_tokens",)
    is_capturable = False
    _estimator_loss_count = 0  # since the last `update_hessian`

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.965, 0.99),
        rho: float = 0.04,
        weight_decay: float = 0.1,
        *,
        hessian_interval: int = 10,
        estimator: str = "gauss_newton",
        state_bits: int = 32,
        compile: CompileOption = None,
    ) -> None:
        super().__init__(
            params,
            compile,
            state_bits,
            lr=lr,
            betas=betas,
            rho=rho,
            weight_decay=weight_decay,
            hessian_interval=hessian_interval,
            estimator=estimator,
            hessian_updates=0,
            hessian_age=math.inf,
            hessian_tokens=0,
        )

    @property
    def estimator(self) -> str:
        """The name of the Hessian estimator."""
        return str(self.param_groups[0]["estimator"])

    @property
    def needs_double_backward(self) -> bool:
        """Whether the estimator is Hutchinson's, which differentiates the gradient."""
        return self.estimator == "hutchinson"

    @property
    def hessian_due(self) -> bool:
        """Whether `update_hessian` must be called before the next step."""
        return any(group["hessian_age"] >= group["hessian_interval"] for group in self.param_groups)

    def sampled_label_loss(
        self, logits: Tensor, targets: Tensor | None = None, rank: int | None = None
    ) -> Tensor:
        """Return the Gauss-Newton-Bartlett loss: cross-entropy on labels sampled from the model.

        Args:
            logits: The model's output, with classes in the last dimension.
            targets: The true labels. Positions where they are -100 are excluded from the mean.
            rank: The data-parallel rank, by default the global rank. Ranks sample the labels that
                one process would sample for their concatenated batches.
        """
        self._require_estimator("gauss_newton", "sampled_label_loss")
        if rank is None:
            rank = dist.get_rank() if dist.is_initialized() else 0
        logits = logits.reshape(-1, logits.shape[-1])
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        token_count, class_count = logits.shape
        self._estimator_loss_count += 1  # each micro-batch samples different labels
        generator = self._create_generator(logits.device, self._estimator_loss_count)
        samples = torch.rand((rank + 1) * token_count, 1, generator=generator, device=logits.device)
        samples, chunk_labels = samples[rank * token_count :], []
        for chunk in iter_logit_chunks(logits):
            cumulative = chunk.softmax(-1, dtype=logits.dtype).cumsum_(-1)
            thresholds, samples = samples[: len(chunk)] * cumulative[:, -1:], samples[len(chunk) :]
            chunk_labels.append(torch.searchsorted(cumulative, thresholds, right=True)[:, 0])
        labels = torch.cat(chunk_labels).clamp_(max=class_count - 1)
        if targets is not None:
            labels = labels.masked_fill(targets.flatten() == IGNORE, IGNORE)
        total = F.cross_entropy(logits, labels, reduction="sum")
        return total / (labels != IGNORE).sum().clamp(min=1)

    def hutchinson_loss(self, loss: Tensor) -> Tensor:
        """Return Hutchinson's loss <gradient, u> for random signs u, whose gradient is H u.

        The model must support double backward, which fused attention and FSDP2 do not.

        Args:
            loss: The training loss, before its backward pass.
        """
        self._require_estimator("hutchinson", "hutchinson_loss")
        self._estimator_loss_count += 1
        params, signs = zip(*self._sample_signs(), strict=True)
        grads = torch.autograd.grad(loss, params, create_graph=True, allow_unused=True)
        products = [(g * u).sum() for g, u in zip(grads, signs, strict=True) if g is not None]
        return torch.stack(products).sum()

    @torch.no_grad()
    def update_hessian(self, tokens: int | Tensor | None = None) -> None:
        """Update the Hessian average from the gradients of the estimator's loss, and clear them.

        Args:
            tokens: The number of sampled labels in the mean, over all ranks. It is required with
                the Gauss-Newton estimator, and must be None with Hutchinson's.
        """
        if (tokens is None) == (self.estimator == "gauss_newton"):
            raise ValueError(
                "Sophia: update_hessian takes tokens, the number of sampled labels over all "
                "ranks, if and only if estimator='gauss_newton'. "
                f"Got {tokens=} with estimator={self.estimator!r}."
            )
        if not isinstance(tokens, Tensor):
            checks.check_arguments(
                "Sophia", checks.allow_none(checks.integer_at_least(1)), tokens=tokens
            )
        params = [param for param in self._get_params() if param.grad is not None]
        if not params and not self._step_in_progress:
            raise RuntimeError(
                "Sophia: call backward on the estimator's loss before update_hessian"
            )
        if tokens is None:
            if not self._estimator_loss_count:
                raise RuntimeError(
                    "Sophia: call backward on hutchinson_loss(loss) before update_hessian"
                )
            for param, signs in self._sample_signs():
                if param.grad is not None:
                    param.grad.mul_(signs)
        else:
            for param in _find_zero_gradient_params(params):
                param.grad = None
        for batch in self._get_active_batches():
            _update_hessian_average(batch, tokens, batch.group["hessian_updates"] + 1)
        for group in self.param_groups:
            group["hessian_updates"] += 1
            group.update(hessian_age=0, hessian_tokens=0 if tokens is None else tokens)
        self.discard_estimate()

    @torch.no_grad()
    def update_parameter_hessian(
        self, param: Tensor, group: ParamGroup, tokens: int | Tensor
    ) -> None:
        """Update one parameter's Gauss-Newton average. `update_hessian` then only ends the pass.

        Args:
            param: A parameter that has a gradient of `sampled_label_loss`.
            group: Its parameter group.
            tokens: The number of sampled labels in the mean, over all ranks.
        """
        batch = self._begin_parameter_step(param, group)
        if not _find_zero_gradient_params([param]):
            _update_hessian_average(batch, tokens, group["hessian_updates"] + 1)

    def discard_estimate(self) -> None:
        """Clear the estimator's gradients, for example after an overflow. The update stays due."""
        self._estimator_loss_count, self._step_in_progress = 0, False
        self.zero_grad()

    def _sample_signs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield Hutchinson's sign vectors, which are equal on all ranks until the next update."""
        for index, param in enumerate(p for p in self._get_params() if p.requires_grad):
            is_sharded = dtensor.get_sharding_spec(param) is not None
            require_compatible({"optimizer": "Sophia"}, double_backward=True, sharding=is_sharded)
            generator = self._create_generator(param.device, index)
            yield param, param.new_empty(param.shape).bernoulli_(generator=generator) * 2 - 1

    def _create_generator(self, device: torch.device, stream: int) -> torch.Generator:
        # A separate generator makes resuming reproducible and leaves the global RNG unaffected.
        seed = hash((self.param_groups[0]["hessian_updates"], stream))
        return torch.Generator(device).manual_seed(seed)

    def _require_estimator(self, estimator: str, method: str) -> None:
        if self.estimator != estimator:
            raise ValueError(f"Sophia: {method} needs estimator={estimator!r}")

    def _create_state(self, param: Tensor, group: ParamGroup) -> ParamState:
        # "hessian_update" is the number of the last estimate that included this parameter.
        return super()._create_state(param, group) | {"hessian_update": 0}

    def _update_batches(self, batches: list[ParamBatch]) -> None:
        if any(batch.lr and not batch.group["hessian_updates"] for batch in batches):
            raise RuntimeError(
                "Sophia has no Hessian estimate, and would reduce to sign momentum. "
                "Call update_hessian whenever hessian_due is true, or train with TrainingStep."
            )
        super()._update_batches(batches)

    def _end_step(self) -> None:
        for group in self.param_groups:
            group["hessian_age"] += 1

    def _update_batch(self, batch: ParamBatch) -> None:
        group, latest = batch.group, batch.group["hessian_updates"]
        if self.estimator == "gauss_newton":
            for param, state in zip(batch.params, batch.states, strict=True):
                if state["hessian_update"] < latest:
                    single_batch = self._create_single_batch(param, group)
                    _update_hessian_average(single_batch, group["hessian_tokens"], latest)
        batch.update_weights(
            apply_sophia_update,
            *self.buffers,
            one_minus_beta1=1 - group["betas"][0],
            rho=group["rho"],
            lr=batch.lr,
            decay=batch.decay,
        )
