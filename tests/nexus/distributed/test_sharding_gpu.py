"""Sharding with NCCL, CUDA streams and pinned memory. Run `pytest -m gpu` on one or two GPUs."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from nexus.training import TrainingStep
from nexus.training.distributed import (
    FSDP2Config,
    ZeroPlusPlusConfig,
    ZeroPlusPlusOptimizer,
    wrap_model_fsdp2,
)
from nexus_bench.workloads.decoder import Decoder
from tests.nexus.distributed.routed_model import RECIPES, check_routed_model
from tests.support.process_pool import ProcessPool

pytestmark = pytest.mark.gpu

ZERO_CONFIG = ZeroPlusPlusConfig(ranks_per_node=1)
CONFIGS = {
    "offload": FSDP2Config(cpu_offload=True, prefetch=2),
    "hybrid": FSDP2Config("hybrid", mixed_precision=True, shard_size=1),
    "fp8": FSDP2Config(mixed_precision=True, fp8=True),
    "zero++": FSDP2Config(mixed_precision=True, zero_plusplus=ZERO_CONFIG, prefetch=1),
    "differences": FSDP2Config(
        zero_plusplus=ZeroPlusPlusConfig(difference_bits=2, ranks_per_node=1)
    ),
    "plain": None,
}


def _collect_losses(model, optimizer):
    step = TrainingStep(model, optimizer, max_grad_norm=1.0)
    assert step.device.type == "cuda"
    tokens = (torch.arange(8 * 65, device=step.device) % 256).view(8, 65)
    return [step((tokens[:, :-1], tokens[:, 1:])).loss.item() for _ in range(10)]


def _build_decoder():
    torch.manual_seed(0)
    return Decoder(3, 256, 4, 256, tied=False)


def _init_nccl_group(store):
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()
    torch.cuda.set_device(rank)
    dist.init_process_group("cpu:gloo,cuda:nccl", f"file://{store}", rank=rank, world_size=size)


def _train_on_nccl(store, config):
    _init_nccl_group(store)
    if config is None:
        model = _build_decoder().cuda()
        optimizer = ZeroPlusPlusOptimizer(model.parameters(), torch.optim.AdamW, ZERO_CONFIG)
    else:
        model = wrap_model_fsdp2(_build_decoder(), config)
        optimizer = torch.optim.AdamW(model.parameters())
        assert all(p.is_cuda != config.cpu_offload for p in model.parameters())
    reference = _build_decoder().cuda()
    return _collect_losses(model, optimizer), _collect_losses(
        reference, torch.optim.AdamW(reference.parameters())
    )


@pytest.fixture
def run_on_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    # The shared pool must stay on gloo, and its fork server's imports have queried the CUDA driver.
    pool = ProcessPool(tmp_path, "spawn")
    world_size = min(2, torch.cuda.device_count())
    yield lambda function, *args: pool.run(world_size, function, tmp_path / "nccl", *args)[0]
    pool.close()


@pytest.mark.parametrize("name", CONFIGS)
def test_losses_match_single_gpu(run_on_gpus, name):
    actual, expected = run_on_gpus(_train_on_nccl, CONFIGS[name])
    assert actual == pytest.approx(expected, rel=0.1)


def _train_offloaded_with_delayed_gradients(store):
    _init_nccl_group(store)
    tokens, weights = torch.randint(256, (8, 65), device="cuda"), []
    for step_in_backward in (False, True):
        model = wrap_model_fsdp2(_build_decoder(), FSDP2Config(cpu_offload=True))
        for module in model.modules():
            # The hook runs on the stream of the copy. torch 2.11 may reuse the gradient's memory
            # during such a delay, unless the host waits, so the reference run has none.
            if step_in_backward and isinstance(module, FSDPModule):
                module.set_all_reduce_hook(lambda _: torch.cuda._sleep(100_000_000))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        step = TrainingStep(model, optimizer, step_in_backward=step_in_backward)
        for _ in range(2):
            step((tokens[:, :-1], tokens[:, 1:]))
        weights.append([param.to_local().detach().numpy() for param in model.parameters()])
    return weights


def test_step_in_backward_waits_for_offloaded_gradients(run_on_gpus):
    expected, actual = run_on_gpus(_train_offloaded_with_delayed_gradients)
    torch.testing.assert_close(actual, expected)


def _check_unused_parameters(store, recipe):
    _init_nccl_group(store)
    with torch.device("cuda", dist.get_rank()):
        check_routed_model(RECIPES[recipe], 2)


@pytest.mark.parametrize("recipe", ["ddp", "fsdp2", "fsdp2 bf16 no_sync", "zero++"])
def test_unused_parameters_equal_one_process(run_on_gpus, recipe):
    run_on_gpus(_check_unused_parameters, recipe)
