"""Checkpointing with the compiler, the recipe, fake tensors and real ranks."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from functorch.compile import min_cut_rematerialization_partition
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from nexus.training import (
    Objective,
    Recipe,
    SelectiveCheckpoint,
    SelectiveCheckpointConfig,
    apply_recipe,
)
from nexus.training.distributed import DDPConfig, FSDP2Config, wrap_model_fsdp2
from nexus.training.loop import cross_entropy
from nexus.training.optimizers import Sophia
from nexus_bench.harness._torch import init_fake_process_group, use_fake_tensors
from nexus_bench.harness.probes.collectives import CollectiveCounter
from nexus_bench.harness.probes.memory_tracker import StorageTracker
from tests.support.checkpointing import (
    POLICIES,
    BlockStack,
    RandomInPlaceBlock,
    assert_bitwise_equal,
    build_decoder,
    copy_with_checkpointing,
    count_step_flops,
    generate_tokens,
    measure_retained_bytes,
    run_passes,
)
from tests.support.docs import list_block_texts


class MatmulCountingCompiler:
    """Partitions graphs as Inductor does, and runs them without generating code."""

    def __init__(self):
        torch.compiler.reset()
        self.backward_matmul_counts = []

    def __call__(self, model):
        backend = aot_autograd(
            fw_compiler=lambda graph, _: graph,
            bw_compiler=self._count,
            partition_fn=min_cut_rematerialization_partition,
        )
        return torch.compile(model, backend=backend)

    def _count(self, graph, _):
        matmuls = [node for node in graph.graph.nodes if node.target is torch.ops.aten.mm.default]
        self.backward_matmul_counts.append(len(matmuls))
        return graph


def build_mlp():
    torch.manual_seed(0)
    layers = [[m for _ in range(3) for m in (nn.Linear(8, 8, False), nn.GELU())] for _ in range(2)]
    return nn.Sequential(*(nn.Sequential(*block) for block in layers))


@pytest.mark.filterwarnings("ignore:.*boxed")
@pytest.mark.parametrize("name", ["all", "heavy_ops", "auto", "custom"])
def test_one_compiled_graph_recomputes_what_eager_code_does(name):
    baseline, x = build_mlp(), torch.randn(16, 8)
    model, eager, compiler = (
        *(copy_with_checkpointing(baseline, POLICIES[name]) for _ in range(2)),
        MatmulCountingCompiler(),
    )
    compiled = compiler(model)
    actual, expected = run_passes(compiled, x, passes=3), run_passes(baseline, x, passes=3)
    torch.testing.assert_close(*(list(r["gradients"].values()) for r in (actual, expected)))
    eager(x)
    assert compiler.backward_matmul_counts == [count_step_flops(eager, x) // (2 * 16 * 8 * 8) - 6]


@pytest.mark.filterwarnings("ignore:.*boxed")
def test_compiled_single_call_reuses_its_eager_plan():
    block, x, compiler = (
        build_mlp()[0],
        torch.randn(16, 8, requires_grad=True),
        MatmulCountingCompiler(),
    )
    checkpoint = SelectiveCheckpoint()
    compiled = compiler(lambda x: checkpoint(block, x))
    for _ in range(3):
        actual, expected = (torch.autograd.grad(f(x).sum(), x) for f in (compiled, block))
        torch.testing.assert_close(actual, expected)
    assert compiler.backward_matmul_counts == [2 * 3 + 1]


def test_untraceable_block_falls_back_to_eager_checkpointing():
    class Untraceable(RandomInPlaceBlock):
        def forward(self, x, *, scale):
            torch._dynamo.graph_break()
            return super().forward(x, scale=scale)

    baseline, x = BlockStack([Untraceable(8)]), torch.randn(16, 8)
    config = SelectiveCheckpointConfig("custom", keep_ops=["aten.rand_like", "aten.mm"])
    model = copy_with_checkpointing(baseline, config)
    model.compile(backend="eager")
    assert_bitwise_equal(run_passes(model, x), run_passes(baseline, x))


def test_segments_reject_torch_compile():
    with pytest.raises(RuntimeError, match="segment_length=1"):
        MatmulCountingCompiler()(copy_with_checkpointing(build_mlp(), POLICIES["segments"]))(
            torch.randn(16, 8)
        )


def measure_recipe(checkpointing, parallelism=None):
    """Run two steps. Return the activation bytes of each, the collectives and the weights."""
    retained = []

    def loss(model, batch):
        value = cross_entropy(model, batch)
        retained.append(tracker.live - persistent)
        return value

    sgd = partial(torch.optim.SGD, lr=0.1)
    recipe = Recipe(
        lambda model: sgd(model.parameters()), parallelism=parallelism, checkpointing=checkpointing
    )
    rank = dist.get_rank() if dist.is_initialized() else 0
    with StorageTracker() as tracker, CollectiveCounter() as counter:
        step = apply_recipe(build_decoder(layers=2), recipe, objective=Objective(loss))
        batch = generate_tokens(seed=rank), generate_tokens(seed=9)
        for _ in range(2):
            persistent = tracker.live
            step(batch)
    weights = [getattr(p, "to_local", p.detach)().detach() for p in step.model.parameters()]
    return retained, counter.calls, weights


def test_recipe_budget_includes_the_loss():
    min_bytes = measure_recipe(POLICIES["all"])[0][1]
    result_bytes = 2 * 16 * 32 * 4
    for extra_bytes, retained in [
        (result_bytes - 1, min_bytes),
        (result_bytes, min_bytes + result_bytes),
    ]:
        config = SelectiveCheckpointConfig("auto", budget_bytes=min_bytes + extra_bytes)
        assert measure_recipe(config)[0][1] == retained


@pytest.mark.parametrize("name", ["segments", "heavy_ops", "auto"])
def test_fake_tensors_retain_the_same_bytes_as_real_ones(name):
    with use_fake_tensors():
        traced, _, _ = measure_recipe(POLICIES[name])
    assert traced == measure_recipe(POLICIES[name])[0]


@pytest.mark.parametrize("parallelism", [DDPConfig(), FSDP2Config()], ids=["ddp", "fsdp2"])
def test_ranks_agree_on_plans_and_match_baseline_weights_and_collectives(ranks, parallelism):
    baseline = ranks.run(2, measure_recipe, None, parallelism)
    for name in ("segments", "heavy_ops", "auto"):
        results = ranks.run(2, measure_recipe, POLICIES[name], parallelism)
        assert results[0][0] == results[1][0]
        for (retained, calls, weights), expected in zip(results, baseline, strict=True):
            assert retained[1] < 0.6 * expected[0][1]
            assert calls == expected[1]
            assert_bitwise_equal(weights, expected[2])


def test_auto_plans_on_the_fake_process_group_as_on_real_ranks(ranks):
    init_fake_process_group(0, 2)
    try:
        with use_fake_tensors():
            traced, _, _ = measure_recipe(POLICIES["auto"], FSDP2Config())
    finally:
        dist.destroy_process_group()
    assert traced == ranks.run(2, measure_recipe, POLICIES["auto"], FSDP2Config())[0][0]


def run_sharded_pass(checkpointing):
    config = FSDP2Config(mixed_precision=True, activation_checkpointing=checkpointing)
    model = wrap_model_fsdp2(build_decoder(layers=3), config)
    runs = []
    model.blocks[0].attention.register_forward_pre_hook(lambda *_: runs.append(None))
    model(generate_tokens(seed=dist.get_rank())).float().square().mean().backward()
    return len(runs), {name: p.grad.to_local() for name, p in model.named_parameters()}


def test_fsdp2_activation_checkpointing_option_preserves_gradients(ranks):
    runs, expected = ranks.run(2, run_sharded_pass, False)[0]
    for option in (True, POLICIES["heavy_ops"], POLICIES["segments"]):
        more_runs, gradients = ranks.run(2, run_sharded_pass, option)[0]
        assert (runs, more_runs) == (1, 2)
        assert_bitwise_equal(gradients, expected)


def compute_all_reduce_gradient(checkpoint):
    torch.manual_seed(dist.get_rank())
    layer, x = nn.Linear(4, 4, bias=False), torch.randn(3, 4)

    def block(x):
        y = layer(x)
        dist.all_reduce(y.detach())
        return y.sin()

    return torch.autograd.grad(checkpoint(block, x).sum(), layer.weight)


def test_in_place_collective_on_a_cached_result_preserves_gradients(ranks):
    custom, none = (SelectiveCheckpoint(POLICIES[name]) for name in ("custom", "none"))
    assert_bitwise_equal(
        ranks.run(2, compute_all_reduce_gradient, custom),
        ranks.run(2, compute_all_reduce_gradient, none),
    )


@pytest.mark.parametrize("name", ["segments", "auto"])
def test_sophia_hessian_pass_is_unchanged(name):
    def train_weights(checkpointing):
        recipe = Recipe(lambda model: Sophia(model.parameters()), checkpointing=checkpointing)
        step = apply_recipe(build_decoder(layers=2), recipe)
        for _ in range(2):
            step((generate_tokens(), generate_tokens(seed=1)))
        return step.model.state_dict()

    assert_bitwise_equal(train_weights(POLICIES[name]), train_weights(None))


def test_documented_example_meets_its_budget():
    example, *others = list_block_texts("activation-memory.md", "python")
    checkpointed_run, plain_run = {}, {}
    exec(example, checkpointed_run)
    exec(example.replace('"auto", budget=0.3', '"none"'), plain_run)
    x = torch.randn(2, 32, 64)
    assert measure_retained_bytes(checkpointed_run["model"], x) <= 0.3 * measure_retained_bytes(
        plain_run["model"], x
    )
    exec("\n".join(others), checkpointed_run)
