"""Gradient clipping, loss scaling, low precision and checkpoints under model parallelism."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from nexus.training import Recipe, apply_recipe
from nexus.training._utils.dtensor import get_local_tensor
from nexus.training.checkpoint.io import export_state_dict
from nexus.training.checkpoint.manager import Checkpoints
from nexus.training.checkpoint.training_state import TrainingState
from nexus.training.distributed import FSDP2Config, apply_tensor_parallel, build_mesh, mesh_of
from nexus.training.mixed_precision import PrecisionConfig, account_of, convert_to_fp8
from nexus.training.optimizers import SOAP, AdamW, Sophia
from nexus_bench.workloads.decoder import Decoder
from tests.support.parallel_training import (
    MESHES,
    VOCAB_SIZE,
    build_decoder,
    build_model_and_step,
    build_sgd,
    compute_relative_error,
    gather_full_tensor,
    make_batch,
    make_parallel_options,
    parametrize_meshes,
    train_model,
)

MAIN_MESHES = ["cp", "tp", "gpipe", "pp tp", "fsdp2 cp tp"]


def build_adamw(model):
    return AdamW(model.parameters(), lr=0.01, eps=1e-4)


def _clip_stage_norms_three_and_four():
    model, step = build_model_and_step(
        build_decoder, Recipe(build_sgd, max_grad_norm=1.0, **make_parallel_options(pp=2))
    )
    first, *others = model.parameters()
    for parameter in others:
        parameter.requires_grad_(False)
    before = first.detach().clone()
    size = (3, 4)[dist.get_rank()] / first.numel() ** 0.5

    def overwrite(parameter):
        parameter.grad.fill_(size)

    first.register_post_accumulate_grad_hook(overwrite)
    return step(make_batch(4, 8, 0)).grad_norm.item(), (first - before).norm().item()


def test_pipeline_stages_clip_by_the_global_norm(ranks):
    first, second = ranks.run(2, _clip_stage_norms_three_and_four)
    assert (*first, *second) == pytest.approx((5, 0.5 * 3 / 5, 5, 0.5 * 4 / 5), rel=1e-4)


def _step_with_overflow_on_one_rank(options):
    model, step = build_model_and_step(
        build_decoder, Recipe(build_sgd, precision=PrecisionConfig("fp16"), **options)
    )
    step.scaler = torch.amp.GradScaler("cpu", init_scale=64)
    before = [gather_full_tensor(parameter) for parameter in model.parameters()]

    def overflow(module, _, output):
        output.register_hook(lambda grad: grad * torch.inf)

    # Overflow in the first block's gate, whose gradient reaches no later stage.
    hook = model.blocks[0].mlp.gate.register_forward_hook(
        overflow if dist.get_rank() == 0 else lambda *_: None
    )
    skipped = step(make_batch(4, 8, 0))
    hook.remove()
    unchanged = all(
        map(
            torch.equal, before, [gather_full_tensor(parameter) for parameter in model.parameters()]
        )
    )
    return skipped.updated, unchanged, step.scaler.get_scale(), step(make_batch(4, 8, 1)).updated


@parametrize_meshes("gpipe", "tp", slow=[*MAIN_MESHES, "ddp pp", "zero++ cp tp"])
def test_overflow_on_one_rank_skips_the_update_on_all_ranks(ranks, mesh):
    world_size, options = MESHES[mesh]
    assert set(ranks.run(world_size, _step_with_overflow_on_one_rank, options)) == {
        (False, True, 32, True)
    }


def _estimate_mean_hessian(options):
    """Return the mean of each Hessian estimate, which averages out the label sampling noise."""
    _, step = build_model_and_step(
        build_decoder, Recipe(lambda m: Sophia(m.parameters(), lr=1e-4), **options)
    )
    step(make_batch(64, 16, 0))
    return {
        name: gather_full_tensor(step.optimizer.state[parameter]["hessian"]).mean().item()
        for name, parameter in step.model.named_parameters()
        if name.endswith("down.weight")
    }


@parametrize_meshes("gpipe", slow=["cp", "pp cp", "fsdp2 cp tp"])
def test_sophia_hessian_scale_matches_single_process(ranks, mesh):
    world_size, options = MESHES[mesh]
    expected = _estimate_mean_hessian({})
    for actual in ranks.run(world_size, _estimate_mean_hessian, options):
        for name, mean in actual.items():
            assert mean == pytest.approx(expected[name.removeprefix("module.")], rel=0.5)


def _compare_soap_on_identical_gradients(options):
    """Replay the gradients, because eigenbases of rank-deficient factors depend on rounding."""
    recipe = Recipe(lambda model: SOAP(model.parameters(), precondition_frequency=2))
    run = train_model(build_decoder, replace(recipe, max_grad_norm=0.5, **options), steps=4)
    model, step = build_model_and_step(build_decoder, recipe)
    before = {name: gather_full_tensor(parameter) for name, parameter in model.named_parameters()}
    for gradients in run.gradients:
        for name, parameter in model.named_parameters():
            parameter.grad = gradients[name]
        step.optimizer.step()
    return max(
        compute_relative_error(
            run.weights[name] - before[name], gather_full_tensor(parameter) - before[name]
        )
        for name, parameter in model.named_parameters()
    )


@parametrize_meshes(slow=["tp", "fsdp2 tp"])
def test_soap_with_all_factors_matches_single_process(ranks, mesh):
    world_size, options = MESHES[mesh]
    assert max(ranks.run(world_size, _compare_soap_on_identical_gradients, options)) < 1e-4


def build_dropout_model():
    model = build_decoder()
    for block in model.blocks:
        block.mlp_norm = nn.Sequential(block.mlp_norm, nn.Dropout(0.5))
    return model


def _collect_replicated_weights(precision):
    torch.manual_seed(dist.get_rank())
    model = build_dropout_model()
    step = apply_recipe(
        model, Recipe(build_adamw, precision=precision, **make_parallel_options(tp=2))
    )
    for seed in range(2):
        step(make_batch(4, 8, seed))
    replicated = (p for p in model.parameters() if p.placements[0].is_replicate())
    return torch.cat([get_local_tensor(p.detach()).float().flatten() for p in replicated]).tolist()


@pytest.mark.parametrize("precision", [PrecisionConfig(), PrecisionConfig("bf16", False)])
def test_replicated_weights_stay_equal_despite_different_seeds(ranks, precision):
    first, second = ranks.run(2, _collect_replicated_weights, precision)
    assert first == second


def _parallelize_fp8_model():
    model = apply_tensor_parallel(convert_to_fp8(build_decoder()), build_mesh("cpu", tp=2))
    return model(make_batch(2, 8, 0)[0]).isfinite().all().item()


def test_equivalence_check_ignores_fp8_rounding(ranks):
    assert ranks.run(2, _parallelize_fp8_model) == [True, True]


def _step_with_fsdp2_precision():
    config = FSDP2Config("full", True, torch.float16, fp8=True)
    model, step = build_model_and_step(
        build_decoder, Recipe(build_sgd, **make_parallel_options(tp=2, parallelism=config))
    )
    loss = step(make_batch(4, 8, 0)).loss
    return len(account_of(model).converted), step.scaler.is_enabled(), loss.isfinite().item()


def test_recipe_applies_fsdp2_precision_options(ranks):
    assert ranks.run(2, _step_with_fsdp2_precision) == [(3 * 7, True, True)] * 2


def _is_group_count_constant():
    counts = []
    for _ in range(2):
        for name in ("zero++ cp", "zero++ tp"):
            build_model_and_step(build_decoder, Recipe(build_sgd, **MESHES[name][1]))
        counts.append(dist.get_pg_count())
    return counts[0] == counts[1]


def test_second_model_reuses_process_groups(ranks):
    assert all(ranks.run(4, _is_group_count_constant))


def build_block_aligned_model():
    """Build a model whose shards are whole blocks of 32, so that sharding changes no scale."""
    return Decoder(2, 64, 2, VOCAB_SIZE, tied=False)


def _measure_gradient_error_ratio(options, precision):
    runs = [
        train_model(
            build_block_aligned_model,
            Recipe(build_adamw, max_grad_norm=0.5, precision=run_precision, **run_options),
            steps=1,
        )
        for run_precision, run_options in (
            (PrecisionConfig(), {}),
            (precision, {}),
            (precision, options),
        )
    ]
    names = list(runs[2].gradients[0])
    exact, single_process, parallel = (
        torch.cat([r.gradients[0][n].flatten() for n in names]) for r in runs
    )
    return compute_relative_error(parallel, exact) / compute_relative_error(single_process, exact)


@pytest.mark.parametrize(
    "precision",
    [
        PrecisionConfig("mxfp8", master_weights=False),
        *(
            pytest.param(PrecisionConfig(*options), marks=pytest.mark.slow)
            for options in [
                ("bf16",),
                ("bf16", False),
                ("fp8",),
                ("fp8", False),
                ("mxfp8",),
                ("mxfp4",),
            ]
        ),
    ],
    ids=lambda precision: f"{precision.name}-{precision.master_weights}",
)
@parametrize_meshes("tp", slow=MAIN_MESHES)
def test_low_precision_is_as_accurate_as_in_one_process(ranks, mesh, precision):
    world_size, options = MESHES[mesh]
    assert all(
        0.6 < ratio < 1.4
        for ratio in ranks.run(world_size, _measure_gradient_error_ratio, options, precision)
    )


def _save_or_resume(directory, options, resume):
    model, step = build_model_and_step(
        partial(build_decoder, tied=True), Recipe(build_adamw, **options)
    )
    checkpoints, mesh = Checkpoints(directory, TrainingState.of(step)), mesh_of(model)
    rank, rank_count = (mesh.data_rank, mesh.dp) if mesh else (0, 1)

    def run_step(seed):
        step(tuple(part[rank::rank_count] for part in make_batch(6, 9, seed)))

    if resume:
        assert checkpoints.resume()
    else:
        run_step(0)
        checkpoints.save()
    run_step(1)
    return {
        name: gather_full_tensor(parameter).numpy() for name, parameter in model.named_parameters()
    }


@pytest.mark.filterwarnings("ignore:.*ranks")
@pytest.mark.parametrize(
    ("saving", "loading"),
    [
        ("gpipe", "tp"),
        pytest.param("fsdp2 cp tp", "1f1b", marks=pytest.mark.slow),
        pytest.param("pp tp", "fsdp2 tp", marks=pytest.mark.slow),
        pytest.param("1f1b", "1f1b", marks=pytest.mark.slow),
    ],
)
def test_checkpoint_resumes_on_a_different_mesh(ranks, tmp_path, saving, loading):
    uninterrupted, resumed = (
        {
            name: values
            for weights in ranks.run(world_size, _save_or_resume, tmp_path, options, resume)
            for name, values in weights.items()
        }
        for resume, (world_size, options) in enumerate((MESHES[saving], MESHES[loading]))
    )
    torch.testing.assert_close(resumed, uninterrupted, atol=1e-5, rtol=1e-4)
    (path,) = (path for path in tmp_path.iterdir() if path.is_dir())
    build_decoder(tied=True).load_state_dict(export_state_dict(path), strict=True)


def _train_from_meta_device():
    with torch.device("meta"):
        model = build_decoder()
    recipe = Recipe(build_adamw, **make_parallel_options(cp=2, tp=2, parallelism=FSDP2Config()))
    step = apply_recipe(model, recipe)
    before = step.evaluate([make_batch(4, 8, 0)])
    for _ in range(3):
        step(make_batch(4, 8, 0))
    gate = gather_full_tensor(model.blocks[0].mlp.gate.weight)
    return step.evaluate([make_batch(4, 8, 0)]) < before, len(gate.unique(dim=0)) == len(gate)


@pytest.mark.slow
def test_a_model_on_the_meta_device_gets_distinct_shards_and_learns(ranks):
    assert set(ranks.run(4, _train_from_meta_device)) == {(True, True)}
