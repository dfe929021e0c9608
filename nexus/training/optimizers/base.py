"""The base class of all optimizers: parameter batching, state management and serialization."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, ClassVar, overload

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from nexus._torch import disable_tracing, is_in_dispatch_mode
from nexus.kernels import KernelDispatcher
from nexus.kernels.backends import can_launch_triton
from nexus.kernels.compile import CompileOption
from nexus.training._utils import dtensor
from nexus.training._utils.device_profile import get_device_profile
from nexus.training.mixed_precision.bf16_moving_average import stop_averaging
from nexus.training.mixed_precision.packed import get_quantizer, quantize_tensor
from nexus.training.optimizers import _state_storage as storage
from nexus.training.optimizers import checks
from nexus.training.optimizers._buckets import ParamBucket, ParamState, build_buckets
from nexus.training.optimizers._param_batch import ParamBatch, ParamGroup
from nexus.training.optimizers._step_context import StepContext
from nexus.training.optimizers._table_bucket import build_table_buckets

# Each parameter group, with its parameters that have a gradient.
ActiveGroups = list[tuple[ParamGroup, list[Tensor]]]

_COMMON_REQUIREMENTS = {
    "lr": checks.NON_NEGATIVE,
    "weight_decay": checks.NON_NEGATIVE,
    "state_bits": checks.one_of(32, 8),
}
_OPTIONAL_SCALAR = checks.allow_none(
    checks.Requirement("a tensor with one element", lambda x: torch.is_tensor(x) and x.numel() == 1)
)


class RuleOptimizer(Optimizer):
    """An optimizer whose subclass declares its state and options, and implements `_update_batch`.

    Args:
        params: The parameters to optimize, or dicts that define parameter groups.
        compile: Whether to compile the update rule. None decides by the number of parameters.
            "inductor" or "triton" also selects the backend.
        state_bits: 32, or 8 to quantize the moment buffers.
        **defaults: The default options of every parameter group.
    """

    algorithm: ClassVar[str]
    buffers: ClassVar[tuple[str, ...]]
    requirements: ClassVar[dict[str, checks.Requirement]]
    device_group_keys: ClassVar[tuple[str, ...]] = ()  # group entries that may be tensors

    # Capabilities. The training loop reads these instead of testing for optimizer classes.
    needs_all_gradients: ClassVar[bool] = False  # before it updates any parameter
    supports_quantized_params: ClassVar[bool] = True
    # Whether every step launches the same kernels, with numbers passed only as coefficients.
    is_capturable: ClassVar[bool] = True

    # The batching plan, which is reused while the same parameters have gradients.
    _param_batches: list[ParamBatch]
    _active_numel: int
    _plan_fingerprint: list[object]
    _step_in_progress = False  # whether `step_parameter` has begun a step that has not ended

    def __init__(
        self, params: ParamsT, compile: CompileOption, state_bits: int, **defaults: Any
    ) -> None:
        defaults["state_bits"] = state_bits
        checks.check_arguments(self.algorithm, checks.COMPILE_OPTION, compile=compile)
        self._check_options(defaults)
        self._dispatcher = KernelDispatcher(compile)
        self._context = StepContext(self._dispatcher)
        self._reset_plan()
        super().__init__(params, {**defaults, "algorithm": self.algorithm})

    @property
    def code_path(self) -> str:
        """How the last step ran: "compiled", "compiled (multi-tensor)" or "eager (<reason>)"."""
        return self._dispatcher.code_path

    @property
    def needs_double_backward(self) -> bool:
        """Whether the optimizer differentiates through the model's backward pass."""
        return False

    def set_pipeline_group(self, group: dist.ProcessGroup) -> None:
        """Declare that the other ranks of `group` hold the remaining parameters of the model.

        Args:
            group: The process group of the pipeline stages. Only an optimizer that reduces a
                statistic over all parameters uses it.
        """

    @overload
    def step(self, closure: None = None, *, grad_scale: Tensor | None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float], *, grad_scale: Tensor | None = None) -> float: ...
    @disable_tracing
    def step(
        self, closure: Callable[[], float] | None = None, *, grad_scale: Tensor | None = None
    ) -> float | None:
        """Update every parameter that has a gradient, and return the closure's loss, if any.

        Args:
            closure: An optional function that recomputes the loss and its gradients.
            grad_scale: A scalar tensor, such as the factor of gradient clipping, by which the
                update multiplies each gradient as it reads it. `.grad` is not modified.
        """
        checks.check_arguments(self.algorithm, _OPTIONAL_SCALAR, grad_scale=grad_scale)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._context.grad_scale = grad_scale
        try:
            self._run_step()
        finally:
            self._context.grad_scale = None
        return loss

    @torch.no_grad()
    def _run_step(self) -> None:
        is_first_step = not self.state
        batches = self._get_active_batches()
        if batches and not (is_first_step and _is_state_initialization_step(batches)):
            self._update_batches(batches)
            self._end_step()
        elif self._step_in_progress:
            self._end_step()
        else:
            self._step_without_gradients()
        self._step_in_progress = False

    @disable_tracing
    @torch.no_grad()
    def step_parameter(self, param: Tensor, group: ParamGroup) -> None:
        """Update one parameter during the backward pass. The next `step` then only ends the step.

        Args:
            param: A parameter that has a gradient.
            group: Its parameter group.
        """
        self._update_batches([self._begin_parameter_step(param, group)])

    def _end_step(self) -> None:
        """Advance the per-group counters."""

    def _step_without_gradients(self) -> None:
        """Handle a step in which this rank has nothing to update, although other ranks may."""

    def _update_batches(self, batches: list[ParamBatch]) -> None:
        for batch in batches:
            self._update_batch(batch)
            batch.increment_step()

    def _update_batch(self, batch: ParamBatch) -> None:
        raise NotImplementedError

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Validate the options of a parameter group, and add it.

        Args:
            param_group: The parameters under "params", and options that override the defaults.
        """
        self._check_options({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def _check_options(self, group: ParamGroup) -> None:
        for name, requirement in (_COMMON_REQUIREMENTS | self.requirements).items():
            checks.check_arguments(self.algorithm, requirement, **{name: group[name]})

    def _get_params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _get_state_shapes(self, param: Tensor, group: ParamGroup) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(self.buffers, param.shape)

    def _create_state(self, param: Tensor, group: ParamGroup) -> ParamState:
        """Create every key of the state dict, since a flattened checkpoint restores only those."""
        return self._create_buffers(param, group)

    def _create_buffers(self, param: Tensor, group: ParamGroup) -> ParamState:
        dtype, bits = storage.get_compute_dtype(param.dtype), group["state_bits"]
        return {
            name: storage.to_state_storage(torch.zeros_like(param, dtype=dtype), name, bits)
            for name in self._get_state_shapes(param, group)
        }

    def _ensure_state(self, param: Tensor, group: ParamGroup) -> None:
        stop_averaging(param)
        if not self.state[param]:
            self.state[param].update(step=0, **self._create_state(param, group))

    def _get_batch_key(self, param: Tensor, group: ParamGroup) -> Hashable:
        storage_type = param.device, param.dtype, get_quantizer(param)
        return self.state[param]["step"], storage_type, dtensor.get_sharding_spec(param)

    def _build_buckets(
        self, states: dict[Tensor, ParamState], group: ParamGroup
    ) -> Iterable[ParamBucket]:
        param = next(iter(states))
        build = build_table_buckets if self._uses_tables(param.device) else build_buckets
        return build(states, [*self._get_state_shapes(param, group)])

    def _uses_tables(self, device: torch.device) -> bool:
        """Return whether the current step runs multi-tensor kernels on `device`."""
        option = self._dispatcher.compile
        backend = option if isinstance(option, str) else get_device_profile(device).update_backend
        if backend != "triton" or not self._dispatcher.should_compile(device):
            return False
        if not can_launch_triton(device):
            raise ValueError(
                f"{self.algorithm}: compile='triton' needs parameters on a CUDA device, not on "
                f"{device}. Use compile=True."
            )
        return True

    def _get_active_batches(self) -> list[ParamBatch]:
        active = [
            (group, checks.get_params_with_gradients(self.algorithm, group["params"]))
            for group in self.param_groups
        ]
        if self._step_in_progress and not any(params for _, params in active):
            return []
        self._dispatcher.begin_step(self._active_numel)
        if not self._is_plan_valid(active):
            self._build_plan(active)
        return self._param_batches

    def _begin_parameter_step(self, param: Tensor, group: ParamGroup) -> ParamBatch:
        """Begin a step if none is in progress, and return a batch that holds only `param`."""
        checks.get_params_with_gradients(self.algorithm, [param])
        if not self._step_in_progress:
            trainable_numel = sum(p.numel() for p in self._get_params() if p.requires_grad)
            self._dispatcher.begin_step(trainable_numel)
            self._step_in_progress = True
        return self._create_single_batch(param, group)

    def _create_single_batch(self, param: Tensor, group: ParamGroup) -> ParamBatch:
        self._ensure_state(param, group)
        return self._create_batch({param: self.state[param]}, group)

    def _create_batch(self, states: dict[Tensor, ParamState], group: ParamGroup) -> ParamBatch:
        return ParamBatch(group, list(self._build_buckets(states, group)), self._context)

    def _is_plan_valid(self, active: ActiveGroups) -> bool:
        """Return False if the parameters with gradients, their state or the code path changed."""
        return self._compute_fingerprint(active) == self._plan_fingerprint and all(
            bucket.has_valid_views() for batch in self._param_batches for bucket in batch.buckets
        )

    def _compute_fingerprint(self, active: ActiveGroups) -> list[object]:
        fingerprint: list[object] = [*map(id, self.state.values()), *map(len, self.state.values())]
        for group, params in active:
            fingerprint += [id(group), *map(id, params), *[param.dtype for param in params]]
            fingerprint += [self._uses_tables(param.device) for param in params[:1]]
        return fingerprint

    def _build_plan(self, active: ActiveGroups) -> None:
        inactive = {p for batch in self._param_batches for p in batch.params if p.grad is None}
        for param in inactive & self.state.keys():
            # A view would keep the whole flat buffer of its former bucket alive.
            self.state[param].update(_copy_state(self.state[param], param))
        self._reset_plan()
        self._active_numel = sum(param.numel() for _, params in active for param in params)
        self._dispatcher.begin_step(self._active_numel)
        for group, params in active:
            members: dict[Hashable, dict[Tensor, ParamState]] = defaultdict(dict)
            for param in params:
                self._ensure_state(param, group)
                members[self._get_batch_key(param, group)][param] = self.state[param]
            self._param_batches += [self._create_batch(each, group) for each in members.values()]
        self._plan_fingerprint = self._compute_fingerprint(active)

    def _reset_plan(self) -> None:
        self._param_batches = []
        self._plan_fingerprint = []
        self._active_numel = 0

    def state_dict(self) -> StateDict:
        """Return the state, with Python numbers in the groups, as a new optimizer has them."""
        saved = super().state_dict()
        for group in saved["param_groups"]:
            for key in self.device_group_keys:
                if torch.is_tensor(group[key]):
                    group[key] = group[key].tolist()
        return saved

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Validate and copy a saved state. This optimizer's `state_bits` stays in effect.

        Args:
            state_dict: The result of `state_dict()`, from an optimizer of the same algorithm.
        """
        restored: dict[Tensor, ParamState] = {}

        def extract_state(_: Optimizer, saved: StateDict) -> StateDict:
            matched = checks.match_state(
                self, self.algorithm, saved, self._get_state_shapes, self._upgrade_state
            )
            groups = list(map(self._restore_group, self.param_groups, saved["param_groups"]))
            for param, index, state in matched:
                restored[param] = self._restore_param_state(param, groups[index], state)
            return {**saved, "state": {}, "param_groups": groups}

        # Register the innermost hooks, so that the user's pre- and post-hooks see the state.
        with (
            self.register_load_state_dict_pre_hook(extract_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(restored), True),
        ):
            super().load_state_dict(state_dict)

    def _restore_group(self, group: ParamGroup, saved: ParamGroup) -> ParamGroup:
        return saved | {"state_bits": group["state_bits"]}

    def _upgrade_state(self, param: Tensor, group: ParamGroup, saved: ParamState) -> ParamState:
        """Convert state that an earlier version saved. An empty result restarts the parameter."""
        return saved

    def _restore_param_state(
        self, param: Tensor, group: ParamGroup, saved: ParamState
    ) -> ParamState:
        # New buffers have this parameter's memory format and this group's `state_bits`.
        buffers = self._create_buffers(param, group)
        others = _copy_state({name: v for name, v in saved.items() if name not in buffers}, param)
        return others | {name: buffer.copy_(saved[name]) for name, buffer in buffers.items()}

    def _iter_saved_params(self, saved: StateDict) -> Iterator[tuple[Tensor, ParamGroup, int]]:
        """Yield each parameter that has state in `saved`, with its group and its key there."""
        for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
            for param, key in zip(group["params"], saved_group["params"], strict=True):
                if saved["state"].get(key):
                    yield param, group, key

    def __getstate__(self) -> dict[str, Any]:
        # A quantized buffer is pickled as its values, on the host.
        quantizers = [
            (param, name, quantizer)
            for param, state in self.state.items()
            for name, value in state.items()
            if (quantizer := get_quantizer(value))
        ]
        dispatcher = KernelDispatcher(self._dispatcher.compile)  # drops this process's errors
        return {**super().__getstate__(), "_dispatcher": dispatcher, "_quantizers": quantizers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for param, name, quantizer in vars(self).pop("_quantizers", ()):
            values = self.state[param][name].to(param.device)
            self.state[param][name] = quantize_tensor(values, quantizer)
        self._step_in_progress = False
        self._context = StepContext(self._dispatcher)
        self._reset_plan()


def _copy_state(state: ParamState, param: Tensor) -> ParamState:
    return {
        name: value.to(param.device, copy=True) if isinstance(value, Tensor) else value
        for name, value in state.items()
    }


def _is_state_initialization_step(batches: list[ParamBatch]) -> bool:
    """Detect the zero-lr, zero-gradient step by which `distributed.checkpoint` creates state."""
    if any(batch.lr for batch in batches) or is_in_dispatch_mode():
        return False
    nonzero_counts = [
        dtensor.sum_over_shards(
            batch.params[0],
            torch.stack(
                [grad.count_nonzero() for each in batch.buckets for grad in each.get_local_grads()]
            ).sum(),
        )
        for batch in batches
    ]
    return not any(nonzero_counts)
