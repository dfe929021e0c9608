"""The `contrastive` task: one decoder embeds both texts of a pair."""

from collections.abc import Callable
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nexus.training import Objective, TrainingStep
from nexus_bench.workloads.data.batching import Batcher
from nexus_bench.workloads.data.types import Batch, Examples
from nexus_bench.workloads.decoder import Decoder
from nexus_bench.workloads.tasks.base import Task

RECALL_K = 10


class PairEncoder(nn.Module):
    """Mean-pools the decoder's outputs. The loss is a submodule, so it is trained and sharded."""

    def __init__(self, decoder: Decoder, loss: nn.Module) -> None:
        super().__init__()
        width = decoder.head.in_features
        decoder.head = nn.Linear(width, width, bias=False)
        self.decoder, self.loss = decoder, loss

    def forward(self, pair: Batch, features_only: bool = False) -> Tensor:
        tokens = torch.cat(pair)
        is_token = (tokens != 0).unsqueeze(-1)  # causal attention never reaches right padding
        features = ((self.decoder(tokens) * is_token).sum(1) / is_token.sum(1)).unflatten(
            0, (2, -1)
        )
        output: Tensor = features if features_only else self.loss(*features)
        return output


class ContrastiveTask(Task):
    """Retrieves a function by its docstring and vice versa. The score is 1 - recall@10."""

    # Each rank already computes the loss of the global batch, so all ranks have equal weight.
    objective = Objective(loss=lambda model, pair: model(pair), count=lambda pair: 1)

    def prepare_model(self, model: nn.Module, build_loss: Callable[[], nn.Module]) -> nn.Module:
        return PairEncoder(cast(Decoder, model), build_loss())

    def create_validation_batches(self, batcher: Batcher, examples: Examples) -> list[Batch]:
        # Recall depends on the number of candidates, so the validation set is not sharded.
        return batcher.create_all_batches(examples)

    def count_validation_tokens(self, examples: Examples) -> int:
        return len(examples) * examples.tokens_per_example

    def compute_score(self, step: TrainingStep, validation_batches: list[Batch]) -> float:
        with step.evaluating():
            features = torch.cat(
                [step.model(pair, features_only=True) for pair in validation_batches], dim=1
            )
        return 1 - compute_recall(*features.double())


def compute_recall(a: Tensor, b: Tensor, k: int = RECALL_K) -> float:
    """Return recall@`k` by cosine similarity, averaged over both retrieval directions."""
    similarity = F.normalize(a) @ F.normalize(b).T
    if not similarity.isfinite().all():
        return float("nan")
    # Ties count as misses. Otherwise, collapsed features would have a recall of 1.
    bidirectional = torch.stack((similarity, similarity.T))
    match_ranks = (bidirectional >= similarity.diagonal()[:, None]).sum(-1)
    return (match_ranks <= k).double().mean().item()
