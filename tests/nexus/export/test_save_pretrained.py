"""A model's own `save_pretrained`, after a recipe has been applied."""

import copy
import io

import pytest
import torch
from torch import nn

from nexus.training import Recipe, apply_recipe
from nexus.training.distributed import FSDP2Config, PipelineConfig
from nexus.training.mixed_precision import convert_to_mxfp8
from tests.support.export_models import (
    RECIPES,
    SCHEDULE_FREE,
    assert_equal,
    build_model,
    copy_evaluated_weights,
    copy_weights,
    load_model,
    make_batch,
    train_model,
)

BATCH = make_batch(99)


@pytest.mark.parametrize("recipe", ["quantized", "schedule-free", "quantized schedule-free"])
def test_save_pretrained_writes_the_evaluated_weights(tmp_path, recipe):
    step = train_model(build_model(tie_word_embeddings=True), **RECIPES[recipe])
    training_weights = copy_weights(step.model)
    step.model.save_pretrained(tmp_path)
    assert_equal(copy_weights(step.model), training_weights)
    assert_equal(load_model(tmp_path).state_dict(), copy_evaluated_weights(step))


def test_inner_model_saves_the_averaged_weights(tmp_path):
    step = train_model(build_model(), SCHEDULE_FREE)
    step.model.model.save_pretrained(tmp_path)
    saved = type(step.model.model).from_pretrained(tmp_path)
    with step.evaluating():
        assert_equal(saved.state_dict(), step.model.model.state_dict())


def test_merge_and_unload_merges_the_averaged_adapters(tmp_path):
    lora = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}
    step = train_model(build_model(lora=lora), SCHEDULE_FREE)
    with step.evaluating():
        expected = copy.deepcopy(step.model).merge_and_unload()
    step.model.merge_and_unload().save_pretrained(tmp_path)
    assert_equal(load_model(tmp_path).state_dict(), expected.state_dict())


def test_schedule_free_resumes_exactly_from_save_pretrained(tmp_path):
    step = train_model(build_model(), SCHEDULE_FREE)
    step.model.save_pretrained(tmp_path)
    resumed = apply_recipe(load_model(tmp_path).train(), Recipe(SCHEDULE_FREE))
    resumed.optimizer.load_state_dict(step.optimizer.state_dict())
    step(BATCH)
    resumed(BATCH)
    assert_equal(resumed.model.state_dict(), step.model.state_dict())


def test_copies_of_a_model_save_their_own_weights(tmp_path):
    step = train_model(build_model(), SCHEDULE_FREE)
    torch.save(step.model, pickled := io.BytesIO())
    pickled.seek(0)
    for model in (copy.deepcopy(step.model), torch.load(pickled, weights_only=False)):
        nn.init.ones_(model.lm_head.weight)
        model.save_pretrained(tmp_path)
        assert_equal(load_model(tmp_path).state_dict(), model.state_dict())


def save_distributed_model(directory, recipe_options):
    step = train_model(build_model(), **recipe_options)
    with pytest.raises(RuntimeError, match=r"export_model\(step, directory\) on every rank"):
        step.model.save_pretrained(directory)


@pytest.mark.parametrize(
    "recipe_options", [{"parallelism": FSDP2Config()}, {"pipeline": PipelineConfig(2)}]
)
def test_distributed_model_is_rejected(ranks, tmp_path, recipe_options):
    ranks.run(2, save_distributed_model, tmp_path, recipe_options)
    assert not list(tmp_path.iterdir())


def test_converted_model_saves_without_a_recipe(tmp_path):
    model = convert_to_mxfp8(build_model(), master_weights=False)
    model.save_pretrained(tmp_path)
    assert_equal(load_model(tmp_path).state_dict(), copy_weights(model))
