"""A tiny run that the integration tests repeat in each host, and its `apply_recipe` reference."""

from functools import cache, partial

import pytest
import torch

from nexus.training import OptimizerConfig, Recipe, apply_recipe
from nexus.training.mixed_precision import PrecisionConfig
from nexus.training.schedulers import WarmupCosineScheduler
from tests.support import export_models
from tests.support.optimizers import OPTIMIZERS

STEP_COUNT, ACCUMULATION = 20, 2
TRAINER_SETTINGS = {
    "use_cpu": True,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": ACCUMULATION,
    "num_train_epochs": 1,
    "train_sampling_strategy": "sequential",
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
}
PRECISIONS = {name: PrecisionConfig(name) for name in ("fp32", "bf16", "fp16")}
PRECISIONS["bf16-weights"] = PrecisionConfig("bf16", master_weights=False)
PRECISIONS |= {
    # Emulation is slow, so these convert one layer of each block.
    name + suffix: PrecisionConfig(name, not suffix, keep_wide=("*self_attn*", "*[ep]_proj"))
    for name in ("fp8", "mxfp8", "fp4", "mxfp4")
    for suffix in ("", "-weights")
}


def parametrize_recipes(*default_cases):
    """Cover each optimizer in each precision. All but `default_cases` are slow."""
    cases = [(optimizer, precision) for optimizer in OPTIMIZERS for precision in PRECISIONS]
    marks = {case: () if case in default_cases else pytest.mark.slow for case in cases}
    params = [pytest.param(*case, marks=marks[case]) for case in cases]
    return pytest.mark.parametrize(("optimizer", "precision"), params)


def build_recipe(optimizer="adamw", precision="fp32", **options):
    defaults = {
        "schedule": partial(WarmupCosineScheduler, warmup_steps=2, total_steps=STEP_COUNT),
        "precision": PRECISIONS[precision],
        "max_grad_norm": 0.5,
    }
    return Recipe(OptimizerConfig(OPTIMIZERS[optimizer]), **defaults | options)


def build_model(**options):
    return export_models.build_model(**{"num_hidden_layers": 1} | options)


def make_batches(count=STEP_COUNT * ACCUMULATION, length=9):
    """Return micro-batches of two rows, with unequal numbers of labels."""
    generator = torch.Generator().manual_seed(0)
    batches = []
    for tokens in torch.randint(2, 67, (count, 2, length), generator=generator):
        prompt_length = torch.randint(length - 1, (), generator=generator)
        labels = tokens.masked_fill(torch.arange(length) < prompt_length, -100)
        batches.append({"input_ids": tokens, "labels": labels})
    return batches


def split_rows(batches):
    return [{key: batch[key][row] for key in batch} for batch in batches for row in range(2)]


def train_reference(model, recipe, batches, accumulation=ACCUMULATION, objective=None):
    """Return the step of `apply_recipe` after it has trained on `batches`, and its losses."""
    step = apply_recipe(model, recipe, objective=objective)
    starts = range(0, len(batches), accumulation)
    return step, [step(*batches[start : start + accumulation]).loss.item() for start in starts]


@cache
def get_reference_run(optimizer, precision):
    """Return `train_reference` for five epochs of `make_batches(8)`, which both hosts repeat."""
    return train_reference(build_model(), build_recipe(optimizer, precision), make_batches(8) * 5)


def get_logged(trainer, key="loss"):
    return [entry[key] for entry in trainer.state.log_history if key in entry]
