"""Checkpointing and offloading reject options that cannot work or would have no effect."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointError

from nexus.training import ActivationOffloader, SelectiveCheckpoint, SelectiveCheckpointConfig
from nexus.training.distributed import FSDP2Config
from nexus.training.gradient_methods import apply_selective_checkpointing
from tests.support.checkpointing import (
    POLICIES,
    build_decoder,
    copy_with_checkpointing,
    generate_tokens,
    measure_retained_bytes,
)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "heavy"}, "'heavy' is unknown; choose from .*'heavy_ops'"),
        ({"policy": "auto", "budget": 0}, "budget must be a fraction"),
        ({"policy": "auto", "budget": 2**30}, "see budget_bytes"),
        ({"policy": "auto", "budget": float("nan")}, "budget must be a fraction"),
        ({"policy": "auto", "budget_bytes": 0}, "budget_bytes must be positive"),
        ({"policy": "auto", "budget": 0.3, "budget_bytes": 10}, "not both"),
        ({"budget": 0.3}, "budget is an option of policy 'auto', not 'heavy_ops'"),
        ({"max_recompute": -0.1}, "max_recompute must be"),
        ({"policy": "all", "segment_length": 0}, "a positive integer or 'sqrt'"),
        ({"policy": "alternate", "every": 1.5}, "every must be a positive integer"),
        ({"policy": "custom"}, "needs keep_ops"),
        ({"policy": "custom", "keep_ops": ["aten.mmm"]}, "'aten.mmm' is not an operator"),
        ({"policy": "custom", "keep_ops": [torch.mm]}, "is not an operator"),
    ],
)
def test_invalid_config_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        SelectiveCheckpointConfig(**options)


@pytest.mark.parametrize("op", ["aten.linear", "aten.view", "aten.convolution"])
def test_keep_ops_entry_without_a_match_is_rejected(op):
    config = SelectiveCheckpointConfig("custom", keep_ops=["aten.mm", op])
    with pytest.raises(ValueError, match=rf"\['{op}'\] matched no operator.*'aten.silu'"):
        copy_with_checkpointing(build_decoder(), config)(generate_tokens())
    with pytest.raises(ValueError, match="matched no operator"):
        SelectiveCheckpoint(config)(build_decoder(), generate_tokens())


@pytest.mark.parametrize("model", [nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), nn.ReLU())])
def test_model_without_blocks_is_rejected(model):
    with pytest.raises(ValueError, match=r"blocks=\[...\]"):
        apply_selective_checkpointing(model)


def test_blocks_argument_selects_the_checkpointed_modules():
    model = build_decoder()
    baseline = measure_retained_bytes(model, generate_tokens())
    apply_selective_checkpointing(model, POLICIES["all"], [block.mlp for block in model.blocks])
    assert baseline - measure_retained_bytes(model, generate_tokens()) == 4 * 4 * (2 * 16 * 96 * 4)


def test_blocks_that_never_run_cause_a_warning():
    model = apply_selective_checkpointing(build_decoder(), POLICIES["all"], blocks=[nn.Identity()])
    with pytest.warns(UserWarning, match="nothing was checkpointed"):
        model(generate_tokens())


def test_invalid_usage_is_rejected():
    with pytest.raises(ValueError, match="already checkpointed"):
        apply_selective_checkpointing(copy_with_checkpointing(build_decoder(), POLICIES["all"]))
    with pytest.raises(ValueError, match="use apply_selective_checkpointing"):
        SelectiveCheckpoint(POLICIES["segments"])
    with pytest.raises(RuntimeError, match="a block ran outside it"):
        copy_with_checkpointing(build_decoder(), POLICIES["auto"]).blocks[0](
            torch.ones(1, 4, 32), torch.ones(2, 8)
        )
    with pytest.raises(TypeError, match="activation_checkpointing must be"):
        FSDP2Config(activation_checkpointing="heavy_ops")
    with pytest.raises(ValueError, match="offload_threshold_mb"):
        ActivationOffloader(offload_threshold_mb=-1)
    with pytest.raises(ValueError, match="window"):
        ActivationOffloader(window=-1)


def test_different_operator_in_recomputation_is_an_error():
    steps = iter([torch.Tensor.exp, torch.Tensor.tanh])
    config = SelectiveCheckpointConfig("custom", keep_ops=["aten.exp", "aten.tanh"])
    x = torch.ones(2, requires_grad=True)
    y = SelectiveCheckpoint(config)(lambda x: next(steps)(x).tanh(), x)
    with pytest.raises(CheckpointError, match="same operators in both passes"):
        y.sum().backward()


@pytest.mark.parametrize("target", [lambda _, x: x, lambda layer, _: layer.scale])
def test_late_untracked_mutation_is_an_error(target):
    def mutate(layer, args):
        torch.ops.aten.mul_.Tensor(target(layer, *args), 2)

    block = nn.Sequential(nn.ReLU(), nn.Linear(2, 2))
    block[0].register_buffer("scale", torch.ones(2))
    model = apply_selective_checkpointing(nn.Sequential(block))
    model(torch.ones(2))
    block[0].register_forward_pre_hook(mutate)
    with pytest.raises(RuntimeError, match="mutated its input or a buffer in place"):
        model(torch.ones(2))
