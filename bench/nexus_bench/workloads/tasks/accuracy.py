"""The fraction of the validation targets that have the largest logit."""

import torch
import torch.distributed as dist

from nexus.training import TrainingStep
from nexus.training.distributed.data_parallel import get_gradient_group
from nexus.training.loop.objective import compute_logits, count_targets
from nexus_bench.workloads.data.plugin_corpus import PluginCorpus
from nexus_bench.workloads.data.plugin_dataset import extract_inputs_and_targets
from nexus_bench.workloads.data.types import Batch
from nexus_bench.workloads.tasks.base import Task


def measure_accuracy(
    task: Task, step: TrainingStep, batches: list[Batch], name: str = "accuracy"
) -> dict[str, float]:
    """Return the accuracy over the `batches` of all ranks, under `name`. All ranks must call it.

    Padding is not counted. The result is empty if a custom loss reads examples or model outputs
    that are not integer targets and their logits.
    """
    corpus = task.corpus
    pairs = batches
    if isinstance(corpus, PluginCorpus) and not corpus.as_pairs:
        if corpus.schema is None:
            return {}
        pairs = [extract_inputs_and_targets(batch, corpus.schema) for batch in batches]
    counts = torch.zeros(2, dtype=torch.long, device=step.device)
    with step.evaluating():
        for batch, pair in zip(batches, pairs, strict=True):
            logits, targets = compute_logits(step.model, task.get_model_inputs(pair)), pair[1]
            if not isinstance(logits, torch.Tensor) or logits.shape[:-1].numel() != targets.numel():
                return {}
            if step.objective.count(batch):  # a rank with no examples left has a placeholder
                counts[0] += (logits.argmax(-1).flatten() == targets.flatten()).sum()
                counts[1] += count_targets(pair)
    if (group := get_gradient_group(step.model)) is not None:
        dist.all_reduce(counts, group=group)
    correct_count, target_count = counts.tolist()
    return {name: correct_count / target_count} if target_count else {}
