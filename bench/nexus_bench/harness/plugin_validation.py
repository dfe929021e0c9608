"""Smoke-tests plug-ins before the sweep, so that a mistake fails in seconds with its cause.

The runner calls each public function in a separate process.
"""

import math
import re
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nexus.training import apply_recipe
from nexus.training.optimizers.base import RuleOptimizer
from nexus_bench.errors import OUT_OF_MEMORY_PATTERN, InputError
from nexus_bench.harness._torch import get_graph_count, init_fake_process_group, use_fake_tensors
from nexus_bench.harness.input_tracking.tracker import InputTracker
from nexus_bench.harness.preflight.dependencies import find_code_dependencies
from nexus_bench.harness.preflight.model_inspection import detect_fine_tuning
from nexus_bench.harness.preflight.results import PluginInspection
from nexus_bench.harness.training import build_recipe
from nexus_bench.harness.workload import Workload
from nexus_bench.spec.settings import Settings
from nexus_bench.techniques.plugin import Plugin, PluginError, describe_exception
from nexus_bench.techniques.plugin_types import LossPlugin, OptimizerPlugin
from nexus_bench.workloads.data.types import Corpus

TIMEOUT_S = 600


class _PreflightTimeoutError(BaseException):
    """Derives from `BaseException`, so that a plug-in's `except Exception` does not catch it."""


def inspect_plugin(plugin: Plugin) -> PluginInspection:
    """Import `plugin` and return its signature and code dependencies, without calling it."""
    try:
        with _enforce_timeout(TIMEOUT_S):
            parameters = plugin.get_signature_parameters().values()
    except _PreflightTimeoutError:
        raise plugin.create_error(f"is still being imported after {TIMEOUT_S} s.") from None
    attributes = {
        "keywords": frozenset(p.name for p in parameters),
        "keyword_defaults": tuple(
            (p.name, p.default) for p in parameters if _is_numeric(p.default)
        ),
        "takes_any_keyword": any(p.kind == p.VAR_KEYWORD for p in parameters),
    }
    return PluginInspection(find_code_dependencies([plugin]), {plugin.setting: attributes})


def _is_numeric(value: Any) -> bool:
    elements = value if type(value) is tuple else [value]
    return all(type(item) in (bool, int, float) and math.isfinite(item) for item in elements)


def validate_plugins(
    settings: Settings, corpus: Corpus, lacks_gpu: bool, journal: Path
) -> PluginInspection:
    """Build the cell, run one step and score one batch, and return what that reveals.

    With `lacks_gpu`, the cell requests a GPU but runs on the CPU, so GPU errors are ignored.
    """
    smoke_test = _SmokeTest(settings)
    torch.set_num_threads(1)
    plugins = list(settings.plugins.values())
    InputTracker(plugins, journal, "preflight").install()
    for plugin in plugins:
        plugin.load()
    if settings.ranks > 1:  # the code may use the process group
        init_fake_process_group(0, settings.ranks)
    # A timeout or an out-of-memory error is a result of the cell, which the sweep records.
    with suppress(_PreflightTimeoutError), _enforce_timeout(settings.timeout or TIMEOUT_S):
        try:
            with use_fake_tensors() if settings.estimate else nullcontext():
                smoke_test.run(corpus)
        except (Exception, SystemExit) as error:
            needs_gpu = lacks_gpu and re.search("cuda|nvidia|gpu", str(error), re.IGNORECASE)
            if not (needs_gpu or _is_out_of_memory(error)):
                smoke_test.raise_plugin_error(error)
    return PluginInspection(find_code_dependencies(plugins), smoke_test.attributes)


class _SmokeTest:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._plugins = settings, settings.plugins
        self.attributes: dict[str, dict[str, Any]] = {setting: {} for setting in self._plugins}
        self._stage = "building the cell"

    def run(self, corpus: Corpus) -> None:
        settings, workload = self._settings, Workload(self._settings, corpus, seed=0)
        model = workload.model()
        if "model" in self._plugins:
            self.attributes["model"]["fine_tuning"] = detect_fine_tuning(model)
        if "model" in self._plugins and not self._plugins.keys() & {"loss", "step"}:
            model.register_forward_hook(self._check_logits)
        recipe, objective = build_recipe(settings), workload.objective
        if "optimizer" in self._plugins:
            recipe = replace(recipe, optimizer=self._build_and_inspect_optimizer, schedule=None)
        if recipe.step:
            recipe = replace(
                recipe, step=self._wrap_with_check("step", recipe.step, _check_step_result)
            )
        if "loss" in self._plugins:
            loss = self._wrap_with_check("loss", objective.loss, _check_loss_result)
            objective = replace(objective, loss=loss)
        step = apply_recipe(model, recipe, workload.device, objective)

        self._stage = "the first step"
        step(*next(workload.batches))
        if "optimizer" in self._plugins:
            self.attributes["optimizer"] |= {
                "needs_closure": bool(step.closure_stepper.needs_closure),
                "updates_packed_weights": isinstance(step.optimizer, RuleOptimizer),
            }
        if get_graph_count():
            self.attributes[list(self._plugins)[-1]]["compiles"] = True
        self._stage = "validation"
        workload.task.compute_score(step, workload.validation_batches[:1])

    def raise_plugin_error(self, error: BaseException) -> None:
        """Raise `error` as a `PluginError`, unless the smoke test's conditions may explain it."""
        if self._settings.estimate:  # correct code can fail on fake tensors
            return
        if isinstance(error, InputError):
            raise error
        if self._settings.ranks > 1:  # the parallelism or the fake process group may be the cause
            return
        names = ", ".join(f'{setting} "{plugin.name}"' for setting, plugin in self._plugins.items())
        message = f"with {names}, {self._stage} raised {describe_exception(error)}"
        loss = self._settings.loss
        if self._stage == "validation" and not isinstance(loss, LossPlugin):
            message += (
                " Validation computes the cross-entropy of model(inputs) unless `loss` is set."
            )
        elif self._stage == "validation" and getattr(loss, "score", None) == "task":
            message += " Cells with different losses need one `score` that suits the data."
        raise PluginError(message) from error

    def _build_and_inspect_optimizer(self, model: nn.Module) -> Optimizer:
        """Build the optimizer, and record its default `lr` and its peak learning rate per `lr`."""
        plugin = self._plugins["optimizer"]
        assert isinstance(plugin, OptimizerPlugin)
        attributes = self.attributes["optimizer"]
        if plugin.lr is None:
            try:
                optimizer = _build_optimizer(plugin.with_attributes(takes_lr=False), model)
            except PluginError:
                if not plugin.accepts("lr"):
                    raise
            else:
                initial_lr = _get_max_lr(optimizer)
                default: Any = getattr(plugin.get_signature_parameters().get("lr"), "default", None)
                attributes["default_lr"] = (
                    float(default) if _is_valid_lr(default) else initial_lr or 1.0
                )
                if not (initial_lr and plugin.accepts("lr")):
                    attributes |= {"takes_lr": False, "peak_per_lr": initial_lr and 1.0}
                    return optimizer
                del optimizer
                plugin = plugin.with_attributes(**attributes)
        optimizer = _build_optimizer(plugin, model)
        max_lr = _get_max_lr(optimizer)
        attributes["peak_per_lr"] = max_lr and max_lr / plugin.effective_lr
        return optimizer

    def _wrap_with_check(
        self, setting: str, function: Callable[..., Any], check_result: Callable[[Any], str | None]
    ) -> Callable[..., Any]:
        plugin = self._plugins[setting]

        def call_and_check(*arguments: Any) -> Any:
            with plugin.wrap_errors():
                value = function(*arguments)
            if expected := check_result(value):
                raise plugin.create_return_error(value, expected)
            return value

        return call_and_check

    def _check_logits(self, model: nn.Module, inputs: Any, output: Any) -> None:
        logits = getattr(output, "logits", output)
        if not (isinstance(logits, Tensor) and logits.is_floating_point() and logits.ndim > 1):
            expected = "logits, or an object with .logits, from its forward, unless `loss` is set"
            raise self._plugins["model"].create_return_error(output, expected)


def _build_optimizer(plugin: OptimizerPlugin, model: nn.Module) -> Optimizer:
    config = plugin.build_config()
    with plugin.wrap_errors():
        optimizer = config(model)
    if not isinstance(optimizer, Optimizer):
        raise plugin.create_return_error(optimizer, "a torch.optim.Optimizer")
    return optimizer


def _get_max_lr(optimizer: Optimizer) -> float | None:
    learning_rates: list[Any] = [group.get("lr") for group in optimizer.param_groups]
    if not all(isinstance(lr, Real | Tensor) for lr in learning_rates):
        return None
    return max(map(float, learning_rates), default=0.0) or None


def _is_valid_lr(value: Any) -> bool:
    return isinstance(value, int | float) and value > 0


def _check_step_result(value: Any) -> str | None:
    """Return a description of the expected result if `value` is invalid, otherwise None."""
    is_number = isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
    return None if is_number else "the loss, as a number or a scalar tensor"


def _check_loss_result(value: Any) -> str | None:
    """Return a description of the expected result if `value` is invalid, otherwise None."""
    if not (isinstance(value, Tensor) and value.ndim == 0 and value.is_floating_point()):
        return "a scalar tensor, such as a mean"
    if torch.is_grad_enabled() and not value.requires_grad:
        return "a tensor that has a gradient: one computed from the model, and not detached"
    return None


def _is_out_of_memory(error: BaseException) -> bool:
    cause = error.__cause__ or error
    return bool(OUT_OF_MEMORY_PATTERN.search(f"{type(cause).__name__}: {cause}"))


@contextmanager
def _enforce_timeout(seconds: float) -> Iterator[None]:
    def raise_timeout(*_: Any) -> None:
        raise _PreflightTimeoutError

    signal.signal(signal.SIGALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
