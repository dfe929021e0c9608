"""Checkpoints under each sharding strategy can be resumed, resharded and exported."""

import warnings
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from nexus.training.checkpoint.io import export_state_dict, load_checkpoint
from nexus.training.checkpoint.manager import Checkpoints
from nexus.training.checkpoint.training_state import TrainingState
from nexus.training.distributed import FSDP2Config, wrap_model_fsdp2
from tests.nexus.distributed import sharded_training as models
from tests.nexus.distributed.sharded_training import build_seeded, train_model
from tests.nexus.distributed.zero_builders import (
    BASE_OPTIMIZERS,
    DIFFERENCE_CONFIG,
    PAPER_CONFIG,
    UNQUANTIZED_CONFIG,
    build_full_rank_model,
    build_zero_training,
)


def _build_model_and_optimizer(setup, base, seed=0):
    model = build_seeded(build_full_rank_model if base == "soap" else models.Model, seed)
    if isinstance(setup, FSDP2Config):
        return wrap_model_fsdp2(model, setup), BASE_OPTIMIZERS[base](model.parameters())
    return build_zero_training(*setup, base, model)


def _save_and_continue(setup, base, directory):
    model, optimizer = _build_model_and_optimizer(setup, base)
    train_model(model, optimizer, accumulation=1)
    path, weights = (
        Checkpoints(directory, TrainingState(model, optimizer)).save(),
        models.gather_weights(model),
    )
    return path, weights, train_model(model, optimizer, start=2, accumulation=1)


def _resume_training(setup, base, path):
    model, optimizer = _build_model_and_optimizer(setup, base, seed=1)
    with warnings.catch_warnings(action="ignore"):  # a new world size resets the error feedback
        load_checkpoint(TrainingState(model, optimizer), path)
    return train_model(model, optimizer, start=2, accumulation=1)


@pytest.mark.parametrize(
    "setup",
    [
        ("config", DIFFERENCE_CONFIG),
        ("plain", PAPER_CONFIG),
        pytest.param(("sharded", PAPER_CONFIG), marks=pytest.mark.slow),
        pytest.param(FSDP2Config("hybrid", shard_size=2, cpu_offload=True), marks=pytest.mark.slow),
    ],
)
def test_resume_is_bitwise_exact_and_export_loads_unsharded(ranks, tmp_path, setup):
    path, weights, expected = ranks.run(4, _save_and_continue, setup, "adamw", tmp_path)[0]
    assert_close(ranks.run(4, _resume_training, setup, "adamw", path)[0], expected, rtol=0, atol=0)
    reference = models.Model()
    reference.load_state_dict(export_state_dict(path))
    assert all(
        torch.equal(value, weights[name])
        for name, value in models.gather_weights(reference).items()
    )


ONE_RANK_PER_NODE = replace(UNQUANTIZED_CONFIG, ranks_per_node=1)


@pytest.mark.parametrize(
    ("saved", "loaded", "base"),
    [
        (("plain", ONE_RANK_PER_NODE), ("plain", ONE_RANK_PER_NODE), "soap"),
        pytest.param(
            ("plain", ONE_RANK_PER_NODE),
            ("plain", ONE_RANK_PER_NODE),
            "prodigy",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            ("sharded", ONE_RANK_PER_NODE),
            ("sharded", ONE_RANK_PER_NODE),
            "soap",
            marks=pytest.mark.slow,
        ),
        pytest.param(("config", ONE_RANK_PER_NODE), FSDP2Config(), "muon", marks=pytest.mark.slow),
        pytest.param(
            FSDP2Config("hybrid", shard_size=1),
            ("config", ONE_RANK_PER_NODE),
            "adamw",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_checkpoint_resumes_on_a_different_world_size(ranks, tmp_path, saved, loaded, base):
    path, _, expected = ranks.run(2, _save_and_continue, saved, base, tmp_path)[0]
    assert_close(
        ranks.run(3, _resume_training, loaded, base, path)[0], expected, rtol=1e-3, atol=1e-4
    )
