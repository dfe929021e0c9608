"""A model that was loaded in 16 bits trains with the weights that its precision specifies."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from nexus.training import Recipe, apply_recipe
from nexus.training.mixed_precision import PrecisionConfig


def build_bf16_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 16)).bfloat16()


def build_step(model, precision):
    optimizer = partial(torch.optim.AdamW, lr=1e-5)
    return apply_recipe(model, Recipe(lambda m: optimizer(m.parameters()), precision=precision))


@pytest.mark.parametrize("name", ["fp32", "bf16", "fp16"])
def test_small_updates_equal_those_of_a_model_loaded_in_fp32(name):
    model = build_bf16_model()
    reference, batch = copy.deepcopy(model).float(), tuple(torch.randint(16, (2, 4, 8)))
    for each in (model, reference):
        step = build_step(each, PrecisionConfig(name))
        for _ in range(3):
            step(batch)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert not torch.equal(model[1].weight, build_bf16_model()[1].weight.float())


@pytest.mark.parametrize(
    ("master_weights", "head_dtype"), [(True, torch.float32), (False, torch.bfloat16)]
)
def test_frozen_layers_keep_their_dtype_under_autocast(master_weights, head_dtype):
    model = build_bf16_model()
    model[0].requires_grad_(False)
    build_step(model, PrecisionConfig("bf16", master_weights=master_weights))
    assert (model[0].weight.dtype, model[1].weight.dtype) == (torch.bfloat16, head_dtype)
