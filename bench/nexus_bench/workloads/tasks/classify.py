"""The `classify` task: one label per example, scored by cross-entropy."""

from nexus.training import TrainingStep
from nexus.training.monitoring.diagnostics import HealthFinding
from nexus_bench.workloads.data.batching import Batcher
from nexus_bench.workloads.data.types import Batch, Examples
from nexus_bench.workloads.tasks.accuracy import measure_accuracy
from nexus_bench.workloads.tasks.base import Task

BATCH_NORM_EXAMPLE_COUNT = 512


class ClassificationTask(Task):
    def create_validation_batches(self, batcher: Batcher, examples: Examples) -> list[Batch]:
        self._batcher = batcher
        return super().create_validation_batches(batcher, examples)

    def compute_score(self, step: TrainingStep, validation_batches: list[Batch]) -> float:
        if hasattr(step.optimizer, "eval") and step.running_statistics.batches is None:
            # BatchNorm statistics are refreshed on fixed batches, so that a resumed run has the
            # same score as an uninterrupted one.
            examples, _ = self.corpus.split_for_tuning(self.settings.seq_len)
            token_count = BATCH_NORM_EXAMPLE_COUNT * examples.tokens_per_example
            step.running_statistics.batches = self._batcher.shard_validation_batches(
                examples, token_count
            )
        return super().compute_score(step, validation_batches)

    def compute_metrics(
        self, step: TrainingStep, validation_batches: list[Batch]
    ) -> tuple[dict[str, float], list[HealthFinding]]:
        return measure_accuracy(self, step, validation_batches), []
