"""Trains a teacher and caches its logits in a child process, before the student's run.

The run could do both itself, but its probe would measure that work, and the state of its allocator
would change.
"""

import contextlib
import multiprocessing

import psutil
import torch

from nexus_bench.harness.job import Heartbeat, Job
from nexus_bench.workloads.data.types import Corpus
from nexus_bench.workloads.tasks.distill import DistillationTask


def prepare_teacher(job: Job, corpus: Corpus, local_rank: int, heartbeat: Heartbeat) -> None:
    """Fill the teacher's caches. This forks, so call it before any tensor operation.

    A failure is ignored here, because the run repeats the work and reports it.
    """
    child = multiprocessing.get_context("fork").Process(
        target=_fill_teacher_caches, args=(job, corpus, local_rank)
    )
    child.start()
    process, times = psutil.Process(child.pid), None
    while child.is_alive():
        with contextlib.suppress(psutil.NoSuchProcess):
            # The child uses CPU time while it trains or polls another run's lock, but not if it
            # hangs.
            previous_times, times = times, process.cpu_times()
            if times != previous_times:
                heartbeat(0.0)
        child.join(1)


def _fill_teacher_caches(job: Job, corpus: Corpus, local_rank: int) -> None:
    settings = job.settings
    device = torch.device(f"cuda:{local_rank}" if settings.device == "cuda" else "cpu")
    if job.trial:
        examples, _ = corpus.split_for_tuning(settings.seq_len)
    else:
        examples = corpus.load_examples("train", settings.seq_len)
    DistillationTask(settings, corpus, job.seed, device).fill_caches(examples)
