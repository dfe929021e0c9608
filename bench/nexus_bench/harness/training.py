"""Builds one cell on one rank, with the library's recipe and training step."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch
import torch.distributed as dist

from nexus.kernels import get_fusion_fallback
from nexus.training import (
    ActivationOffloader,
    CompileConfig,
    Recipe,
    StepResult,
    Switches,
    apply_recipe,
)
from nexus.training._utils.process_group import get_rank
from nexus.training.distributed.pipeline_parallelism.api import get_pipeline
from nexus.training.loop import get_loss_path
from nexus.training.loop.graphed_step import GraphedStep
from nexus.training.mixed_precision.conversion import find_unconvertible
from nexus_bench.harness.job import Heartbeat, Job
from nexus_bench.harness.workload import Workload
from nexus_bench.spec.settings import Settings
from nexus_bench.workloads.data.types import Batch, Corpus

_T = TypeVar("_T")

# The loss scale halves on each overflow, so after this many it is far below 1.
MAX_OVERFLOW_RETRIES = 40
WARM_UP_UPDATES = 3
MAX_CAPTURE_STEPS = 200  # a rare batch shape may never recur often enough to be captured


class DivergedError(Exception):
    """Training diverged. This is a result of the cell, not a failure of the run."""


class TrainingRun:
    """The model, step and batches of one job on this rank.

    Instruments see no allocation and no operator in the replay of a CUDA graph. Their probes
    therefore get ordinary steps, unless `is_instrumented` is False.
    """

    def __init__(
        self, job: Job, corpus: Corpus, heartbeat: Heartbeat, is_instrumented: bool = True
    ) -> None:
        settings = job.settings
        self.heartbeat, self.period = heartbeat, settings.period
        self.skipped_updates = 0
        self.rank = get_rank()
        self.workload = Workload(settings, corpus, job.seed, job.trial)
        self.device = self.workload.device

        model = self.workload.model()
        self.parameter_count: int = sum(p.numel() for p in model.parameters())
        self.recipe = build_recipe(settings)
        is_instrumented &= job.probe not in ("throughput", "convergence")
        recipe = replace(self.recipe, cuda_graph=False) if is_instrumented else self.recipe
        self.step = apply_recipe(model, recipe, self.device, self.workload.objective)
        self.batches = self.workload.batches

    def run_step(self, micro_batches: list[Batch] | None = None) -> StepResult:
        result = self.step(*(micro_batches or next(self.batches)))
        self.skipped_updates += not result.updated
        return result

    def run_period(self) -> None:
        for _ in range(self.period):
            self.run_step()
            self.heartbeat(0.0)

    def retry_on_overflow(self, measure: Callable[[], _T]) -> _T:
        """Call `measure` until it runs without an update that an fp16 overflow skipped."""
        for _ in range(MAX_OVERFLOW_RETRIES):
            skipped_before = self.skipped_updates
            result = measure()
            self.heartbeat(0.0)
            if self.skipped_updates == skipped_before:
                return result
        raise DivergedError("the gradients overflow at every loss scale")

    def score(self) -> float:
        return self.workload.score(self.step)

    def warm_up(self) -> None:
        """Run past one-time costs: state initialization, compilation and DDP's bucket rebuild."""
        for _ in range(WARM_UP_UPDATES):
            self.retry_on_overflow(self.run_step)
        for _ in range(MAX_CAPTURE_STEPS):
            if not (isinstance(self.step, GraphedStep) and self.step.is_warming_up):
                break
            self.retry_on_overflow(self.run_step)

    def describe_code_path(self) -> dict[str, str]:
        """Return which implementation each part of the step used, for the record."""
        optimizer = self.step.optimizer
        path = {
            "optimizer": getattr(optimizer, "code_path", None)
            or _describe_torch_optimizer(optimizer)
        }
        if fallback := get_fusion_fallback():
            path["quantizer"] = fallback
        if isinstance(self.step, GraphedStep):
            path["cuda graph"] = self.step.graph_code_path
        if self.is_emulated:
            path["precision"] = (
                f"emulated: this processor has no {self.step.precision.name} matrix products"
            )
        if dist.is_initialized():
            path["collectives"] = str(dist.get_backend())
        return path | self.describe_unconverted_weights()

    def describe_loss_path(self) -> dict[str, str]:
        """Return whether the loss was fused with the head. Every pipeline stage must call this."""
        paths = [get_loss_path(self.step.model)]
        pipeline = get_pipeline(self.step.model)
        if pipeline and dist.get_backend() != "fake":  # only the last stage computes the loss
            dist.broadcast_object_list(paths, group=pipeline.group, group_src=pipeline.mesh.pp - 1)
        return {"loss": paths[0]} if paths[0] else {}

    def describe_unconverted_weights(self) -> dict[str, str]:
        """Name the matrix weights that an 8- or 4-bit precision leaves in 16 bits."""
        if self.step.precision.layer_config is None:
            return {}
        names = (re.sub(r"\b\d+\b", "*", name) for name in find_unconvertible(self.step.model))
        patterns = ", ".join(dict.fromkeys(names))
        return {"not quantized": patterns} if patterns else {}

    @property
    def is_emulated(self) -> bool:
        return not self.step.precision.is_native(self.device)


TrainingFactory = Callable[..., TrainingRun]  # a probe calls it once its instruments are ready


def build_recipe(settings: Settings) -> Recipe:
    """Translate the settings of a cell into the library's `Recipe`."""
    precision, optimizer = settings.precision.build(), settings.resolve_optimizer()
    offloader = ActivationOffloader(True, settings.offload_threshold_mb)
    return Recipe(
        optimizer=optimizer.build_config(not precision.master_weights, settings.state_bits),
        schedule=settings.schedule.get_factory(settings.steps, optimizer.peak_lr),
        precision=precision,
        checkpointing=settings.checkpointing.build(),
        offload=offloader if settings.offload else None,
        max_grad_norm=settings.clip,
        step_in_backward=settings.step_in_backward,
        cuda_graph=settings.cuda_graph,
        compile=CompileConfig(settings.compile) if settings.compile else None,
        switches=Switches(
            settings.attention,
            set_to_none=settings.zero_grad == "set_to_none",
            inference_mode=settings.eval_mode == "inference_mode",
            fused_loss=settings.fused_loss,
        ),
        step=settings.step.get_step_function(),
        **settings.parallelism.get_recipe_arguments(),
    )


def _describe_torch_optimizer(optimizer: torch.optim.Optimizer) -> str:
    enabled = (name for name in ("fused", "foreach") if optimizer.defaults.get(name))
    return next((f"torch's {name} kernels" for name in enabled), "its own step")
