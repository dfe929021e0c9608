"""The training step against plain autograd on the global batch."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

from nexus.training import Objective, Recipe, TrainingStep, apply_recipe
from nexus.training.distributed import DDPConfig, FSDP2Config, wrap_model_fsdp2
from nexus.training.loop import IGNORE
from nexus.training.losses import InfoNCELoss
from nexus.training.mixed_precision import PrecisionConfig

VOCAB = 11
PARALLELISMS = {
    "ddp": DDPConfig(),
    "fsdp2": FSDP2Config(),
    "shard_grad_op": FSDP2Config(sharding_strategy="shard_grad_op"),
}


def make_model():
    """No size divides by 2 or 3, one layer has fewer rows than 3 ranks, and the head is tied."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(VOCAB, 7),
        nn.Sequential(nn.Linear(7, 1), nn.Tanh(), nn.Linear(1, 7)),
        nn.Linear(7, 7),
        nn.Linear(7, VOCAB),
    )
    model[3].weight = model[0].weight
    return model


def make_batch(scored_per_row, length=8):
    generator = torch.Generator().manual_seed(1)
    inputs, targets = torch.randint(VOCAB, (2, len(scored_per_row), length), generator=generator)
    targets[torch.arange(length) >= torch.tensor(scored_per_row)[:, None]] = IGNORE
    return inputs, targets


def split_rows(batch):
    return list(zip(batch[0].split(1), batch[1].split(1), strict=True))


def compute_reference_loss(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def compute_reference_gradients(batch):
    model = make_model()
    loss = compute_reference_loss(model, batch)
    return loss.detach(), list(torch.autograd.grad(loss, model.parameters()))


def gather_full_tensor(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def create_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def record_gradients(step):
    recorded = []
    step.optimizer.register_step_pre_hook(
        lambda *_: recorded.extend(gather_full_tensor(p.grad) for p in step.model.parameters())
    )
    return recorded


@given(st.lists(st.integers(0, 8), min_size=1, max_size=5).filter(any))
def test_any_micro_batch_split_gives_full_batch_gradient(scored_per_row):
    batch = make_batch(scored_per_row)
    step = apply_recipe(make_model(), Recipe(create_sgd))
    recorded = record_gradients(step)
    result = step(*split_rows(batch))
    assert_close((result.loss, recorded), compute_reference_gradients(batch))


@pytest.mark.parametrize("split", [lambda batch: [batch], split_rows])
def test_a_batch_with_no_targets_has_zero_loss_and_gradient(split):
    step = apply_recipe(make_model(), Recipe(create_sgd, max_grad_norm=1.0))
    result = step(*split(make_batch([0, 0])))
    assert (result.loss, result.grad_norm) == (0, 0)


def test_a_custom_objective_is_weighted_by_its_own_count():
    model = nn.Linear(1, 1, bias=False)
    objective = Objective(loss=lambda model, x: model(x).mean(), count=len)
    step = TrainingStep(model, create_sgd(model), objective=objective)
    recorded = record_gradients(step)
    step(torch.ones(10, 1), torch.zeros(100, 1))
    assert recorded[0].item() == pytest.approx(10 / 110)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_clipping_uses_unscaled_gradient(precision):
    batch = make_batch([8, 8])
    norm = nn.utils.get_total_norm(compute_reference_gradients(batch)[1])
    recipe = Recipe(create_sgd, precision=PrecisionConfig(precision), max_grad_norm=0.01)
    step = apply_recipe(make_model(), recipe)
    recorded = record_gradients(step)
    while not (result := step(batch)).updated:
        pass
    assert result.grad_norm.item() == pytest.approx(norm.item(), rel=0.02)
    assert nn.utils.get_total_norm(recorded).item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_matmuls_are_16_bit_and_master_weights_fp32(name, dtype):
    model, outputs = make_model(), []
    model[2].register_forward_hook(lambda module, inputs, output: outputs.append(output.dtype))
    apply_recipe(model, Recipe(create_sgd, precision=PrecisionConfig(name)))(make_batch([8]))
    assert outputs == [dtype]
    assert model[2].weight.dtype == torch.float32


@pytest.mark.parametrize("fused", [False, True])
def test_overflow_skips_update_and_scheduler_step(fused):
    model = make_model()
    recipe = Recipe(
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), fused=fused),
        schedule=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        precision=PrecisionConfig("fp16"),
    )
    step = apply_recipe(model, recipe)
    step.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40, backoff_factor=2.0**-36)
    before = copy.deepcopy(model.state_dict())

    assert not step(make_batch([8])).updated
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert step.scheduler.last_epoch == 0

    assert step(make_batch([8])).updated
    assert step.scheduler.last_epoch == 1


def test_evaluation_weights_by_targets_and_restores_each_mode():
    batch, model = make_batch([1, 8, 0]), nn.Sequential(make_model(), nn.Dropout())
    expected = compute_reference_loss(model.eval(), batch).item()
    model.train()[0][1].eval()
    assert TrainingStep(model, create_sgd(model)).evaluate(split_rows(batch)) == pytest.approx(
        expected
    )
    assert model[1].training
    assert not model[0][1].training


def _run_distributed_step(parallelism, no_sync, batch):
    recipe = Recipe(
        create_sgd, parallelism=PARALLELISMS[parallelism], max_grad_norm=0.1, no_sync=no_sync
    )
    step = apply_recipe(make_model(), recipe)
    recorded = record_gradients(step)
    local_batches = split_rows(batch)[dist.get_rank() :: dist.get_world_size()]
    evaluated = step.evaluate(local_batches)
    result = step(*local_batches)
    return evaluated, result.loss, result.grad_norm, recorded


@pytest.mark.parametrize("no_sync", [False, True])
@pytest.mark.parametrize("parallelism", PARALLELISMS)
@pytest.mark.parametrize("world_size", [2, 3])
def test_ranks_match_one_process(ranks, world_size, parallelism, no_sync):
    batch = make_batch([8, 0, 1, 5, 0, 3])
    loss, gradients = compute_reference_gradients(batch)
    norm = nn.utils.get_total_norm(gradients)
    assert norm > 0.1, "the clip must bind"

    results = ranks.run(world_size, _run_distributed_step, parallelism, no_sync, batch)

    assert_close(sum(result[1] for result in results) / world_size, loss)
    for evaluated, _, grad_norm, recorded in results:
        assert evaluated == pytest.approx(loss.item())
        assert_close(grad_norm, norm)
        assert_close(recorded, [gradient * 0.1 / norm for gradient in gradients])


def _overflow_on_rank_one(parallelism, max_grad_norm):
    loss_factor = [1e30 if dist.get_rank() == 1 else 1e-3]
    step = apply_recipe(
        make_model(),
        Recipe(
            lambda model: torch.optim.AdamW(model.parameters(), fused=True),
            precision=PrecisionConfig("fp16"),
            parallelism=PARALLELISMS[parallelism],
            max_grad_norm=max_grad_norm,
        ),
        # Only the last element of one bias overflows, and under FSDP2 only one rank holds it.
        objective=Objective(
            lambda model, batch: model(batch[0])[0, 0, -1].float() * loss_factor[0]
        ),
    )
    first = step(make_batch([8])).updated
    loss_factor[0] = 1e-3
    return first, step(make_batch([8])).updated, step.scaler.get_scale()


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
@pytest.mark.parametrize("parallelism", ["ddp", "fsdp2"])
def test_overflow_on_one_rank_skips_update_on_all(ranks, parallelism, max_grad_norm):
    results = ranks.run(2, _overflow_on_rank_one, parallelism, max_grad_norm)
    assert results == [(False, True, 32768.0)] * 2


def _step_after_zeroing_shards(batch):
    step = apply_recipe(make_model(), Recipe(create_sgd, parallelism=PARALLELISMS["shard_grad_op"]))
    step.evaluate([batch])
    for shard in step.optimizer.param_groups[0]["params"]:
        shard.detach().zero_()
    return step(batch).loss


def test_evaluation_leaves_no_stale_gathered_weights(ranks):
    for loss in ranks.run(2, _step_after_zeroing_shards, make_batch([8])):
        assert_close(loss, torch.tensor(VOCAB).log())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: PrecisionConfig("fp64"), ValueError, "choose from"),
        (lambda: PrecisionConfig("fp16", master_weights=False), ValueError, "only bf16"),
        (lambda: FSDP2Config(sharding_strategy="ful"), ValueError, "choose 'full', "),
        (lambda: wrap_model_fsdp2(make_model()), RuntimeError, "torchrun"),
        (
            lambda: apply_recipe(InfoNCELoss(), Recipe(create_sgd))((), ()),
            ValueError,
            "not enlarge",
        ),
        (lambda: apply_recipe(make_model(), Recipe(create_sgd))(), ValueError, "at least one"),
        (
            lambda: apply_recipe(make_model(), Recipe(create_sgd, max_grad_norm=0)),
            ValueError,
            "positive",
        ),
        (
            lambda: apply_recipe(
                make_model(), Recipe(create_sgd, precision=PrecisionConfig("tf32"))
            ),
            ValueError,
            "needs a GPU",
        ),
    ],
)
def test_invalid_usage_reports_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
