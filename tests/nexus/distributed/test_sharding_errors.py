"""Invalid input raises the same error on every rank, and leaves the process group usable."""

import os
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from nexus.training.distributed import (
    FSDP2Config,
    ZeroPlusPlusConfig,
    ZeroPlusPlusOptimizer,
    build_mesh,
    wrap_model_fsdp2,
)
from nexus.training.distributed.quantized_collectives.hierarchical_groups import (
    count_replicas_per_node,
)
from nexus.training.mixed_precision import convert_to_mxfp8
from nexus.training.optimizers import Sophia
from tests.nexus.distributed.sharded_training import Model


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (FSDP2Config, {"sharding_strategy": "ful"}, "'ful' is unknown; choose 'full'"),
        (FSDP2Config, {"mixed_precision": "fp8"}, "param_dtype, or fp8=True"),
        (FSDP2Config, {"param_dtype": torch.float8_e4m3fn}, "set fp8=True"),
        (FSDP2Config, {"prefetch": -1}, "0 or more"),
        (FSDP2Config, {"shard_size": 2}, "needs sharding_strategy='hybrid'"),
        (FSDP2Config, {"zero_plusplus": True}, "None or a ZeroPlusPlusConfig"),
        (
            FSDP2Config,
            {"sharding_strategy": "hybrid", "zero_plusplus": ZeroPlusPlusConfig()},
            "would save nothing between nodes",
        ),
        (ZeroPlusPlusConfig, {"gradient_bits": 3}, r"cannot be 3; choose from \[8, 4\]"),
        (ZeroPlusPlusConfig, {"block_size": 64.0}, r"choose from \[64, 128\]"),
        (ZeroPlusPlusConfig, {"quantize_weights": "no"}, "cannot be 'no'"),
        (ZeroPlusPlusConfig, {"ranks_per_node": 0}, "1 or more"),
        (
            ZeroPlusPlusConfig,
            {"difference_bits": 2, "hierarchical_partition": False},
            "needs quantize_weights and hierarchical_partition",
        ),
    ],
)
def test_invalid_config_is_rejected(config, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        config(**options)


def test_missing_process_group_is_reported():
    with pytest.raises(RuntimeError, match="wrap_model_fsdp2 needs a process group"):
        wrap_model_fsdp2(Model())
    with pytest.raises(RuntimeError, match="ZeroPlusPlusOptimizer needs a process group"):
        ZeroPlusPlusOptimizer(Model().parameters())


def _shard_with_zero(model, **options):
    return wrap_model_fsdp2(model, FSDP2Config(zero_plusplus=ZeroPlusPlusConfig(**options)))


def _build_mixed_dtype_model():
    model = Model()
    model.blocks[0].up.bfloat16().requires_grad_(False)
    return model


def _count_replicas_on_nodes(names):
    with patch.dict(os.environ, GROUP_RANK=names[dist.get_rank()]):
        return count_replicas_per_node(build_mesh("cpu"))


INVALID_CALLS = {
    "already sharded": lambda: wrap_model_fsdp2(wrap_model_fsdp2(Model())),
    "no parameters to shard": lambda: wrap_model_fsdp2(torch.nn.ReLU()),
    "takes an FSDP2Config": lambda: wrap_model_fsdp2(Model(), ZeroPlusPlusConfig()),
    "groups of 2 ranks do not divide": lambda: wrap_model_fsdp2(
        Model(), FSDP2Config("hybrid", shard_size=2)
    ),
    "nodes of 2 ranks do not divide": lambda: _shard_with_zero(Model(), ranks_per_node=2),
    "the nodes hold [2, 1] ranks": lambda: _count_replicas_on_nodes("001"),
    "Set mixed_precision=True": lambda: _shard_with_zero(_build_mixed_dtype_model()),
    "pass its class": lambda: ZeroPlusPlusOptimizer(
        Model().parameters(), torch.optim.SGD(Model().parameters())
    ),
    "ranks [2] have different parameter shapes": lambda: ZeroPlusPlusOptimizer(
        torch.nn.Linear(2, 3 + dist.get_rank() // 2).parameters()
    ),
    "For quantized or tensor-parallel parameters": lambda: ZeroPlusPlusOptimizer(
        convert_to_mxfp8(Model(), master_weights=False).parameters()
    ),
    "Use estimator='gauss_newton'": lambda: ZeroPlusPlusOptimizer(
        Model().parameters(), Sophia, estimator="hutchinson"
    ),
    "wrap_model_fsdp2(model, FSDP2Config(zero_plusplus=...))": lambda: ZeroPlusPlusOptimizer(
        fully_shard(torch.nn.Linear(2, 3), mesh=build_mesh("cpu").replicas).parameters()
    ),
    "Set it only in FSDP2Config": lambda: ZeroPlusPlusOptimizer(
        (model := _shard_with_zero(Model())).parameters(),  # noqa: F841  (keeps the model alive)
        config=ZeroPlusPlusConfig(gradient_bits=8),
    ),
}


def _get_error_message(name):
    with pytest.raises((TypeError, ValueError)) as raised:
        INVALID_CALLS[name]()
    dist.barrier()
    return str(raised.value)


@pytest.mark.parametrize("expected_text", INVALID_CALLS)
def test_every_rank_gets_the_same_error(ranks, expected_text):
    (message,) = set(ranks.run(3, _get_error_message, expected_text))
    assert expected_text in message


def test_node_size_comes_from_torchrun_group_rank(ranks):
    assert ranks.run(4, _count_replicas_on_nodes, "0011") == [2] * 4
