"""Schedule-Free AdamW: iterate averaging in place of learning rate decay.

There are three sequences: z receives the updates, x is the running average of z, and gradients are
evaluated at y = beta1 x + (1 - beta1) z. The model holds y in training mode and x after `eval()`.
Only z and the second moment are stored, so the state is as large as AdamW's.
Defazio et al. 2024, arXiv 2405.15682.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import ParamsT, StateDict

from nexus.kernels.compile import CompileOption
from nexus.training.optimizers import _state_storage as storage
from nexus.training.optimizers import checks
from nexus.training.optimizers._buckets import ParamState
from nexus.training.optimizers._param_batch import ParamBatch, ParamGroup
from nexus.training.optimizers.base import RuleOptimizer


def apply_schedule_free_update(
    y: Tensor,
    grad: Tensor,
    z: Tensor,
    exp_avg_sq: Tensor,
    *,
    one_minus_beta2: Tensor,
    eps: Tensor,
    decay: Tensor,
    averaging: Tensor,
    y_lr: Tensor,
    z_lr: Tensor,
) -> None:
    exp_avg_sq.lerp_(grad * grad, one_minus_beta2)
    direction = (y * decay).addcdiv_(grad, exp_avg_sq.sqrt().add_(eps))
    y.lerp_(z, averaging).addcmul_(direction, y_lr, value=-1)
    z.addcmul_(direction, z_lr, value=-1)


class ScheduleFreeAdamW(RuleOptimizer):
    """AdamW that averages its iterates, and so needs no learning rate schedule.

    The update is `z <- z - lr (g / (sqrt(v) + eps) + weight_decay y)` and `x <- x + c (z - x)`. The
    optimizer starts in training mode. Call `eval()` before you evaluate or export the model, and
    `train()` to continue with bitwise identical results.

    Args:
        params: The parameters to optimize, or dicts that define parameter groups.
        lr: The learning rate.
        betas: The weight of x in y, which must be positive, and the decay rate of v.
        eps: The constant that is added to the denominator for numerical stability.
        weight_decay: The coefficient of decoupled weight decay.
        warmup_steps: The number of linear warmup steps.
        r: The exponent of the step number in a step's weight in the average.
        weight_lr_power: The exponent of the highest learning rate so far in that weight.
        state_bits: 32, or 8 to quantize the moment buffers of parameters with two or more
            dimensions.
        compile: Whether to compile the elementwise update into one kernel. None compiles from 2^22
            parameters on. "inductor" or "triton" also selects the backend.
    """

    algorithm = "ScheduleFreeAdamW"
    buffers = ("z", "exp_avg_sq")
    requirements = {
        # With beta1 = 0, y equals z, and x cannot be recovered from them.
        "betas": checks.Requirement(
            "two numbers in [0, 1), the first above 0",
            lambda x: checks.BETAS.is_satisfied(x) and x[0] > 0,
        ),
        "eps": checks.POSITIVE,
        "warmup_steps": checks.integer_at_least(0),
        "r": checks.NON_NEGATIVE,
        "weight_lr_power": checks.NON_NEGATIVE,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float = 2.5e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        state_bits: int = 32,
        compile: CompileOption = None,
    ) -> None:
        super().__init__(
            params,
            compile,
            state_bits,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            warmup_steps=warmup_steps,
            r=r,
            weight_lr_power=weight_lr_power,
            train_mode=True,
            steps=0,
            highest_lr=0.0,
            weight_sum=0.0,
        )

    @torch.no_grad()
    def eval(self) -> None:
        """Load the average x into the model. A copy of y is kept, since inverting is inexact."""
        for param, group, state in self._switch_mode(to_train_mode=False):
            state["y"] = param.clone()
            param.copy_(compute_averaged_weights(group, state))

    @torch.no_grad()
    def train(self) -> None:
        """Load y back into the model. A weight that changed in eval mode becomes the new x."""
        for param, group, state in self._switch_mode(to_train_mode=True):
            if state["y"] is not None:
                new_y = storage.upcast_tensor(param).lerp(state["z"], 1 - group["betas"][0])
                stored_y = storage.cast_like(param, new_y) if state["step"] else param
                x = storage.cast_like(param, compute_averaged_weights(group, state))
                param.copy_(torch.where(param == x, state["y"], stored_y))
                state["y"] = None

    def _switch_mode(self, to_train_mode: bool) -> Iterator[tuple[Tensor, ParamGroup, ParamState]]:
        for group in self.param_groups:
            if group["train_mode"] != to_train_mode:
                group["train_mode"] = to_train_mode
                yield from ((p, group, self.state[p]) for p in group["params"] if self.state.get(p))

    def state_dict(self) -> StateDict:
        """Return the state, with y in both modes: distributed checkpoints load only known keys."""
        saved = super().state_dict()
        for param, _, key in self._iter_saved_params(saved):
            # Copy the entry, so that it keeps y if `train()` is called before it is written.
            state = saved["state"][key] = dict(saved["state"][key])
            if state["y"] is None:
                state["y"] = param.detach().clone()
        return saved

    def _create_state(self, param: Tensor, group: ParamGroup) -> ParamState:
        return super()._create_state(param, group) | {"y": None}

    def _restore_param_state(
        self, param: Tensor, group: ParamGroup, saved: ParamState
    ) -> ParamState:
        y = None if group["train_mode"] else saved["y"]
        state = super()._restore_param_state(param, group, saved | {"y": y})
        if group["train_mode"] and not isinstance(param, DTensor):
            _replace_average_with_y(param, group, state | {"y": saved["y"].to(param.device)})
        return state

    def _update_batches(self, batches: list[ParamBatch]) -> None:
        if not all(group["train_mode"] for group in self.param_groups):
            raise RuntimeError("ScheduleFreeAdamW is in eval mode: call optimizer.train() first")
        super()._update_batches(batches)

    def _end_step(self) -> None:
        for group in self.param_groups:
            group.update(_compute_step_coefficients(group)[2])

    def _update_batch(self, batch: ParamBatch) -> None:
        _step_batch(batch, *_compute_step_coefficients(batch.group)[:2])


def compute_averaged_weights(group: ParamGroup, state: ParamState) -> Tensor:
    """Return the average x, by solving y = (1 - beta1) z + beta1 x."""
    y: Tensor = state["y"]
    if not state["step"]:
        return y
    return storage.upcast_tensor(y).lerp(state["z"], 1 - 1 / group["betas"][0]).to(y.dtype)


@torch.no_grad()
def _replace_average_with_y(param: Tensor, group: ParamGroup, state: ParamState) -> None:
    """Resume exactly from an exported model, which holds x, and a state dict in training mode."""
    if torch.equal(param, storage.cast_like(param, compute_averaged_weights(group, state))):
        param.copy_(state["y"])


def _compute_step_coefficients(group: ParamGroup) -> tuple[float, float, ParamGroup]:
    """Return the current step's learning rate, its averaging factor c, and the updated counters."""
    step = group["steps"] + 1
    lr = float(group["lr"]) * min(step / max(group["warmup_steps"], 1), 1)
    highest_lr = max(group["highest_lr"], lr)
    weight = step ** group["r"] * highest_lr ** group["weight_lr_power"]
    weight_sum = group["weight_sum"] + weight
    counters = {"steps": step, "highest_lr": highest_lr, "weight_sum": weight_sum}
    return lr, weight / weight_sum if weight else 0.0, counters


def _step_batch(batch: ParamBatch, lr: float, averaging: float) -> None:
    if batch.step == 1:
        batch.copy_weights_to("z")
    beta1, beta2 = batch.group["betas"]
    # The bias correction of v is folded into the coefficients, which saves a pass over memory.
    correction = math.sqrt(1 - beta2**batch.step)
    batch.update_weights(
        apply_schedule_free_update,
        "z",
        "exp_avg_sq",
        one_minus_beta2=1 - beta2,
        eps=batch.group["eps"] * correction,
        decay=batch.group["weight_decay"] / correction,
        averaging=averaging,
        y_lr=lr * correction * (1 - beta1 * (1 - averaging)),
        z_lr=lr * correction,
    )
