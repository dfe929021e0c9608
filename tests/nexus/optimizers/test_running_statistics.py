"""Schedule-Free is evaluated and exported with BatchNorm statistics of its averaged weights."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import update_bn
from torch.testing import assert_close

from nexus.training import Recipe, TrainingStep, apply_recipe, export_model
from nexus.training.loop.running_statistics import RECENT_BATCH_COUNT
from nexus.training.optimizers import ScheduleFreeAdamW

RECIPE = Recipe(lambda model: ScheduleFreeAdamW(model.parameters(), lr=0.3))


def build_step():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    batches = [(torch.randn(16, 4) + 1, torch.randint(3, (16,))) for _ in range(12)]
    return apply_recipe(model, RECIPE), batches


@pytest.mark.parametrize("is_switched", [False, True])
def test_evaluation_and_export_match_update_bn(tmp_path, is_switched):
    step, batches = build_step()
    for batch in batches:
        step(batch)
    step.optimizer.eval()
    reference = copy.deepcopy(step.model)
    update_bn(batches[-RECENT_BATCH_COUNT:], reference)
    assert not torch.allclose(reference[1].running_mean, step.model[1].running_mean, atol=0.05)
    if is_switched:
        step.model.eval()
    else:
        step.optimizer.train()

    export_model(step, tmp_path)
    exported = load_file(tmp_path / "model.safetensors")
    assert_close(exported["1.running_mean"], reference[1].running_mean)
    assert_close(exported["1.running_var"], reference[1].running_var)
    inputs, targets = batches[0]
    expected = nn.functional.cross_entropy(reference.eval()(inputs), targets)
    assert step.evaluate(batches[:1]) == pytest.approx(expected.item(), rel=1e-5)


def test_evaluation_does_not_change_training():
    states = []
    for evaluates in (False, True):
        step, batches = build_step()
        for batch in batches[:4]:
            step(batch)
            if evaluates:
                step.evaluate([batch])
        states.append(step.model.state_dict())
    assert_close(*states, rtol=0, atol=0)


def test_frozen_batch_norm_keeps_its_statistics():
    step, batches = build_step()
    norm = step.model[1].eval()
    step(batches[0])
    with step.evaluating():
        assert not norm.running_mean.any()


def test_missing_training_batches_are_reported():
    step, batches = build_step()
    step(batches[0])
    expected = step.evaluate(batches[1:2])
    resumed = TrainingStep(step.model, step.optimizer)
    with pytest.warns(UserWarning, match="no training batch"):
        resumed.evaluate(batches[1:2])
    resumed.running_statistics.batches = batches[:1]
    assert resumed.evaluate(batches[1:2]) == expected


def test_save_pretrained_rejects_stale_statistics(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    model = transformers.ResNetForImageClassification(config)
    step = apply_recipe(model, RECIPE)
    step({"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([0, 1])})
    with pytest.raises(RuntimeError, match="running statistics"):
        model.save_pretrained(tmp_path)
    with step.evaluating():
        model.save_pretrained(tmp_path)
