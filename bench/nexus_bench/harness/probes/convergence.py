"""The convergence probe: a full training run with validation and health monitoring."""

import gc
import hashlib
import math
from contextlib import nullcontext
from typing import Any

import torch

from nexus.training import (
    HealthFinding,
    HealthMonitor,
    Rollback,
    RollbackError,
    TrainingState,
    check_overfitting,
)
from nexus.training._utils.dtensor import get_local_tensor
from nexus.training._utils.process_group import all_gather_objects
from nexus.training.checkpoint.serialization import copy_to_host
from nexus_bench.harness.job import Job
from nexus_bench.harness.probes.cpu_emulation import emulate_16_bit_matmul
from nexus_bench.harness.probes.periodic_saver import PeriodicSaver
from nexus_bench.harness.probes.quantization_error import measure_quantization_errors
from nexus_bench.harness.score_digests import hash_scorer
from nexus_bench.harness.training import TrainingFactory, TrainingRun
from nexus_bench.records.record import Convergence, CurvePoint, StoredFinding
from nexus_bench.techniques.component import ExternalComponent
from nexus_bench.techniques.losses import CrossEntropySpec
from nexus_bench.techniques.models import GptSpec
from nexus_bench.techniques.plugin import Plugin
from nexus_bench.text import format_count

# A model with normalization layers often diverges without a NaN. The margin keeps a run that only
# plateaued from counting as diverged.
DIVERGENCE_MARGIN = 0.05  # relative to abs(first loss), since a custom loss can be negative
_ROLLBACK_LIMIT_CHECK = "gave_up"


def measure_convergence(job: Job, build: TrainingFactory) -> tuple[TrainingRun, Convergence]:
    run, steps = _ConvergenceRun(job, build()), job.settings.steps
    digests = {} if job.trial else _compute_scale_digests(job, run.training)
    with emulate_16_bit_matmul() if run.training.is_emulated else nullcontext():
        if job.settings.restart and run.resumed_from is None and run.train(until=steps // 2):
            run.saver.save()
            del run
            gc.collect()  # two models may not fit in device memory
            run = _ConvergenceRun(job, build())
            if run.resumed_from is None:
                raise RuntimeError("restart: the checkpoint that was just saved did not load")
        run.train(until=steps)
        return run.training, run.build_result().model_copy(update=digests)


def _compute_scale_digests(job: Job, training: TrainingRun) -> dict[str, str]:
    return {
        "validation_digest": training.workload.compute_validation_digest(),
        "scorer_digest": hash_scorer(job.settings),
    }


def get_divergence_reason(run: Convergence) -> str | None:
    if messages := [
        finding.message for finding in run.findings if finding.check == _ROLLBACK_LIMIT_CHECK
    ]:
        return messages[0]
    return detect_divergence(run.curve)


class _ConvergenceRun:
    """A training run that resumes from the job's checkpoint, which includes its loss curve."""

    def __init__(self, job: Job, training: TrainingRun) -> None:
        self.job, self.training = job, training
        self.curve: list[CurvePoint] = []
        # This rank's loss at each step. It stays on the device until an evaluation reads it.
        self.losses = torch.zeros(job.settings.steps, dtype=torch.float64, device=training.device)
        self.findings: list[HealthFinding] = []
        self.has_ended = False
        self.health = HealthMonitor.of(
            training.step,
            _get_untrained_class_count(job, training),
            blocking=job.settings.rollback,  # which waits for each loss in any case
        )
        self.state = TrainingState.of(training.step, data=training.batches, health=self.health)
        self.rollback = Rollback(self.state) if job.settings.rollback else None
        self.state.add("progress", self, rolls_back=False)
        self.saver = PeriodicSaver(job, self.state)
        self.resumed_from = self.saver.resume()

    def train(self, until: int) -> bool:
        """Train up to step `until`. Return False if the run diverged."""
        settings = self.job.settings
        if not self.curve:
            self._evaluate_initial_state()
        for step in () if self.has_ended else self.state.steps(until):
            if self._run_step() and self._is_evaluation_due(step):
                self._evaluate()
            if self.has_ended:
                break
            self.training.heartbeat(self.state.step / settings.steps)
            # Save only at a rollback snapshot, since a resumed run cannot roll back past its
            # checkpoint.
            at_snapshot = not self.rollback or self.state.step % self.rollback.config.every == 0
            if at_snapshot and self.state.step < settings.steps:
                self.saver.save_if_due()
        return not self.has_ended

    def build_result(self) -> Convergence:
        training, health = self.training, self.health
        final_loss = (
            None if self.has_ended or detect_divergence(self.curve) else self.curve[-1].val_loss
        )
        metrics, task_findings = dict[str, float](), list[HealthFinding]()
        if final_loss is not None and not self.job.trial:
            metrics, task_findings = training.workload.task.compute_metrics(
                training.step, training.workload.validation_batches
            )
            metrics |= measure_quantization_errors(training, self.job.settings)
        findings = [
            *self.findings,
            *self._summarize_rollbacks(),
            *health.findings(),
            *task_findings,
        ]
        scores_recall = self.job.settings.task_spec.score_name == "recall"
        first_loss, classes = health.first_loss, health.classes
        return Convergence(
            val_loss=final_loss,
            recall=1 - final_loss if scores_recall and final_loss is not None else None,
            curve=self.curve,
            skipped_steps=training.skipped_updates,
            figures={name: value for name, value in metrics.items() if math.isfinite(value)},
            findings=[StoredFinding(**f._asdict()) for f in findings + self.saver.findings],
            first_loss_ratio=_to_finite_or_none(first_loss / math.log(classes))
            if first_loss and classes
            else None,
            weights_digest=_hash_weights(training.step.model),
            resumed_from=self.resumed_from,
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "curve": [point.model_dump() for point in self.curve],
            "losses": self.losses[: self.state.step].to("cpu", copy=True),
            "findings": self.findings,
            "dropped_updates": self.training.skipped_updates,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.curve = [CurvePoint(**point) for point in state["curve"]]
        self.losses[: len(state["losses"])] = state["losses"]
        self.findings = [HealthFinding(*finding) for finding in state["findings"]]
        self.training.skipped_updates = state["dropped_updates"]

    def _evaluate_initial_state(self) -> None:
        step, batches = self.training.step, self.training.batches
        if self.job.settings.overfit and not self.job.trial:
            start = batches.state_dict()
            with step.model.register_forward_pre_hook(lambda *_: self.training.heartbeat(0.0)):
                finding = check_overfitting(
                    step.model, next(batches)[0], step.objective, precision=step.precision
                )
            self.findings += [finding] if finding else []
            batches.load_state_dict(start)
        score = _to_finite_or_none(self.training.score())
        self.curve = [CurvePoint(step=0, train_loss=None, val_loss=score)]

    def _is_evaluation_due(self, step: int) -> bool:
        """A trial needs only its final loss, so it evaluates earlier only to confirm divergence."""
        settings = self.job.settings
        if step == settings.steps:
            return True
        if step % settings.steps_between_evaluations:
            return False
        return not self.job.trial or not all(
            all_gather_objects(bool(self.losses[step - 1].isfinite()))
        )

    def _run_step(self) -> bool:
        """Run one step. Return False if it was rolled back."""
        loss = self.training.run_step().loss
        self.losses[self.state.step - 1].copy_(loss)
        try:
            if self.rollback is None or not self.rollback.undoes(loss):
                return True
        except RollbackError as error:
            self.findings.append(HealthFinding(_ROLLBACK_LIMIT_CHECK, f"Rollback {error}"))
            self.has_ended = True
        self.curve = [point for point in self.curve if point.step <= self.state.step]
        return False

    def _evaluate(self) -> None:
        losses = self.losses[self.curve[-1].step : self.state.step].tolist()
        means = all_gather_objects(sum(losses) / len(losses))
        mean, score = (
            _to_finite_or_none(sum(means) / len(means)),
            _to_finite_or_none(self.training.score()),
        )
        self.curve.append(CurvePoint(step=self.state.step, train_loss=mean, val_loss=score))
        # With rollback, the next step handles a non-finite loss.
        self.has_ended = score is None and self.rollback is None

    def _summarize_rollbacks(self) -> list[HealthFinding]:
        if self.rollback is None or not self.rollback.spikes:
            return []
        spikes, factor = self.rollback.spikes, self.rollback.rate_factor
        message = (
            f"It took {format_count(len(spikes), 'rollback')}, and ended at {factor:g} of its "
            f"learning rate. The first occurred when {spikes[0]}."
        )
        return [HealthFinding("rollback", message)]


def _get_untrained_class_count(job: Job, training: TrainingRun) -> int | None:
    """Return the class count if the model is known to start untrained, as built-in ones do."""
    model = job.settings.model
    if not isinstance(job.settings.loss, CrossEntropySpec) or isinstance(job.settings.step, Plugin):
        return None
    if isinstance(model, GptSpec):
        return model.vocab_size
    return (
        None if isinstance(model, ExternalComponent) else training.workload.task.corpus.vocab_size
    )


def _hash_weights(model: torch.nn.Module) -> str:
    local_hash = hashlib.sha256()
    for parameter in model.parameters():
        local_hash.update(
            get_local_tensor(copy_to_host(parameter)).reshape(-1).view(torch.uint8).numpy().data
        )
    return hashlib.sha256(b"".join(all_gather_objects(local_hash.digest()))).hexdigest()[:16]


def detect_divergence(curve: list[CurvePoint]) -> str | None:
    first, last = curve[0].val_loss, curve[-1].val_loss
    if first is None or last is None:
        return f"the loss was not finite at step {curve[-1].step}"
    if last - first > DIVERGENCE_MARGIN * abs(first):
        return f"the loss rose from {first:.3g} to {last:.3g}"
    return None


def _to_finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None
