"""Trains a cell, and checks each of its steps against single-process reference runs.

Two runs that round differently drift apart, so comparing their final states proves little. A
reference run instead starts each step from the cell's weights and computes its own loss and
gradient. It then applies an update with the cell's gradient. If the gradients and the updates agree
at every step, the cell has trained as the reference would.

One reference uses the cell's precision and one uses fp32. Their distance is the rounding error, and
the cell may be at most twice that far from fp32, which allows two roundings of equal size.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch

from nexus_bench.harness.job import Job
from nexus_bench.harness.probes.compilation import (
    configure_compiler,
    force_eager,
    get_compilation_stats,
)
from nexus_bench.harness.training import TrainingRun
from nexus_bench.runner.provenance import get_corpus
from tests.integration.pairs.covering_array import STEPS, build_settings
from tests.support.parallel_training import gather_full_tensor

SUMMATION_ORDER_TOLERANCE = 1e-4  # fp32 sums of a few hundred terms in a different order
# ZeRO++ quantizes gradients. 15 levels over ±3 standard deviations give an error of 0.12 standard
# deviations, and error feedback adds the previous step's error.
INT4_GRADIENT_TOLERANCE = 0.12 * 2**0.5


@dataclass
class StepTrace:
    """One step's values by parameter name. Tensors would leave a rank as shared-memory files."""

    before: dict
    gradient: dict = field(default_factory=dict)
    hessian: dict = field(default_factory=dict)  # Sophia's estimate, from sampled labels
    after: dict = field(default_factory=dict)
    loss: float = 0.0
    norm: float = 0.0


@dataclass
class RunTrace:
    steps: list  # None for an update that an fp16 overflow skipped
    scores: tuple  # on its first batch, before and after
    graphs: int


class TracedTraining:
    def __init__(self, job):
        training = TrainingRun(job, get_corpus(job.settings), lambda _: None)
        self.job, self.step = job, training.step
        self.batches = [next(training.batches) for _ in range(2)]
        named = self.step.model.named_parameters()
        self.parameters = {name.removeprefix("module."): p for name, p in named}

    def read_arrays(self, select=lambda parameter: parameter):
        selected = {name: select(parameter) for name, parameter in self.parameters.items()}
        return {
            name: gather_full_tensor(tensor).numpy()
            for name, tensor in selected.items()
            if tensor is not None
        }

    @torch.no_grad()
    def write_arrays(self, arrays, select=lambda parameter: parameter):
        for name, array in arrays.items():
            select(self.parameters[name]).copy_(torch.from_numpy(array))

    def run_step(self, index, source_step=None):
        optimizer = self.step.optimizer
        selectors = {
            "gradient": lambda parameter: parameter.grad,
            "hessian": lambda parameter: optimizer.state.get(parameter, {}).get("hessian"),
        }

        def before_update(*_):
            for name, select in selectors.items():
                setattr(record, name, self.read_arrays(select))
                self.write_arrays(getattr(source_step, name, {}), select)

        self.write_arrays(source_step.before if source_step else {})
        record = StepTrace(self.read_arrays())
        with optimizer.register_step_pre_hook(before_update):
            result = self.step(*self.batches[index % 2])
        record.after, record.loss = self.read_arrays(), result.loss.item()
        record.norm = result.grad_norm.item()
        return record if result.updated else None

    def score(self):
        with force_eager(self.job):  # avoids compiling an evaluation graph
            return self.step.evaluate(self.batches[0])


def train_cell(cell):
    job = Job("convergence", build_settings(cell))
    torch.compiler.reset()
    initial_stats = get_compilation_stats(job)
    with configure_compiler(job):
        traced = TracedTraining(job)
        initial_score, steps = traced.score(), [traced.run_step(index) for index in range(STEPS)]
        graphs = get_compilation_stats(job).graphs - initial_stats.graphs if initial_stats else 0
        return RunTrace(steps, (initial_score, traced.score()), graphs)


def train_on_ranks(ranks, cell):
    count = build_settings(cell).ranks
    runs = ranks.run(count, train_cell, cell) if count > 1 else [train_cell(cell)]
    assert len({run.scores for run in runs}) == 1
    steps = [
        _merge_rank_steps(rank_steps)
        for rank_steps in zip(*(run.steps for run in runs), strict=True)
    ]
    return RunTrace(steps, runs[0].scores, min(run.graphs for run in runs))


def _merge_rank_steps(rank_steps):
    """Merge the ranks' traces. A parameter on several ranks must be bitwise identical."""
    if not any(rank_steps):
        return None
    assert all(rank_steps), "only some ranks dropped an update"
    step = StepTrace(
        {}, loss=np.mean([rank_step.loss for rank_step in rank_steps]), norm=rank_steps[0].norm
    )
    for rank_step in rank_steps:
        assert rank_step.norm == step.norm
        for kind in ("before", "gradient", "hessian", "after"):
            for name, array in getattr(rank_step, kind).items():
                known = getattr(step, kind).setdefault(name, array)
                assert np.array_equal(known, array), f"the ranks differ in {kind} {name}"
    return step


def _run_reference(run, optimizer, precision):
    reference = TracedTraining(
        Job("convergence", build_settings({"optimizer": optimizer, "precision": precision}))
    )
    # Low enough that the reference never overflows.
    if (scaler := reference.step.scaler).is_enabled():
        scaler.load_state_dict(scaler.state_dict() | {"scale": 4096.0})
    steps = [reference.run_step(index, step) for index, step in enumerate(run.steps) if step]
    reference.write_arrays(next(filter(None, reversed(run.steps))).after)
    return steps, reference.score()


def _concatenate_steps(steps):
    """Return each parameter's gradients, and its updates, concatenated over all steps."""
    series = defaultdict(list)
    for step in steps:
        for name, before in step.before.items():
            unclipped = step.gradient[name] * max(step.norm, 1)
            series["gradient", name].append(unclipped.ravel())
            series["update", name].append((step.after[name] - before).ravel())
    return {key: np.concatenate(parts).astype(np.float64) for key, parts in series.items()}


def _compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_matches_reference(cell, run):
    steps = list(filter(None, run.steps))
    assert len(steps) >= STEPS - 2, "too many updates were dropped"
    assert run.scores[1] < run.scores[0] - 0.05, f"the loss does not decrease: {run.scores}"
    assert bool(run.graphs) == (cell["compile"] != "none"), f"{run.graphs} graphs were compiled"
    reference, score = _run_reference(run, cell["optimizer"], cell["precision"])
    fp32_reference = (
        reference
        if cell["precision"] == "fp32"
        else _run_reference(run, cell["optimizer"], "fp32")[0]
    )
    cell_series, reference_series, fp32_series = map(
        _concatenate_steps, (steps, reference, fp32_reference)
    )
    assert cell_series.keys() == fp32_series.keys()

    quantized, limits = cell["parallelism"] == "zero++", {}
    for (kind, name), expected in fp32_series.items():
        actual, reference_values = cell_series[kind, name], reference_series[kind, name]
        rounding = _compute_relative_error(reference_values, expected)
        limit = 2 * rounding + (
            INT4_GRADIENT_TOLERANCE
            if quantized and kind == "gradient"
            else SUMMATION_ORDER_TOLERANCE
        )
        error, limits[kind, name] = _compute_relative_error(actual, expected), limit
        assert error <= limit, f"{kind} of {name} is off by {error:.2g}, beyond {limit:.2g}"
        # Coarse rounding could hide a wrong scale, but it averages out along the fp32 direction.
        bias = abs((actual - reference_values) @ expected) / (expected @ expected)
        assert bias <= 0.1 + 5 * rounding / len(expected) ** 0.5, (
            f"{kind} of {name} has a wrong scale"
        )

    # The loss is a mean over 128 tokens, so its error is about a tenth of each token's.
    tolerance = 0.1 * np.median([v for (kind, _), v in limits.items() if kind == "gradient"])
    losses = [[step.loss for step in trace] for trace in (steps, reference)]
    np.testing.assert_allclose([*losses[0], run.scores[1]], [*losses[1], score], rtol=tolerance)
    if steps[0].hessian:  # other sampled labels give another estimate of similar magnitude
        sizes = [sum(h.sum() for h in trace[0].hessian.values()) for trace in (steps, reference)]
        assert 2 / 3 < sizes[0] / sizes[1] < 3 / 2
