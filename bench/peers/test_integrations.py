"""Measures what Trainer and Lightning add to a recipe's step, their own loops included.

Between runs, a step's time varies by more than the target. So both times come from the same
iteration: all of it, and the part of it inside the `TrainingStep`.
"""

import time
from functools import partial
from itertools import pairwise

import lightning
import pytest
import torch
import transformers

from nexus.integrations.lightning import RecipeModule
from nexus.integrations.transformers import build_trainer_kwargs
from nexus.training import OptimizerConfig, Recipe, TrainingStep
from nexus.training.optimizers import AdamW
from nexus.training.schedulers import WarmupCosineScheduler

STEP_COUNT, WARMUP_COUNT, BATCH_SIZE, ACCUMULATION, LENGTH = 20, 3, 4, 2, 128


def train_in_trainer(directory, model, recipe, rows):
    arguments = transformers.TrainingArguments(
        directory,
        use_cpu=True,
        num_train_epochs=1,
        per_device_train_batch_size=BATCH_SIZE,
        gradient_accumulation_steps=ACCUMULATION,
        save_strategy="no",
    )
    kwargs = build_trainer_kwargs(model, recipe, arguments)
    transformers.Trainer(**kwargs, train_dataset=rows).train()


def train_in_lightning(directory, model, recipe, rows):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=ACCUMULATION,
        default_root_dir=directory,
        enable_checkpointing=False,
    )
    trainer.fit(RecipeModule(model, recipe), torch.utils.data.DataLoader(rows, BATCH_SIZE))


@pytest.mark.parametrize(
    ("host", "package", "train"),
    [
        ("Trainer", "transformers", train_in_trainer),
        ("Lightning", "lightning", train_in_lightning),
    ],
    ids=["trainer", "lightning"],
)
def test_adapter_adds_under_three_percent(compare, monkeypatch, tmp_path, host, package, train):
    intervals = {"begin_step": [], "finish_step": []}

    def record_intervals(name):
        method = getattr(TrainingStep, name)

        def timed_method(*args):
            start, result = time.perf_counter(), method(*args)
            intervals[name].append((start, time.perf_counter()))
            return result

        monkeypatch.setattr(TrainingStep, name, timed_method)

    for name in intervals:
        record_intervals(name)
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=4096, num_hidden_layers=4, **sizes)
    tokens = torch.randint(4096, (STEP_COUNT * ACCUMULATION * BATCH_SIZE, LENGTH))
    recipe = Recipe(
        OptimizerConfig(partial(AdamW, lr=1e-3, compile=False)),
        partial(WarmupCosineScheduler, warmup_steps=2, total_steps=STEP_COUNT),
        max_grad_norm=1.0,
    )
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    train(tmp_path, transformers.LlamaForCausalLM(config), recipe, rows)

    iterations = [end - start for (_, start), (_, end) in pairwise(intervals["finish_step"])]
    phases = zip(*intervals.values(), strict=True)
    steps = [sum(end - start for start, end in step_phases) for step_phases in phases][1:]
    assert len(iterations) == len(steps) == STEP_COUNT - 1
    compare(
        f"A step in {host}",
        "5.5M weights, 1,024 tokens",
        iterations[WARMUP_COUNT:],
        steps[WARMUP_COUNT:],
        "the recipe's step alone",
        package=package,
        at_most=1.03,
    )
