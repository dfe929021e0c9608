"""An executor that trains nothing: its memory, step times and losses come from formulas."""

import math
import random
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

from nexus_bench.records.record import (
    Compilation,
    Convergence,
    CurvePoint,
    Memory,
    Outcome,
    Throughput,
)
from nexus_bench.runner.machine import detect_machine

MB = 10**6
# By optimizer: state buffers, seconds per update, and progress per step relative to AdamW's.
OPTIMIZERS = {
    "adamw": (2, 0.02, 1.0),
    "lion": (1, 0.01, 0.6),
    "sophia": (2, 0.2, 0.7),
    "prodigy": (4, 0.1, 0.9),
    "schedule_free": (2, 0.03, 1.1),
    "soap": (6, 1.5, 3.5),
    "muon": (1, 0.1, 2.5),
}
# By policy: the fraction of activations that is kept, and the factor on the time.
CHECKPOINTING = {"none": (1, 1), "heavy_ops": (0.5, 1.1), "all": (0.2, 1.35)}
PRECISION_TIMES = {"fp32": 1, "bf16": 0.5, "fp16": 0.5, "fp8": 0.35}


def compute_peak(settings):
    """The weights have 10 MB, and the activations of each sequence as much."""
    state = OPTIMIZERS[settings.optimizer.name][0] * settings.state_bits / 32
    model = 1 + state + (not settings.step_in_backward)
    model /= settings.ranks if settings.parallelism.name == "fsdp2" else 1
    rows = math.ceil(settings.batch_size / settings.accumulation / settings.ranks)
    return round(10 * MB * (model + rows * CHECKPOINTING[settings.checkpointing.name][0]))


def compute_step_seconds(settings):
    passes = (
        CHECKPOINTING[settings.checkpointing.name][1] * PRECISION_TIMES[settings.precision.name]
    )
    passes *= (0.7 if settings.compile else 1) / settings.ranks
    passes *= (1 if settings.parallelism.name in ("single", "ddp") else 1.2) + settings.offload
    launches = 0 if settings.cuda_graph else 0.08 * settings.accumulation
    update = OPTIMIZERS[settings.optimizer.name][1] * (1 if settings.state_bits == 32 else 1.5)
    return passes + launches + update


def compute_loss(settings, seed):
    """Each optimizer's best learning rate is twice its default, and WSD is the better schedule."""
    progress = settings.steps * OPTIMIZERS[settings.optimizer.name][2]
    progress *= 1.2 if settings.schedule.name == "wsd" else 1
    progress /= 1 + math.log10(settings.optimizer.lr / settings.optimizer.default_lr / 2) ** 2
    return (1 + 5 * progress**-0.3) * random.Random(seed).uniform(0.98, 1.02)


class FormulaExecutor:
    """Its clock advances by each run's duration. `edit` may replace a job's outcome, or raise."""

    def __init__(self):
        self.machine = replace(detect_machine(), gpus=(), instructions="", memory_bytes=10**10)
        self.jobs, self.now_s = [], 0.0
        self.estimate_s = 1.0  # like every other probe that trains nothing
        self.edit = lambda job, outcome: outcome

    def open(self, *_):
        return nullcontext(self)

    def run_jobs(self, jobs, should_run, on_poll):
        for job in filter(should_run, jobs):
            seconds = job.settings.steps * compute_step_seconds(job.settings)
            seconds = seconds if job.probe == "convergence" else 1.0
            seconds = self.estimate_s if job.settings.estimate else seconds
            run = SimpleNamespace(job=job, fraction=0.0, log="", elapsed_s=seconds, instance_id="")
            for _ in range(10):
                self.now_s += seconds / 10
                on_poll([run])
            outcome = self.edit(job, create_outcome(job))
            self.jobs.append(job)
            yield run, outcome


def create_outcome(job):
    settings = job.settings
    if job.probe == "memory":
        sizes = dict.fromkeys(("param_bytes", "grad_bytes", "optimizer_bytes"), 10 * MB)
        memory = Memory(**sizes, activation_bytes=1, peak_bytes=compute_peak(settings), method="")
        return Outcome(memory=memory, basis="estimated" if settings.estimate else "measured")
    if job.probe == "throughput":
        step_s = compute_step_seconds(settings) * (1 + job.round / 1000)
        compilation = Compilation(seconds=100, cold=True, graphs=1, graph_breaks=[])
        timing = Throughput(
            step_s=step_s,
            samples_s=[step_s],
            startup_s=0,
            warmup_s=0,
            compilation=compilation if settings.compile else None,
        )
        return Outcome(throughput=timing)
    loss = compute_loss(settings, job.seed)
    curve = [
        CurvePoint(step=0, train_loss=None, val_loss=7),
        CurvePoint(step=settings.steps, train_loss=loss, val_loss=loss),
    ]
    return Outcome(convergence=Convergence(val_loss=loss, curve=curve))
