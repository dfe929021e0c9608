"""Multiple ranks give the loss and the gradients of a single process on the global batch."""

import copy
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from nexus.training import Objective, TrainingStep
from nexus.training.distributed import FSDP2Config, wrap_model_fsdp2
from nexus.training.losses import InfoNCELoss, SigmoidContrastiveLoss, VICRegLoss
from nexus_bench.harness._torch import init_fake_process_group, use_fake_tensors
from nexus_bench.harness.probes.collectives import CollectiveCounter
from nexus_bench.harness.probes.memory_tracker import StorageTracker
from tests.support.reference_losses import (
    LOSSES,
    assert_near,
    compute_loss_and_gradients,
    create_reference_loss,
    make_features,
)

each_loss = pytest.mark.parametrize("loss_class", LOSSES)


def build_loss(loss_class, group=None):
    return (
        loss_class(group=group)
        if loss_class is VICRegLoss
        else loss_class(tile_size=3, group=group)
    )


def get_local_rows(views, rows):
    return [view.split(rows)[dist.get_rank()] for view in views]


def differentiate_local_rows(loss_class, rows, width):
    loss = build_loss(loss_class, dist.group.WORLD).double()
    a, b = get_local_rows(make_features(sum(rows), width), rows)
    value, a_grad, *others = compute_loss_and_gradients(loss, a, b)
    with torch.no_grad():
        assert_near([loss(a, b)], [value], 1e-12)
    # With the other tower frozen, less is sent through the ring.
    (b_grad_only,) = torch.autograd.grad(loss(a, b.requires_grad_()), b)
    torch.testing.assert_close(b_grad_only, others[0])
    return [tensor.numpy() for tensor in (value, a_grad, *others)]


@each_loss
@pytest.mark.parametrize("width", [4, 16])
@pytest.mark.parametrize("rows", [(4, 4), (7, 1, 4), (0, 5, 2), (1, 1, 0)], ids=str)
def test_ranks_match_the_reference_on_the_global_batch(ranks, loss_class, rows, width):
    results = ranks.run(len(rows), differentiate_local_rows, loss_class, rows, width)
    values, a_grads, b_grads, *scalar_grads = (
        [torch.from_numpy(array) for array in arrays] for arrays in zip(*results, strict=True)
    )
    averaged = [torch.cat(grads) / len(rows) for grads in (a_grads, b_grads)]
    expected = compute_loss_and_gradients(
        create_reference_loss(loss_class), *make_features(sum(rows), width)
    )
    for value, *scalars in zip(values, *scalar_grads, strict=True):
        assert_near([value, *averaged, *scalars], expected, 1e-6)


class Towers(nn.Module):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.towers = nn.ModuleList([nn.Linear(6, 5), nn.Linear(6, 5)])
        self.loss = loss

    def forward(self, a, b):
        return self.loss(self.towers[0](a), self.towers[1](b))


def run_sgd_step(model, batch):
    """Return the loss and the flattened gradient, recovered from one step of plain SGD."""

    def flatten_weights():
        full_tensors = [
            p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()
        ]
        return nn.utils.parameters_to_vector(full_tensors).detach()

    before = flatten_weights()
    objective = Objective(lambda model, batch: model(*batch), lambda batch: len(batch[0]))
    step = TrainingStep(model, torch.optim.SGD(model.parameters(), lr=1.0), objective=objective)
    loss = step(batch).loss
    return loss, before - flatten_weights()


def compare_with_single_process(loss_class, parallelism, rows):
    batch = make_features(sum(rows), 6, torch.float32)
    expected = run_sgd_step(Towers(build_loss(loss_class)), batch)
    model = Towers(build_loss(loss_class, dist.group.WORLD))
    if parallelism == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        model = wrap_model_fsdp2(model, FSDP2Config(mixed_precision=parallelism == "fsdp2-bf16"))
    loss, gradient = run_sgd_step(model, get_local_rows(batch, rows))
    dist.all_reduce(loss)
    tolerance = 2e-2 if parallelism == "fsdp2-bf16" else 1e-5
    assert_near([loss / len(rows), gradient], expected, tolerance)
    assert_near(gradient[-2:], expected[1][-2:], tolerance, floor=tolerance)


@each_loss
@pytest.mark.parametrize("parallelism", ["ddp", "fsdp2", "fsdp2-bf16"])
def test_step_with_uneven_batch_sizes_matches_single_process(ranks, loss_class, parallelism):
    ranks.run(3, compare_with_single_process, loss_class, parallelism, (7, 1, 4))


def read_sharded_scalars():
    loss = SigmoidContrastiveLoss(0.2, -5.0, group=dist.group.WORLD)
    wrap_model_fsdp2(Towers(loss))
    return loss.temperature.full_tensor().item(), loss.bias.full_tensor().item()


def test_every_rank_can_read_sharded_scalars(ranks):
    assert ranks.run(2, read_sharded_scalars) == 2 * [pytest.approx((0.2, -5.0))]


def compute_loss_on_subgroup():
    group = dist.new_group([0, 2])
    if dist.get_rank() == 1:
        with pytest.raises(TypeError, match="a process group that has this rank"):
            InfoNCELoss(group=group)
        return
    a, b = make_features(6, 4)
    loss = copy.deepcopy(InfoNCELoss(group=group))
    value = loss(a.chunk(2)[group.rank()], b.chunk(2)[group.rank()])
    torch.testing.assert_close(value, InfoNCELoss()(a, b))


def test_copied_loss_works_on_a_subgroup(ranks):
    ranks.run(3, compute_loss_on_subgroup)


def check_mismatched_inputs():
    loss, rank = SigmoidContrastiveLoss(group=dist.group.WORLD), dist.get_rank()
    a, b = make_features(4, 3 + rank)
    with pytest.raises(ValueError, match=r"rank 0 has width 3 .* rank 1 has width 4"):
        loss(a, b)
    a, b = make_features(4, 3)
    with pytest.raises(ValueError, match="of one shape" if rank else "rank 1 has mismatched"):
        loss(a, b[rank:])
    with pytest.raises(ValueError, match=r"rank 1 has .*gradients for a, the parameters"):
        loss(a.requires_grad_(bool(rank)), b)
    with pytest.raises(ValueError, match="at least 2, not 1"):
        VICRegLoss(group=dist.group.WORLD)(b[:rank], b[:rank])


def test_invalid_input_on_one_rank_raises_on_all(ranks):
    ranks.run(2, check_mismatched_inputs)


def measure_communication(loss_class, rows, width):
    """Return the bytes that this rank sends, by collective, and its peak memory."""
    a, b = torch.ones(rows, width), torch.ones(rows, width)
    loss = loss_class(group=dist.group.WORLD)
    with CollectiveCounter() as counter, StorageTracker() as tracker:
        compute_loss_and_gradients(loss, a, b)
    sent = Counter()
    for collective, receiver, size in counter.transfers:
        assert receiver == (dist.get_rank() + 1) % dist.get_world_size()
        sent[collective] += size
    return sent, tracker.peak


def trace_communication(world_size, *arguments):
    init_fake_process_group(0, world_size)
    try:
        with use_fake_tensors():
            return measure_communication(*arguments)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("loss_class", "floats_per_hop"),
    [
        (SigmoidContrastiveLoss, 8 * (32 + 32)),  # b, and its gradient
        (InfoNCELoss, 8 * (32 + 1 + 32 + 1 + 32)),  # before that b again, and a sum for each row
        (VICRegLoss, 8 * (32 + 32)),  # a and b
    ],
)
def test_real_and_traced_ranks_send_the_same_blocks(ranks, loss_class, floats_per_hop):
    (real, _), *_ = ranks.run(3, measure_communication, loss_class, 8, 32)
    assert real["send"] == 2 * 4 * floats_per_hop
    assert trace_communication(3, loss_class, 8, 32)[0] == real


@pytest.mark.parametrize("loss_class", [InfoNCELoss, SigmoidContrastiveLoss])
def test_peak_memory_does_not_grow_with_world_size(loss_class):
    (_, on_four), (_, on_twelve) = (
        trace_communication(world_size, loss_class, 256, 64) for world_size in (4, 12)
    )
    assert on_twelve <= 1.01 * on_four
