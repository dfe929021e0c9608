"""Loads a cell's teacher. A built-in model has no checkpoint, so it is trained once and cached."""

from functools import partial
from pathlib import Path
from typing import cast

import torch
from torch import nn

from nexus.training import Recipe, apply_recipe
from nexus.training.distillation import Teacher
from nexus.training.distributed import FSDP2Config
from nexus.training.mixed_precision import PrecisionConfig
from nexus.training.schedulers import WarmupCosineScheduler
from nexus_bench.spec.settings import Settings
from nexus_bench.techniques.losses import DistillationSpec
from nexus_bench.techniques.models import GptSpec, HuggingFaceSpec
from nexus_bench.workloads.cache import get_or_create_entry
from nexus_bench.workloads.data.batching import Batcher
from nexus_bench.workloads.data.types import Corpus
from nexus_bench.workloads.digests import (
    compute_digest,
    compute_source_digest,
    get_package_versions,
)

SEED = 2**31 - 1  # no student shares its teacher's initialization or data order
BATCH_SIZE = 16
_WEIGHTS_FILE_NAME = "weights.pt"


def load_teacher(
    settings: Settings, corpus: Corpus, device: torch.device, weights: bool = True
) -> Teacher:
    """Build the teacher. With `weights=False`, load no weights, for a trace on fake tensors."""
    options = cast(DistillationSpec, settings.loss)
    model = _build_teacher_model(settings, corpus, weights)
    if weights and isinstance(settings.teacher, GptSpec):
        weights_path = get_or_train_weights(settings, corpus, device)
        model.load_state_dict(torch.load(weights_path, "cpu", weights_only=True))
    return Teacher(
        model,
        precision=PrecisionConfig(options.teacher_precision),
        parallelism=FSDP2Config() if options.shard_teacher else None,
        device=device,
        classes=_get_student_vocab_size(settings, corpus),
    )


def get_or_train_weights(settings: Settings, corpus: Corpus, device: torch.device) -> Path:
    """Return the teacher's weights file, which all cells, seeds and trials share."""
    options = cast(DistillationSpec, settings.loss)
    key = compute_digest(
        [settings.teacher.model_dump(mode="json"), options.teacher_steps, options.teacher_lr],
        [
            corpus.digest,
            settings.seq_len,
            device.type,
            compute_source_digest(),
            get_package_versions(),
        ],
    )
    train = partial(_train_teacher, settings, corpus, device)
    return get_or_create_entry(f"teachers/{key}", train) / _WEIGHTS_FILE_NAME


def _get_student_vocab_size(settings: Settings, corpus: Corpus) -> int | None:
    """Return the student's vocabulary size, if known. Tokens beyond it are not in the data."""
    student = settings.model
    if isinstance(student, HuggingFaceSpec):
        with torch.device("meta"):
            meta_model = student.build(corpus.vocab_size, settings.seq_len, load_weights=False)
        return len(meta_model.get_output_embeddings().weight)
    return student.vocab_size if isinstance(student, GptSpec) else None


def _build_teacher_model(settings: Settings, corpus: Corpus, weights: bool) -> nn.Module:
    # Building the teacher must not advance the student's RNG.
    with torch.random.fork_rng(devices=[], enabled=weights):
        if weights:
            torch.default_generator.manual_seed(SEED)
        model: nn.Module = settings.teacher.build(corpus.vocab_size, settings.seq_len, weights)
    return model


def _train_teacher(
    settings: Settings, corpus: Corpus, device: torch.device, directory: Path
) -> None:
    options = cast(DistillationSpec, settings.loss)
    model, steps = _build_teacher_model(settings, corpus, weights=True), options.teacher_steps
    recipe = Recipe(
        optimizer=lambda model: torch.optim.AdamW(
            model.parameters(), options.teacher_lr, (0.9, 0.95), weight_decay=0.1, fused=True
        ),
        schedule=partial(WarmupCosineScheduler, warmup_steps=steps // 20, total_steps=steps),
        max_grad_norm=1.0,
    )
    step = apply_recipe(model, recipe, device)
    examples, _ = corpus.split_for_tuning(settings.seq_len)  # excludes all validation data
    batches = Batcher(BATCH_SIZE, 1, 0, 1, device).create_training_iterator(examples, SEED)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # makes the weights independent of the run's thread count
    try:
        for _ in range(steps):
            loss = step(*next(batches)).loss
    finally:
        torch.set_num_threads(thread_count)
    if not loss.isfinite():
        raise ValueError(f"the teacher diverged at teacher_lr {options.teacher_lr:g}. Lower it.")
    torch.save(model.state_dict(), directory / _WEIGHTS_FILE_NAME)
