"""Runs one pipeline stage under the schedules of `torch.distributed.pipelining`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from nexus._torch import tree_flatten, tree_unflatten
from nexus.training._utils.dtensor import get_local_tensor, to_dtensor_like
from nexus.training._utils.mesh import Mesh, ParallelState, get_parallel_state, require_degree
from nexus.training.distributed.context_parallelism.sequence_sharding import get_shard_length
from nexus.training.distributed.equivalence_check import check_equivalence
from nexus.training.distributed.model_checks import require_no_router_loss
from nexus.training.distributed.pipeline_parallelism.stage import (
    StageExit,
    StagePartition,
    simulate_pipeline,
)

BatchLoss = Callable[[Any], Tensor]  # calls the model; returns only on the last stage
TargetCounter = Callable[[Any], Tensor | int]


@dataclass(frozen=True)
class PipelineConfig:
    """Options of pipeline parallelism.

    Args:
        stages: The number of pipeline stages.
        schedule: "1f1b" or "gpipe".
        micro_batches: The number of micro-batches into which the rows of a step are split, if there
            are that many rows. None uses 4 per stage.
    """

    stages: int
    schedule: Literal["1f1b", "gpipe"] = "1f1b"
    micro_batches: int | None = None

    def __post_init__(self) -> None:
        require_degree("stages", self.stages)
        if self.schedule not in ("1f1b", "gpipe"):
            raise ValueError(f"schedule {self.schedule!r} is unknown; choose '1f1b' or 'gpipe'")
        if self.micro_batches is not None and self.micro_batches < 1:
            raise ValueError(f"micro_batches must be 1 or more, not {self.micro_batches}")


def apply_pipeline(model: nn.Module, mesh: Mesh, config: PipelineConfig | None = None) -> nn.Module:
    """Reduce a model in place to this rank's stage, and return it. Run it with `TrainingStep`.

    Parameter names are unchanged.

    Args:
        model: A language model with an `nn.Embedding` and a `ModuleList` of blocks.
        mesh: The mesh, whose `pp` is the number of stages.
        config: The schedule and the micro-batch count. None uses the defaults.

    Raises:
        CannotSplitError: If running the stages in sequence would change the model's output.
    """
    plan_pipeline(model, mesh, config or PipelineConfig(mesh.pp))()
    return model


def plan_pipeline(model: nn.Module, mesh: Mesh, config: PipelineConfig) -> Callable[[], None]:
    """Run the equivalence check, and return a function that reduces `model` to the local stage."""
    if config.stages != mesh.pp:
        raise ValueError(
            f"PipelineConfig has stages={config.stages}, but the mesh has pp={mesh.pp}"
        )
    require_no_router_loss(model, "a pipeline")
    StagePartition(model, 0, mesh.pp)  # validates the model's structure
    check_equivalence(model, mesh.device_type, "a pipeline", partial(simulate_pipeline, mesh.pp))

    def apply() -> None:
        mesh.attach(model)
        if mesh.pp > 1:
            PipelineState(model, mesh, config).attach(model)

    return apply


def get_pipeline(model: nn.Module) -> "PipelineState | None":
    return state if isinstance(state := get_parallel_state(model), PipelineState) else None


class PipelineState(ParallelState):
    """Runs the local stage. Every stage receives the same batches."""

    def __init__(self, model: nn.Module, mesh: Mesh, config: PipelineConfig) -> None:
        super().__init__(mesh)
        self._config, self.group = config, mesh.pipeline.get_group()
        self._stage = StagePartition(model, mesh.stage, mesh.pp)
        self._stage.bypass_nonlocal_modules(ExitStack())
        self._tied_params = self._stage.remove_nonlocal_parameters(mesh.device_type)
        self._runner = _StageRunner(self._stage)
        self._schedule: tuple[tuple[int, int], Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Omit the process group and the state of the latest step, which cannot be copied."""
        return vars(self) | {"group": None, "_schedule": None, "_runner": _StageRunner(self._stage)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, group=state["mesh"].pipeline.get_group())

    def split_microbatches(self, batches: Sequence[Any]) -> list[Any]:
        target_count = self._config.micro_batches or 4 * self.mesh.pp
        return [part for b in batches for part in _split_rows(b, -(-target_count // len(batches)))]

    def backward(
        self,
        batches: Sequence[Any],
        loss: BatchLoss,
        loss_weights: Tensor,
        scaler: torch.amp.GradScaler,
    ) -> Tensor:
        """Accumulate the scaled gradient of the weighted loss, and return the global loss."""
        scale = scaler.scale(torch.ones((), device=loss_weights.device))
        microbatch_count, size = len(batches), max(map(self._count_hidden_elements, batches))
        if self._schedule is None or self._schedule[0] != (microbatch_count, size):
            schedule = self._build_schedule(microbatch_count, size, scale.device)
            self._schedule = (microbatch_count, size), schedule
        self._runner.begin_step(loss, zip(batches, loss_weights, strict=True), size, scale)
        # torch's schedule splits one tensor into equal chunks, so pass it placeholders.
        placeholders = scale.new_zeros(microbatch_count)
        with self._share_tied_weights():
            inputs = [placeholders] if self._stage.is_first else []
            with _unwrap_stage_errors():
                self._schedule[1].step(*inputs, target=placeholders, return_outputs=False)
            self._return_tied_gradients()
        dist.all_reduce(self._runner.total_loss, group=self.group)
        return self._runner.total_loss

    def evaluate(
        self, batches: Iterable[Any], loss: BatchLoss, count_targets: TargetCounter
    ) -> Tensor:
        """Return the sum of the losses over all targets and the target count, without gradients."""
        device, stage = torch.device(self.mesh.device_type), self.mesh.stage
        sums = torch.zeros(2, dtype=torch.float64, device=device)
        one = torch.ones((), device=device)
        with self._share_tied_weights():
            for batch in batches:
                hidden = self._allocate_hidden(self._count_hidden_elements(batch), device)
                if not self._stage.is_first:
                    dist.recv(hidden, group=self.group, group_src=stage - 1)
                self._runner.begin_step(loss, [(batch, one)], len(hidden), one)
                output = self._runner(hidden)
                if self._stage.is_last:
                    sums[0] += output.double() * count_targets(batch)
                    sums[1] += count_targets(batch)
                else:
                    dist.send(output, group=self.group, group_dst=stage + 1)
        dist.all_reduce(sums, group=self.group)
        return sums

    @contextmanager
    def _share_tied_weights(self) -> Iterator[None]:
        """Send tied weights from the first stage, which trains them, to the last stage."""
        with ExitStack() as stack:
            for owner, name, tied_module, alias in self._tied_params:
                if self._stage.is_first:
                    weight = get_local_tensor(getattr(owner, name).detach())
                    dist.send(weight, group=self.group, group_dst=self.mesh.pp - 1)
                elif self._stage.is_last:
                    placeholder = getattr(tied_module, alias)
                    weight = torch.empty_like(placeholder, device=self.mesh.device_type)
                    dist.recv(weight, group=self.group, group_src=0)
                    setattr(tied_module, alias, weight.requires_grad_(placeholder.requires_grad))
                    stack.callback(setattr, tied_module, alias, placeholder)
            yield

    def _return_tied_gradients(self) -> None:
        for owner, name, tied_module, alias in self._tied_params:
            if self._stage.is_last and (weight := getattr(tied_module, alias)).requires_grad:
                dist.send(weight.grad.contiguous(), group=self.group, group_dst=0)
            elif self._stage.is_first and (weight := getattr(owner, name)).requires_grad:
                grad = torch.empty_like(get_local_tensor(weight.detach()))
                dist.recv(grad, group=self.group, group_src=self.mesh.pp - 1)
                weight.grad += to_dtensor_like(weight, grad)

    def _count_hidden_elements(self, batch: Any) -> int:
        tokens = _list_tensors(batch)[0]
        if tokens.ndim != 2 or tokens.is_floating_point():
            raise ValueError("a pipeline needs batches that begin with tokens of (batch, length)")
        rows, length = tokens.shape
        length = get_shard_length(length, self.mesh.cp) if self.mesh.cp > 1 else length
        return rows * length * self._stage.embedding.embedding_dim

    def _allocate_hidden(self, size: int, device: torch.device | str) -> Tensor:
        return torch.empty(size, dtype=self._stage.embedding.weight.dtype, device=device)

    def _build_schedule(self, microbatch_count: int, size: int, device: torch.device) -> Any:
        # Import lazily, because this package imports the compiler, which takes a second.
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

        hidden = self._allocate_hidden(size, "meta").requires_grad_()
        placeholder, loss = torch.empty(1, device="meta"), torch.empty((), device="meta")
        stage = PipelineStage(
            self._runner,
            self.mesh.stage,
            self.mesh.pp,
            device,
            input_args=placeholder if self._stage.is_first else hidden,
            output_args=loss.requires_grad_() if self._stage.is_last else hidden,
            group=self.group,
        )
        # With fewer micro-batches than stages there is nothing to alternate.
        use_1f1b = self._config.schedule == "1f1b" and microbatch_count >= self.mesh.pp
        schedule = Schedule1F1B if use_1f1b else ScheduleGPipe
        return schedule(stage, microbatch_count, loss_fn=lambda loss, _: loss, scale_grads=False)


class _StageRunner(nn.Module):
    """The module that torch's schedule calls once per micro-batch, in order."""

    def __init__(self, stage: StagePartition) -> None:
        super().__init__()
        self._stage = stage

    def begin_step(
        self,
        loss: BatchLoss,
        weighted_batches: Iterable[tuple[Any, Tensor]],
        size: int,
        scale: Tensor,
    ) -> None:
        self._loss, self._queue = loss, list(weighted_batches)
        self._buffer_size, self._loss_scale = size, scale
        self.total_loss = torch.zeros_like(scale)

    def forward(self, received: Tensor) -> Tensor:
        self._stage.received = received
        batch, loss_weight = self._queue.pop(0)
        try:
            loss = self._loss(batch) * loss_weight
        except StageExit as stage_exit:
            return self._flatten_and_pad(stage_exit.hidden)
        finally:
            self._stage.received = None
        self.total_loss += loss.detach()
        return (loss * self._loss_scale).float()

    def _flatten_and_pad(self, hidden: Tensor) -> Tensor:
        """Flatten `hidden` and pad it to the fixed buffer size that torch's stages require."""
        dtype = self._stage.embedding.weight.dtype
        if hidden.numel() > self._buffer_size or hidden.dtype.itemsize > dtype.itemsize:
            raise ValueError(
                f"a pipeline's hidden state, here {tuple(hidden.shape)} of {hidden.dtype}, must "
                "not have more features or a larger dtype than the embeddings"
            )
        flat, padding = hidden.flatten().to(dtype), self._buffer_size - hidden.numel()
        return F.pad(flat, (0, padding)) if padding else flat


@contextmanager
def _unwrap_stage_errors() -> Iterator[None]:
    """Re-raise the model's error, such as out of memory, which torch's stage wraps in its own."""
    try:
        yield
    except RuntimeError as error:
        if error.__cause__ is None:
            raise
        raise error.__cause__ from None


def _list_tensors(batch: Any) -> list[Tensor]:
    tensors = [leaf for leaf in tree_flatten(batch)[0] if isinstance(leaf, Tensor)]
    if not tensors:
        raise ValueError("a pipeline needs batches that are tensors, or tuples or dicts of them")
    return tensors


def _split_rows(batch: Any, chunk_count: int) -> list[Any]:
    rows = _list_tensors(batch)[0].shape[:1]
    chunk_count = min((chunk_count, *rows))
    leaves, structure = tree_flatten(batch)
    columns = [
        x.tensor_split(chunk_count)
        if isinstance(x, Tensor) and x.shape[:1] == rows
        else [x] * chunk_count
        for x in leaves
    ]
    return [tree_unflatten(chunk, structure) for chunk in zip(*columns, strict=True)]
