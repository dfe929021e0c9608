"""Runtime options and compilation change the kernels and the costs, but not the results."""

import copy
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch._inductor import list_mode_options
from torch.profiler import profile

from nexus.training import CompileConfig, Recipe, SelectiveCheckpointConfig, Switches, apply_recipe
from nexus.training.distributed import DDPConfig, FSDP2Config
from nexus_bench.harness.probes.compilation import (
    _extract_explanation,
    configure_compiler,
    get_compilation_stats,
)
from tests.support.checkpointing import build_decoder, generate_tokens
from tests.support.graph_counter import GraphCounter
from tests.support.jobs import create_small_job, measure_in_process


def create_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def train(steps=3, **recipe):
    step = apply_recipe(build_decoder(layers=2), Recipe(create_sgd, **recipe))
    batch = generate_tokens(seed=0), generate_tokens(seed=1)
    return step, [step(batch).loss.item() for _ in range(steps)] + [step.evaluate([batch])]


@pytest.fixture
def graphs():
    with GraphCounter() as counter:
        yield counter


pytestmark = pytest.mark.filterwarnings("ignore:.*boxed")


@pytest.mark.parametrize("checkpointing", [None, SelectiveCheckpointConfig("all")])
@pytest.mark.parametrize("attention", ["flash", "math"])
def test_attention_runs_the_chosen_kernel_in_every_pass(attention, checkpointing):
    with profile() as profiler:
        _, losses = train(switches=Switches(attention), checkpointing=checkpointing)
    ran = {kind for kind in ("flash", "math") for e in profiler.events() if kind in e.name}
    assert ran == {attention}
    assert losses == pytest.approx(train()[1], rel=1e-5)


def test_zeroing_in_place_keeps_the_gradients_and_the_losses():
    step, losses = train(switches=Switches(set_to_none=False))
    assert all(p.grad is not None and not p.grad.any() for p in step.model.parameters())
    assert losses == train()[1]


def train_around_inference(parallelism):
    def compute_losses(inference_mode):
        switches = Switches(inference_mode=inference_mode)
        step, first = train(steps=0, switches=switches, parallelism=parallelism)
        with step.evaluating():
            assert torch.is_inference_mode_enabled() == inference_mode
        batch = generate_tokens(seed=0), generate_tokens(seed=1)
        return [*first, step(batch).loss.item(), step.evaluate([batch]), step(batch).loss.item()]

    assert compute_losses(True) == compute_losses(False)


@pytest.mark.parametrize("parallelism", [DDPConfig(), FSDP2Config()], ids=["ddp", "fsdp2"])
def test_training_continues_after_inference_mode(ranks, parallelism):
    ranks.run(2, train_around_inference, parallelism)


@pytest.mark.parametrize(
    ("per_block", "policy"),
    [(False, "none"), (True, "none"), (False, "heavy_ops"), (True, "heavy_ops")],
)
def test_a_compiled_recipe_gives_the_eager_losses(graphs, per_block, policy):
    checkpointing = SelectiveCheckpointConfig(policy)
    step, losses = train(compile=CompileConfig(per_block=per_block), checkpointing=checkpointing)
    assert graphs.count == 4  # a model or a block and the loss, to train and to evaluate
    assert losses == pytest.approx(train()[1], rel=1e-5)
    assert step.model.state_dict().keys() == build_decoder(layers=2).state_dict().keys()


def train_compiled_shards():
    with GraphCounter() as graphs:
        _, losses = train(compile=CompileConfig(), parallelism=FSDP2Config())
    assert graphs.count == 4
    assert losses == pytest.approx(train()[1], rel=1e-5)


@pytest.mark.slow
def test_a_sharded_model_compiles_one_block(ranks):
    ranks.run(2, train_compiled_shards)


def test_builtin_modules_compile_and_deep_copy_has_separate_weights(graphs):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.GELU()), torch.ones(2, 4)
    CompileConfig().apply(model)
    model_copy = copy.deepcopy(model)
    nn.init.zeros_(model_copy[0].weight), nn.init.zeros_(model_copy[0].bias)
    assert model(x).any()
    assert not model_copy(x).any()
    assert graphs.count == 1


def test_per_block_compilation_disables_cuda_graphs():
    with pytest.raises(ValueError, match="cannot pass tensors between separately compiled blocks"):
        CompileConfig("reduce-overhead").apply(build_decoder(layers=2), sharded=True)
    with patch("torch.compile") as compile:
        CompileConfig("max-autotune", per_block=True).apply(build_decoder(layers=2))
    assert not list_mode_options(compile.call_args.kwargs["mode"]).get("triton.cudagraphs")
    assert list_mode_options(compile.call_args.kwargs["mode"])["max_autotune"]


@pytest.mark.gpu
@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_accumulate_under_cuda_graphs(set_to_none):
    def compute_losses(compile):
        recipe = Recipe(create_sgd, compile=compile, switches=Switches(set_to_none=set_to_none))
        step = apply_recipe(build_decoder(layers=2), recipe, "cuda")
        micro_batches = [
            (generate_tokens(seed=s).cuda(), generate_tokens(seed=s + 9).cuda()) for s in range(3)
        ]
        return [step(*micro_batches).loss.item() for _ in range(4)] + [step.evaluate(micro_batches)]

    assert compute_losses(CompileConfig("reduce-overhead")) == pytest.approx(
        compute_losses(None), rel=1e-4
    )


class PrintingLinear(nn.Linear):
    def forward(self, x):
        x = x.sin()
        print("a print ends the graph")
        return super().forward(x)


def test_graph_break_is_reported_with_cause_and_location(graphs):
    model = PrintingLinear(4, 4)
    CompileConfig().apply(model)
    model(torch.ones(4))
    report = get_compilation_stats(create_small_job("throughput", compile="default"))
    assert report.graphs == 2
    (cause,) = report.graph_breaks
    assert "print" in cause
    assert f"test_runtime_config.py:{PrintingLinear.forward.__code__.co_firstlineno + 2}" in cause


def test_graph_break_cause_omits_directory():
    cause = "Skipped\n  Explanation: `f` in file `/home/a b/lib/x.py` and/or its callee. \nHint"
    assert _extract_explanation(cause) == "`f` in file `x.py` and/or its callee"


def test_recompile_limit_fails_run_instead_of_falling_back_to_eager(graphs):
    class RecompilingModule(nn.Module):
        def forward(self, x, name):
            return x + len(name)

    model = RecompilingModule()
    CompileConfig().apply(model)
    with (
        configure_compiler(create_small_job("convergence", compile="default")),
        pytest.raises(Exception, match="recompile_limit"),
    ):
        [model(torch.ones(2), "x" * length) for length in range(10)]


def test_compiled_memory_is_close_to_eager_memory(graphs):
    """With no fusion and no recomputation the graphs keep about what eager code does."""
    eager, compiled = (
        measure_in_process(create_small_job("memory", compile=c)) for c in ("none", "default")
    )
    assert graphs.count == 2  # the model and the loss
    assert compiled.memory.method == "CPU allocator events"
    assert compiled.memory.flops == eager.memory.flops
    for metric in ("activation_bytes", "peak_bytes"):
        ratio = getattr(compiled.memory, metric) / getattr(eager.memory, metric)
        assert ratio == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("implementation", "operator"),
    [("fused", "_fused_adamw_"), ("foreach", "_foreach_addcdiv_"), ("loop", "addcdiv_")],
)
def test_adamw_takes_the_chosen_implementation(implementation, operator):
    run = partial(create_small_job, "convergence", steps=2)
    with profile() as profiler:
        outcome = measure_in_process(run(optimizer=f"{{implementation: {implementation}}}"))
    ran = {event.name.removeprefix("aten::") for event in profiler.events()}
    assert (
        next(op for op in ("_fused_adamw_", "_foreach_addcdiv_", "addcdiv_") if op in ran)
        == operator
    )
    assert outcome.convergence.val_loss == pytest.approx(
        measure_in_process(run()).convergence.val_loss
    )


def test_evaluation_is_timed_only_if_cell_sets_eval_interval():
    assert measure_in_process(create_small_job("throughput")).throughput.eval_s is None
    timing = measure_in_process(create_small_job("throughput", eval_interval=300)).throughput
    assert timing.eval_share == pytest.approx(timing.eval_s / (timing.eval_s + 300 * timing.step_s))
    assert 0 < timing.wait_share < 1
    assert timing.update_s > 0


@pytest.mark.parametrize("build", [lambda: CompileConfig("fast"), lambda: Switches("cudnn")])
def test_unknown_option_lists_valid_choices(build):
    with pytest.raises(ValueError, match="choose from"):
        build()
