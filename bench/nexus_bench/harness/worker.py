"""Runs one rank of one job, from process group initialization to its outcome."""

import os
import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from nexus.training._utils.mesh import CannotSplitError
from nexus.training.mixed_precision.conversion import NoConvertibleLayerError
from nexus_bench.harness.codegen import generate_script
from nexus_bench.harness.estimation.trace import estimate_job
from nexus_bench.harness.input_tracking.tracker import InputTracker
from nexus_bench.harness.job import GpuMemoryUsage, Heartbeat, Job, RankAssignment
from nexus_bench.harness.model_export import save_model
from nexus_bench.harness.preflight.teacher import prepare_teacher
from nexus_bench.harness.probes.communication import measure_communication
from nexus_bench.harness.probes.compilation import configure_compiler
from nexus_bench.harness.probes.convergence import get_divergence_reason, measure_convergence
from nexus_bench.harness.probes.memory import measure_memory
from nexus_bench.harness.probes.profile import measure_profile
from nexus_bench.harness.probes.throughput import measure_throughput
from nexus_bench.harness.training import DivergedError, TrainingFactory, TrainingRun
from nexus_bench.records.record import Outcome, Probe
from nexus_bench.spec.workload_key import WorkloadKey
from nexus_bench.workloads.data.types import Corpus

PROBES: dict[Probe, Callable[[Job, TrainingFactory], tuple[TrainingRun, Any]]] = {
    "memory": measure_memory,
    "throughput": measure_throughput,
    "communication": measure_communication,
    "convergence": measure_convergence,
    "profile": measure_profile,
}
CUDA_CONTEXT_BYTES = 2**30  # the context and its kernels, which the allocator does not count


def run_rank(job: Job, corpus: Corpus, assignment: RankAssignment, heartbeat: Heartbeat) -> Outcome:
    """Run `job` in a dedicated process. Exceptions propagate, so that the caller can log them."""
    settings = job.settings
    torch.set_num_threads(settings.threads or 1)
    os.environ["LOCAL_RANK"] = str(assignment.local_rank)
    if job.input_journal:
        InputTracker(
            settings.plugins.values(), job.input_journal, f"rank-{assignment.rank}"
        ).install()
    if settings.estimate:
        return estimate_job(job, corpus, heartbeat)
    if settings.task_spec.uses_teacher:
        prepare_teacher(job, corpus, assignment.local_rank, heartbeat)
    if settings.device == "cuda":
        torch.cuda.set_device(assignment.local_rank)
    if settings.parallelism.get_recipe_arguments():
        _init_process_group(job, assignment)
    return measure_job(job, corpus, heartbeat)


def measure_job(job: Job, corpus: Corpus, heartbeat: Heartbeat) -> Outcome:
    """Run the job's probe. The process group, if the job needs one, must be initialized."""
    try:
        with configure_compiler(job):
            training, result = PROBES[job.probe](job, partial(TrainingRun, job, corpus, heartbeat))
    except (CannotSplitError, NoConvertibleLayerError) as error:
        return Outcome(status="skipped", reason=str(error))
    except DivergedError as error:
        return Outcome(status="diverged", reason=str(error))
    reason = get_divergence_reason(result) if job.probe == "convergence" else None
    if job.model_directory and not reason:
        save_model(training.step, WorkloadKey.from_settings(job.settings), job.model_directory)
    return Outcome(
        status="diverged" if reason else "ok",
        reason=reason or "",
        basis="emulated" if training.is_emulated else "measured",
        code_path=training.describe_code_path() | training.describe_loss_path(),
        code="" if job.trial else generate_script(job, training.recipe),
        parameters=training.parameter_count,
        **{job.probe: result},
    )


def measure_gpu_memory() -> GpuMemoryUsage:
    """Return this process's peak on its GPU, without waiting for the GPU."""
    total_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    return GpuMemoryUsage((torch.cuda.max_memory_reserved() + CUDA_CONTEXT_BYTES) / total_bytes)


def _init_process_group(job: Job, assignment: RankAssignment) -> None:
    store: dist.Store
    if isinstance(assignment.rendezvous, str):
        torchrun_store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        store = dist.PrefixStore(f"{assignment.rendezvous}/ranks", torchrun_store)
    else:
        loopback = socket.if_indextoname(1)
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        store = dist.FileStore(str(assignment.rendezvous), job.settings.ranks)
    on_gpu = job.settings.device == "cuda"
    if not on_gpu and sys.platform == "linux":
        # A gloo thread that preempts its own rank spins on the lock that the rank holds.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group(
        job.settings.parallelism.get_backend(on_gpu),
        store=store,
        rank=assignment.rank,
        world_size=job.settings.ranks,
        device_id=torch.device("cuda", assignment.local_rank) if on_gpu else None,
    )
