"""Creates the jobs that measure one cell."""

import math
from dataclasses import dataclass
from typing import Any

from nexus_bench.harness.job import Job
from nexus_bench.records.metrics import Measure
from nexus_bench.records.record import Probe
from nexus_bench.runner.preparation import count_tokens_per_step, prepare_workload
from nexus_bench.spec.matrix import TUNING_SEED, Matrix, MatrixCell
from nexus_bench.spec.settings import Settings

# Below this many FLOPs per step, concurrent runs use the cores better than more threads do.
FLOPS_PER_THREAD = 25e9
# On a GPU the threads only build the model, and the other cores serve runs that share the GPU.
PARAMETERS_PER_THREAD = 250e6


@dataclass(frozen=True)
class CellJobs:
    memory: Job | None
    communication: Job | None
    throughput: list[Job]
    convergence: dict[int, Job]  # by seed
    lengths: dict[int, dict[int, Job]]  # by seed, then by steps
    profile: Job | None = None

    def list_untimed(self) -> list[Job]:
        lengths = [job for by_steps in self.lengths.values() for job in by_steps.values()]
        jobs = [self.memory, self.communication, *self.convergence.values(), *lengths]
        return [job for job in (*jobs, self.profile) if job]


def create_cell_jobs(
    cell: MatrixCell, tuned: dict[str, Any], matrix: Matrix, cores: int
) -> CellJobs:
    """Return all jobs of `cell`, with the `tuned` option values applied."""
    settings, measures = cell.settings.with_options(tuned), cell.measures
    target_claims = (claim for claim in matrix.claims if "time_to_target" in claim.get_measures())
    claimed_labels = {case.cell for claim in target_claims for case in claim.cases}
    if cell.baseline == cell.label and cell.label not in claimed_labels:
        measures -= {"time_to_target"}  # the baseline defines the target, so it needs no runs

    def create_job(probe: Probe, seed: int = 0, round: int = 0, steps: int = settings.steps) -> Job:
        run = settings.with_steps(steps)
        if steps != settings.steps:  # only the final loss locates the target
            run = run.replace(eval_interval=steps)
        return Job(probe, resolve_job_settings(run, probe, cores), seed, round)

    def get_seeds(measure: Measure) -> tuple[int, ...]:
        return cell.seeds if measure in measures else ()

    lengths = [max(1, round(length * settings.steps)) for length in cell.target_lengths]
    rounds = range(cell.rounds if "throughput" in measures else 0)
    return CellJobs(
        memory=create_job("memory") if "memory" in measures else None,
        communication=create_job("communication") if "communication" in measures else None,
        throughput=[create_job("throughput", round=index) for index in rounds],
        convergence={seed: create_job("convergence", seed) for seed in get_seeds("convergence")},
        lengths={
            seed: {steps: create_job("convergence", seed, steps=steps) for steps in lengths}
            for seed in get_seeds("time_to_target")
        },
        profile=create_job("profile") if "profile" in measures else None,
    )


def create_trial_job(settings: Settings, cores: int) -> Job:
    return Job(
        "convergence", resolve_job_settings(settings, "convergence", cores), TUNING_SEED, trial=True
    )


def resolve_job_settings(settings: Settings, probe: Probe, cores: int) -> Settings:
    """Return `settings` with `threads` and the learning rate resolved.

    The thread count changes floating-point rounding, so it must not depend on concurrent runs.
    """
    threads = max(1, cores // settings.ranks)
    if not Job(probe, settings).needs_idle_device:
        parameter_count = (
            settings.model.approximate_parameter_count
            or prepare_workload(settings).parameter_count
            or 1
        )
        flops = 6 * parameter_count * count_tokens_per_step(settings) / settings.ranks
        load = flops / FLOPS_PER_THREAD
        if Job(probe, settings).can_share_gpu:
            load = parameter_count / PARAMETERS_PER_THREAD
        threads = min(threads, math.ceil(load))
    return settings.with_steps(settings.steps).replace(
        threads=settings.threads or threads,
        optimizer=settings.resolve_optimizer(),
    )
