"""Unsupported models and options raise the same error on every rank, without a deadlock."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from nexus.training import (
    CompileConfig,
    Objective,
    Recipe,
    SelectiveCheckpointConfig,
    Switches,
    apply_recipe,
)
from nexus.training.distributed import (
    ContextParallelAttention,
    ContextParallelConfig,
    DDPConfig,
    FSDP2Config,
    PipelineConfig,
    TensorParallelConfig,
    ZeroPlusPlusOptimizer,
    apply_tensor_parallel,
    build_mesh,
    init_context_parallel_group,
    ring_attention,
)
from nexus.training.mixed_precision import PrecisionConfig
from nexus.training.optimizers import Sophia
from tests.support.parallel_training import (
    build_decoder,
    build_hf_model,
    build_sgd,
    make_batch,
    make_parallel_options,
)


def _get_error_message(function, *args):
    try:
        function(*args)
    except ValueError as error:
        return str(error)
    return "no error"


def assert_rejected(ranks, world_size, expected_text, function, *args):
    (message,) = set(ranks.run(world_size, _get_error_message, function, *args))
    assert expected_text in message


def _run_step(build, recipe, objective=None):
    step = apply_recipe(build(), Recipe(**{"optimizer": build_sgd, **recipe}), objective=objective)
    step(make_batch(4, 14, 0))


def build_patched_decoder(module_path, forward):
    """Build the decoder, with `forward` in place of that of the submodule `module_path`."""
    model = build_decoder()
    module = model.get_submodule(module_path)
    module.forward = forward.__get__(module)
    return model


def ignore_positions(self, tokens, positions=None):
    return type(self).forward(self, tokens)


def forward_without_positions(self, tokens):
    return type(self).forward(self, tokens)


def mix_adjacent_tokens(self, x):
    return type(self).forward(self, x + x.roll(1, 1))


def pool_over_tokens(self, tokens, positions=None):
    logits = type(self).forward(self, tokens, positions)
    return logits - logits.mean(1, keepdim=True)


def run_attention(self, x, rotation, heads=None, **options):
    shape = (heads, -1) if heads else (-1, self.head_width)
    projections = (
        p(x).unflatten(-1, shape).transpose(1, 2) for p in (self.query, self.key, self.value)
    )
    return self.out(
        F.scaled_dot_product_attention(*projections, **options).transpose(1, 2).flatten(2)
    )


def attend_with_fixed_head_count(self, x, rotation):
    return run_attention(self, x, rotation, heads=4)


def attend_with_mask(self, x, rotation):
    return run_attention(
        self, x, rotation, attn_mask=torch.ones(x.shape[1], x.shape[1]).tril().bool()
    )


def attend_with_dropout(self, x, rotation):
    return run_attention(self, x, rotation, is_causal=True, dropout_p=0.1 * self.training)


def normalize_hidden_units(self, x):
    return self.down(self.gate(x).softmax(-1) * self.up(x))


def reuse_embedding_after_blocks(self, tokens):
    return type(self).forward(self, tokens) + self.embedding(tokens) @ self.head.weight.T


def use_nonlocal_weight(self, tokens):
    return type(self).forward(self, tokens) * self.embedding.weight[0, 0]


def scale_between_blocks(self, tokens):
    x, rotation = self.embedding(tokens), (torch.ones(1), torch.zeros(1))
    for block in self.blocks:
        x = 2 * block(x, rotation)
    return self.head(x)


ATTENTION, MLP = "blocks.0.attention", "blocks.2.mlp"


@pytest.mark.parametrize(
    ("kind", "module_path", "forward", "expected_text"),
    [
        ("cp", "", forward_without_positions, "an argument `positions`"),
        ("cp", "", ignore_positions, "does not use the positions"),
        ("cp", "blocks.0.mlp", mix_adjacent_tokens, "mixes tokens elsewhere"),
        ("cp", MLP, mix_adjacent_tokens, "mixes tokens outside attention"),
        ("cp", "", pool_over_tokens, "mixes tokens outside attention"),
        ("cp", ATTENTION, attend_with_mask, "no attn_mask"),
        ("cp", ATTENTION, attend_with_dropout, "no dropout"),
        ("cp", ATTENTION, run_attention, "a multiple of 4"),
        ("tp", ATTENTION, attend_with_fixed_head_count, f"{ATTENTION} do not add up"),
        ("tp", MLP, normalize_hidden_units, f"{MLP} do not add up"),
        ("pp", "", reuse_embedding_after_blocks, "do not reproduce its output"),
        ("pp", "", use_nonlocal_weight, "do not reproduce its output"),
        ("pp", "", scale_between_blocks, "do not reproduce its output"),
    ],
)
def test_model_that_parallelism_would_change_is_rejected(
    ranks, kind, module_path, forward, expected_text
):
    assert_rejected(
        ranks,
        2,
        expected_text,
        _run_step,
        partial(build_patched_decoder, module_path, forward),
        make_parallel_options(**{kind: 2}),
    )


def build_on_meta(build):
    with torch.device("meta"):
        return build()


def build_zeroed(build):
    model = build()
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


@pytest.mark.parametrize("build_variant", [build_on_meta, build_zeroed])
def test_equivalence_check_is_independent_of_the_weights(ranks, build_variant):
    build = partial(build_variant, partial(build_patched_decoder, MLP, mix_adjacent_tokens))
    assert_rejected(
        ranks,
        2,
        "mixes tokens",
        _apply_on_cpu,
        build,
        make_parallel_options(cp=2, parallelism=FSDP2Config()),
    )


def _apply_on_cpu(build, recipe):
    apply_recipe(build(), Recipe(build_sgd, **recipe), "cpu")


QUANTIZED_WEIGHTS = PrecisionConfig("fp8", master_weights=False)
ONE_BYTE_BUDGET = SelectiveCheckpointConfig("auto", budget_bytes=1)


def build_mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def build_shared_mlp_model():
    model = build_decoder()
    model.blocks[2].mlp = model.blocks[0].mlp
    return model


def build_zero_optimizer(model):
    return ZeroPlusPlusOptimizer(model.parameters())


def build_hutchinson_sophia(model):
    return Sophia(model.parameters(), estimator="hutchinson")


@pytest.mark.parametrize(
    ("world_size", "build", "recipe", "expected_text"),
    [
        (
            3,
            build_decoder,
            make_parallel_options(cp=2),
            "multiply to 2, which does not equal the world size of 3",
        ),
        (4, build_decoder, make_parallel_options(tp=2), "pp 1 x dp 1 x cp 1 x tp 2 multiply to 2"),
        (
            4,
            build_decoder,
            make_parallel_options(cp=3, parallelism=DDPConfig()),
            "does not divide the world size of 4",
        ),
        (
            3,
            build_decoder,
            make_parallel_options(tp=3),
            "3 ranks do not divide the 4 heads of blocks.0.attention.query",
        ),
        (
            4,
            build_decoder,
            make_parallel_options(pp=4),
            "4 pipeline stages need as many blocks, and Decoder has 3",
        ),
        (2, build_mlp, make_parallel_options(tp=2), "found nothing to split"),
        (2, build_mlp, make_parallel_options(pp=2), "needs an nn.Embedding"),
        (2, build_shared_mlp_model, make_parallel_options(pp=2), "blocks share their weights"),
        (
            4,
            build_decoder,
            make_parallel_options(pp=2, parallelism=FSDP2Config()),
            "stages cannot be sharded",
        ),
        (
            2,
            build_decoder,
            make_parallel_options(cp=2, checkpointing=ONE_BYTE_BUDGET, compile=CompileConfig()),
            "one graph",
        ),
        (
            2,
            build_decoder,
            make_parallel_options(tp=2, precision=QUANTIZED_WEIGHTS, compile=CompileConfig()),
            "quantized weight's",
        ),
        (
            2,
            build_decoder,
            make_parallel_options(pp=2, checkpointing=ONE_BYTE_BUDGET),
            "holds several at once",
        ),
        (
            2,
            build_decoder,
            make_parallel_options(cp=2, checkpointing=ONE_BYTE_BUDGET),
            "cannot be met",
        ),
        (
            2,
            build_decoder,
            make_parallel_options(tp=2, optimizer=build_hutchinson_sophia),
            "second backward pass",
        ),
        (
            2,
            build_decoder,
            make_parallel_options(cp=2, optimizer=build_zero_optimizer),
            "FSDP2Config(zero_plusplus=...)",
        ),
        (2, build_decoder, make_parallel_options(tp=2, step=print), "which a custom step replaces"),
    ],
)
def test_invalid_degree_or_recipe_is_rejected(ranks, world_size, build, recipe, expected_text):
    assert_rejected(ranks, world_size, expected_text, _run_step, build, recipe)


def compute_shifted_loss(model, pair):
    return F.cross_entropy(model(pair[0])[:, :-1].flatten(0, 1), pair[1][:, 1:].flatten())


def test_custom_loss_requires_per_token_loss(ranks):
    objective = Objective(compute_shifted_loss)
    assert_rejected(
        ranks,
        2,
        "per_token_loss=True",
        _run_step,
        build_decoder,
        make_parallel_options(cp=2),
        objective,
    )


def _step_on_packed_sequences():
    inputs, targets = make_batch(2, 8, 0)
    step = apply_recipe(build_decoder(), Recipe(build_sgd, **make_parallel_options(cp=2)))
    step(({"tokens": inputs, "positions": torch.arange(8)[None] % 4}, targets))


def _step_on_per_rank_batches(kind):
    apply_recipe(build_decoder(), Recipe(build_sgd, **make_parallel_options(**{kind: 2})))(
        make_batch(4, 8, dist.get_rank())
    )


def _parallelize_twice():
    mesh = build_mesh("cpu", tp=2)
    apply_tensor_parallel(apply_tensor_parallel(build_decoder(), mesh), mesh)


def _attend_on_unequal_shards():
    ContextParallelAttention(8, 2)(torch.zeros(1, 4 + 2 * dist.get_rank(), 8))


def _run_ring_attention(query_heads, key_heads, tokens, length=None):
    query, key = torch.zeros(1, query_heads, tokens, 4), torch.zeros(1, key_heads, tokens, 4)
    ring_attention(query, key, key, dist.group.WORLD, length=length)


@pytest.mark.parametrize(
    ("call", "expected_text"),
    [
        (_step_on_packed_sequences, "takes only tokens of shape (batch, length), not positions"),
        (partial(_step_on_per_rank_batches, "cp"), "were given different batches"),
        (partial(_step_on_per_rank_batches, "pp"), "were given different batches"),
        (_parallelize_twice, "is already parallelized"),
        (
            partial(
                _run_step, build_decoder, make_parallel_options(cp=2, switches=Switches("math"))
            ),
            "needs a fused kernel",
        ),
        (_attend_on_unequal_shards, "[[1, 4], [1, 6]], which must be equal"),
        (partial(init_context_parallel_group, 3), "does not divide the world size of 2"),
        (partial(init_context_parallel_group, 0), "must be 1 or more"),
        (partial(ContextParallelAttention, 10, 4), "num_heads 4 does not divide hidden_size 10"),
        (partial(ContextParallelAttention, 8, 4, num_kv_heads=3), "3 does not divide num_heads 4"),
        (partial(_run_ring_attention, 4, 3, 2), "3 key heads do not divide 4"),
        (partial(_run_ring_attention, 2, 2, 3), "two equal chunks"),
        (partial(_run_ring_attention, 2, 2, 4, length=4), "length of the full sequence"),
        (partial(_run_ring_attention, 2, 2, 0), "not empty"),
    ],
)
def test_invalid_arguments_are_rejected(ranks, call, expected_text):
    assert_rejected(ranks, 2, expected_text, call)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "recipe", "expected_text"),
    [
        (
            partial(build_hf_model, "Mistral", sliding_window=12),
            make_parallel_options(cp=2),
            "its sliding_window",
        ),
        (
            partial(build_hf_model, attn_implementation="eager"),
            make_parallel_options(cp=2),
            "never call scaled_dot",
        ),
        (
            partial(
                build_hf_model,
                max_position_embeddings=12,
                rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},
            ),
            make_parallel_options(cp=2),
            "dynamic rotary scaling",
        ),
        (build_hf_model, make_parallel_options(tp=4), "do not divide the 2 heads"),
        (
            partial(build_hf_model, "Olmo2"),
            make_parallel_options(tp=2),
            "tensor parallelism cannot split",
        ),
        (partial(build_hf_model, "Phi3"), make_parallel_options(tp=2), "not fused"),
    ],
)
def test_unsupported_hf_model_is_rejected(ranks, build, recipe, expected_text):
    world_size = (recipe["context_parallel"] or recipe["tensor_parallel"]).degree
    assert_rejected(ranks, world_size, expected_text, _run_step, build, recipe)


@pytest.mark.parametrize(
    "call",
    [
        partial(build_mesh, "cpu"),
        partial(init_context_parallel_group, 2),
        partial(ContextParallelAttention, 8, 2),
        *(
            partial(_run_step, build_decoder, make_parallel_options(**{kind: 2}))
            for kind in ("cp", "tp", "pp")
        ),
    ],
)
def test_missing_process_group_is_reported(call):
    with pytest.raises(
        RuntimeError, match=r"needs a process group\. Start the program with torchrun"
    ):
        call()


@pytest.mark.parametrize("config", [ContextParallelConfig, TensorParallelConfig, PipelineConfig])
@pytest.mark.parametrize("degree", [0, -2, 2.0, "2", True])
def test_degree_must_be_a_positive_integer(config, degree):
    with pytest.raises(ValueError, match="must be 1 or more"):
        config(degree)
