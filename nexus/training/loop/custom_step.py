"""Runs a user-defined training step under a recipe.

The recipe still applies what belongs to the model and the optimizer: precision, activation
checkpointing, compilation, sharding and the schedule. The step function controls everything between
the backward pass and the update, so loss scaling, gradient accumulation and clipping are rejected.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nexus.compatibility import require_compatible
from nexus.training.loop.step import StepResult, TrainingStep

StepFunction = Callable[[nn.Module, Optimizer, Any], Tensor | float]


class CustomStep(TrainingStep):
    """A `TrainingStep` that delegates the passes and the update to `function`.

    Args:
        function: Trains on one batch, as `function(model, optimizer, batch)`, and returns its loss.
        model: The model, after parallelism has been applied.
        optimizer: The optimizer that is passed to `function`.
        **options: The keyword arguments of `TrainingStep`.

    Raises:
        ValueError: If `options` asks for something that only `function` can do, such as clipping.
    """

    def __init__(
        self, function: StepFunction, model: nn.Module, optimizer: Optimizer, **options: Any
    ) -> None:
        super().__init__(model, optimizer, **options)
        self.function = function
        require_compatible(
            custom_step=True,
            loss_scaling=self.scaler.is_enabled(),
            clipping=self.max_grad_norm is not None,
            zero_in_place=not self.switches.set_to_none,
            step_in_backward=self.backward_stepper is not None,
            model_parallel=self.forward_backward.is_model_parallel,
        )

    def __call__(self, *micro_batches: Any) -> StepResult:
        if len(micro_batches) != 1:
            raise ValueError(f"a custom step takes one batch, not {len(micro_batches)}")
        self.running_statistics.record_batches(micro_batches)
        with self.switches.select_attention_kernel(), self._autocast_model_calls():
            result = self.function(self.model, self.optimizer, micro_batches[0])
        loss = torch.as_tensor(result, device=self.device).detach().float().reshape(())
        self._call_pre_update_hooks(loss, None, micro_batches)
        if self.scheduler is not None:
            self.scheduler.step()
        return StepResult(loss, grad_norm=None, updated=True)

    @contextmanager
    def _autocast_model_calls(self) -> Iterator[None]:
        """Enable autocast for each model call, but not for the backward pass or the update."""
        if self.precision.dtype == torch.float32:
            yield
            return
        was_called = False

        def enter_autocast(*_: Any) -> None:
            nonlocal was_called
            was_called = True
            autocast.enter_context(self.precision.autocast(self.device))

        def exit_autocast(_: nn.Module, __: Any, output: Any) -> Any:
            autocast.close()
            return _upcast_output(output)

        with (
            ExitStack() as autocast,
            self.model.register_forward_pre_hook(enter_autocast),
            self.model.register_forward_hook(exit_autocast, always_call=True),
        ):
            yield
        if not was_called:
            raise ValueError(
                f"precision {self.precision.name} applies to calls of the model, and the custom "
                "step made none. Call `model(...)`, not its submodules or its `forward`."
            )


def _upcast_output(output: Any) -> Any:
    """Upcast 16-bit outputs to fp32, because the loss is computed outside autocast."""
    if isinstance(output, Tensor):
        return output.float() if output.dtype in (torch.bfloat16, torch.float16) else output
    if type(output) in (tuple, list):
        return type(output)(map(_upcast_output, output))
    if isinstance(output, tuple) and hasattr(output, "_make"):
        return output._make(map(_upcast_output, output))
    if type(output) is dict:
        return {key: _upcast_output(value) for key, value in output.items()}
    if isinstance(getattr(output, "logits", None), Tensor):
        object.__setattr__(output, "logits", _upcast_output(output.logits))  # it may be frozen
    return output
