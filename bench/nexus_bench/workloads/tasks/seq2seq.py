"""The `seq2seq` task: an encoder reads the prompt, and a decoder predicts the completion."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from nexus.training import Objective, TrainingStep
from nexus.training.loop import cross_entropy
from nexus.training.monitoring.diagnostics import HealthFinding
from nexus_bench.techniques.columns import SOURCE_TARGET
from nexus_bench.techniques.data import FilesSpec
from nexus_bench.workloads.data.types import Batch
from nexus_bench.workloads.files.padding import PaddedCorpus, build_padded_corpus
from nexus_bench.workloads.files.row_cache import tokenize_tables
from nexus_bench.workloads.files.tokenizers import Tokenizer
from nexus_bench.workloads.tasks.accuracy import measure_accuracy
from nexus_bench.workloads.tasks.base import Task


class Seq2SeqTask(Task):
    """Trains and scores with teacher forcing. Nothing is generated."""

    @staticmethod
    def get_model_inputs(batch: Batch) -> dict[str, Any]:
        # The model derives its decoder's inputs from `labels`, by the rule of its architecture.
        inputs, targets = batch
        return (inputs if isinstance(inputs, dict) else {"input_ids": inputs}) | {"labels": targets}

    def prepare_model(self, model: nn.Module, build_loss: Callable[[], nn.Module]) -> nn.Module:
        self.objective = Objective(_compute_loss)
        return model

    def compute_metrics(
        self, step: TrainingStep, validation_batches: list[Batch]
    ) -> tuple[dict[str, float], list[HealthFinding]]:
        return measure_accuracy(self, step, validation_batches, "token_accuracy"), []


def load_table(
    data: FilesSpec, seq_len: int, tokenizer: Tokenizer, checkpoint_names: tuple[str, ...]
) -> PaddedCorpus:
    """Load the `prompt` and `completion` columns. A decoder has no `checkpoint_names`."""
    sources = tokenize_tables(data, SOURCE_TARGET, tokenizer)
    return build_padded_corpus(data, sources, seq_len, tokenizer)


def _compute_loss(model: nn.Module, batch: Batch) -> Tensor:
    return cross_entropy(model, Seq2SeqTask.get_model_inputs(batch))
