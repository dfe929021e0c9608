"""ZeRO++ is exact without quantization, and close to single-process training with it."""

import io
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from nexus.training.distributed import (
    ZeroPlusPlusOptimizer,
)
from nexus.training.loop import cross_entropy
from tests.nexus.distributed import sharded_training as models
from tests.nexus.distributed.sharded_training import (
    build_seeded,
    compute_max_relative_error,
    get_local_batches,
    train_model,
)
from tests.nexus.distributed.zero_builders import (
    BASE_OPTIMIZERS,
    DIFFERENCE_CONFIG,
    PAPER_CONFIG,
    UNQUANTIZED_CONFIG,
    build_full_rank_model,
    build_zero_training,
)

FORMS = ["config", "plain", pytest.param("sharded", marks=pytest.mark.slow)]
slow = partial(pytest.param, marks=pytest.mark.slow)


def _measure_errors(form, config, base="sgd", steps=2, model_factory=models.Model):
    """Return the relative errors of the first gradient and of the total weight update."""
    reference, (model, optimizer) = (
        build_seeded(model_factory),
        build_zero_training(form, config, base, build_seeded(model_factory)),
    )
    start = models.gather_weights(reference)
    actual = train_model(model, optimizer, steps, accumulation=1 if base == "sophia" else 2)
    expected = train_model(
        reference, BASE_OPTIMIZERS[base](reference.parameters()), steps, single_process=True
    )
    updates = [
        {k: v - start[k] for k, v in models.gather_weights(m).items()} for m in (model, reference)
    ]
    assert models.is_equal_on_all_ranks(updates[0])
    assert not any(update.any() for name, update in updates[0].items() if "unused" in name)
    return compute_max_relative_error(
        actual[0]["gradients"], expected[0]["gradients"]
    ), compute_max_relative_error(*updates)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("world_size", "ranks_per_node"), [slow(4, 2), (3, 1), slow(3, None)])
def test_unquantized_training_matches_single_process(ranks, form, world_size, ranks_per_node):
    assert (
        max(
            ranks.run(
                world_size,
                _measure_errors,
                form,
                replace(UNQUANTIZED_CONFIG, ranks_per_node=ranks_per_node),
            )[0]
        )
        < 1e-5
    )


@pytest.mark.parametrize("form", [slow("config"), "plain"])
@pytest.mark.parametrize(
    "base", ["muon", "soap", *map(slow, ["adamw", "prodigy", "sophia", "schedule_free"])]
)
def test_every_base_optimizer_matches_single_process(ranks, form, base):
    config = replace(UNQUANTIZED_CONFIG, ranks_per_node=1)
    assert (
        max(ranks.run(2, _measure_errors, form, config, base, 3, build_full_rank_model)[0]) < 2e-3
    )


@pytest.mark.parametrize(
    ("changes", "min_error", "max_error"),
    [
        ({"quantize_weights": True}, 1e-3, 0.03),
        ({"quantize_weights": True, "weight_format": "fp8", "block_size": 64}, 0.01, 0.1),
        slow({"quantize_gradients": True, "gradient_bits": 8}, 1e-3, 0.02),
        ({"quantize_gradients": True}, 0.02, 0.15),
        slow({"quantize_gradients": True, "error_feedback": False}, 0.02, 0.15),
    ],
)
def test_gradient_error_matches_the_quantization_format(ranks, changes, min_error, max_error):
    gradient, _ = ranks.run(
        4, _measure_errors, "config", replace(UNQUANTIZED_CONFIG, **changes), "sgd", 1
    )[0]
    assert min_error < gradient < max_error


def _train_and_gather(form, config, steps=2, **fsdp):
    model, optimizer = build_zero_training(form, config, **fsdp)
    return train_model(model, optimizer, steps), models.gather_weights(model)


def _check_identical_training(first, second):
    assert_close(
        _train_and_gather("config", first),
        _train_and_gather("config", second[0], **second[1]),
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize(
    "other",
    [
        (replace(PAPER_CONFIG, hierarchical_partition=False), {}),
        slow((PAPER_CONFIG, {"sharding_strategy": "shard_grad_op"})),
        slow(
            (PAPER_CONFIG, {"activation_checkpointing": True, "prefetch": 1, "cpu_offload": True})
        ),
    ],
)
def test_backward_uses_the_same_weights_as_forward(ranks, other):
    ranks.run(4, _check_identical_training, PAPER_CONFIG, other)


@pytest.mark.parametrize("form", ["config", slow("plain")])
@pytest.mark.parametrize(
    ("config", "max_error"), [slow(PAPER_CONFIG, 0.06), (DIFFERENCE_CONFIG, 0.4)]
)
def test_quantized_training_stays_close_to_single_process(ranks, form, config, max_error):
    assert 0.002 < ranks.run(4, _measure_errors, form, config, "sgd", 5)[0][1] < max_error


def _measure_mean_gradient_error(form, feedback):
    config = replace(PAPER_CONFIG, quantize_weights=False, error_feedback=feedback)
    sums = []
    for candidate_config, microbatch_count in ((config, 16), (UNQUANTIZED_CONFIG, 1)):
        model, _optimizer = build_zero_training(form, candidate_config)
        for _ in range(microbatch_count):
            (cross_entropy(model, *get_local_batches(0)) / microbatch_count).backward()
        sums.append(models.gather_gradients(model))
    return compute_max_relative_error(*sums)


@pytest.mark.parametrize("form", [slow("config"), "plain"])
def test_error_feedback_cancels_the_rounding(ranks, form):
    without, with_ = (
        ranks.run(4, _measure_mean_gradient_error, form, on)[0] for on in (False, True)
    )
    assert with_ < without / 8


def _train_with_overflow_on_one_rank(form):
    model, optimizer = build_zero_training(form, PAPER_CONFIG, "adamw")
    scaler, scales = torch.amp.GradScaler("cpu", init_scale=4.0), []
    for step in range(3):
        loss = cross_entropy(model, *get_local_batches(step))
        scaler.scale(loss * (torch.inf if (step, dist.get_rank()) == (1, 3) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scales.append(scaler.get_scale())
    assert all(weight.isfinite().all() for weight in models.gather_weights(model).values())
    return scales


@pytest.mark.parametrize("form", FORMS)
def test_overflow_on_one_rank_skips_the_step_on_all_ranks(ranks, form):
    assert ranks.run(4, _train_with_overflow_on_one_rank, form) == [[4, 2, 2]] * 4


def _load_after_forward(form, config):
    (model, optimizer), (fresh, fresh_optimizer) = (
        build_zero_training(form, config),
        build_zero_training(form, config, model=build_seeded(seed=1)),
    )
    if form != "plain":
        model(get_local_batches(0)[0][0]).sum().backward()
        optimizer.zero_grad()
    model(get_local_batches(0)[0][0])
    model.load_state_dict(fresh.state_dict())
    assert_close(train_model(model, optimizer), train_model(fresh, fresh_optimizer), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("form", "config"),
    [slow("config", PAPER_CONFIG), ("config", DIFFERENCE_CONFIG), ("plain", PAPER_CONFIG)],
)
def test_loaded_weights_leave_no_stale_copy(ranks, form, config):
    ranks.run(4, _load_after_forward, form, config)


def _check_evaluation_and_resume(form, config, base):
    model, optimizer = build_zero_training(form, config, base)
    train_model(model, optimizer, 2)
    expected = train_model(model, optimizer, 2, start=2)

    model, optimizer = build_zero_training(form, config, base)
    train_model(model, optimizer, 2)
    models.TrainingStep(model, optimizer).evaluate(get_local_batches(9))
    torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
    assert_close(train_model(model, optimizer, 2, start=2), expected, rtol=0, atol=0)

    model, optimizer = build_zero_training(form, config, base, build_seeded(seed=1))
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert_close(train_model(model, optimizer, 2, start=2), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("form", "config", "base"),
    [
        ("plain", PAPER_CONFIG, "schedule_free"),
        slow("plain", DIFFERENCE_CONFIG, "soap"),
        slow("sharded", DIFFERENCE_CONFIG, "adamw"),
    ],
)
def test_evaluation_and_resume_are_bitwise_exact(ranks, form, config, base):
    ranks.run(4, _check_evaluation_and_resume, form, config, base)


def _check_different_gradients_per_rank():
    """Only rank 1 uses a layer, and rank 2 runs no backward pass."""
    reference, rank = build_seeded(), dist.get_rank()
    model, optimizer = build_zero_training(
        "plain", replace(UNQUANTIZED_CONFIG, ranks_per_node=1), model=build_seeded(seed=rank)
    )
    tokens = models.make_batch(0)[0]
    losses = [lambda m: m(tokens).square().mean(), lambda m: m.unused(torch.ones(3)).sum()]
    if rank < 2:
        losses[rank](model).backward()
    optimizer.step()
    (sum(loss(reference) for loss in losses) / 3).backward()
    models.build_sgd(reference).step()
    assert_close(models.gather_weights(model), models.gather_weights(reference))


def test_ranks_may_differ_in_seeds_and_in_which_gradients_they_have(ranks):
    ranks.run(3, _check_different_gradients_per_rank)


def _check_custom_loop():
    """Use groups, `add_param_group`, a scheduler, `no_sync`, clipping, a closure and freezing."""

    def run(model, optimizer_factory, batches, no_sync):
        model.blocks[0].requires_grad_(False)
        optimizer = optimizer_factory(
            [{"params": [model.embedding.weight, model.gain], "lr": 0.3}], lr=0.1
        )
        optimizer.add_param_group({"params": model.blocks.parameters(), "weight_decay": 0.5})
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        def closure():
            model.zero_grad(set_to_none=False)
            for index, tokens in enumerate(batches):
                with no_sync(optimizer) if index == 1 else torch.enable_grad():
                    (model(tokens).square().mean() / len(batches)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)

        for _ in range(3):
            optimizer.step(closure)
            schedule.step()
            model.blocks[0].up.requires_grad_()
        return models.gather_weights(model)

    optimizer_factory = partial(
        ZeroPlusPlusOptimizer, base_optimizer=torch.optim.SGD, config=UNQUANTIZED_CONFIG
    )
    actual = run(
        build_seeded(),
        optimizer_factory,
        [b[0] for b in get_local_batches(0, 3)],
        ZeroPlusPlusOptimizer.no_sync,
    )
    assert_close(actual, run(build_seeded(), torch.optim.SGD, [models.make_batch(0)[0]], None))


def test_unsharded_model_in_custom_loop_matches_single_process(ranks):
    ranks.run(2, _check_custom_loop)


def _apply_small_bf16_updates():
    weight = torch.nn.Parameter(torch.ones(3, 200, dtype=torch.bfloat16))
    optimizer = ZeroPlusPlusOptimizer([weight], torch.optim.SGD, lr=1e-3)
    for _ in range(20):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    return weight.detach().float()


def test_small_updates_of_bf16_weights_accumulate(ranks):
    updated = ranks.run(2, _apply_small_bf16_updates)[0]
    assert_close(updated, torch.full((3, 200), 0.98), rtol=0, atol=2**-9)
