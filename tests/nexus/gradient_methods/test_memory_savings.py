"""What the policies save and what they cost, in bytes and FLOPs."""

import re
from functools import cache
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from nexus.training import SelectiveCheckpoint, SelectiveCheckpointConfig
from nexus.training.gradient_methods import apply_selective_checkpointing, flop_counter
from nexus.training.gradient_methods.recompute.solver import (
    MAX_FRONT_SIZE,
    compute_pareto_front,
    select_fewest_flops,
)
from nexus_bench.harness.probes.memory_tracker import StorageTracker
from tests.support.checkpointing import (
    POLICIES,
    BlockStack,
    InputMutatingBlock,
    RandomInPlaceBlock,
    build_decoder,
    copy_with_checkpointing,
    count_step_flops,
    generate_tokens,
    measure_retained_bytes,
)

DEEP_MODEL, TOKENS = build_decoder(layers=12, width=64), generate_tokens(batch=1, length=64)


@cache
def measure_cost(policy, **options):
    model = copy_with_checkpointing(DEEP_MODEL, SelectiveCheckpointConfig(policy, **options))
    if policy == "auto":
        model(TOKENS)  # its plan begins at the second pass
    return measure_retained_bytes(model, TOKENS), count_step_flops(model, TOKENS)


@pytest.fixture(scope="module")
def baseline():
    return measure_cost("none")


def test_heavy_ops_saves_60_percent_for_15_percent_more_flops(baseline):
    retained, flops = measure_cost("heavy_ops")
    assert retained <= 0.4 * baseline[0]
    assert baseline[1] < flops <= 1.15 * baseline[1]


def test_all_saves_90_percent_and_recomputes_all_but_the_last_matmul(baseline):
    retained, flops = measure_cost("all")
    assert retained <= 0.1 * baseline[0]
    length = width = 64
    projections, attention = 2 * length * width * (4 * width + 2 * 192), 4 * length**2 * width
    assert flops - baseline[1] == 12 * (projections + attention)


def test_segments_keep_one_input_each_and_run_each_block_once_more(baseline):
    full_cost, segments = measure_cost("all"), measure_cost("all", segment_length="sqrt")
    assert full_cost[0] - segments[0] == (12 - 4) * 64 * 64 * 4
    assert full_cost[1] < segments[1] < 4 / 3 * baseline[1]


@pytest.mark.parametrize("every", [2, 3])
def test_auto_recomputes_under_half_of_what_alternate_does_at_equal_memory(baseline, every):
    alternate = measure_cost("alternate", every=every)
    auto_cost = measure_cost("auto", budget_bytes=alternate[0])
    assert auto_cost[0] <= alternate[0] < baseline[0]
    assert auto_cost[1] - baseline[1] <= (alternate[1] - baseline[1]) / 2


@settings(max_examples=6)
@given(st.floats(0.15, 1), st.sampled_from([None, torch.bfloat16]))
def test_auto_stays_inside_its_budget_from_the_first_pass_and_uses_it(budget, dtype):
    baseline = build_decoder()
    model = copy_with_checkpointing(baseline, SelectiveCheckpointConfig("auto", budget=budget))
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        first, second, full_cost = (
            measure_retained_bytes(m, generate_tokens()) for m in (model, model, baseline)
        )
    assert first <= second <= budget * full_cost
    assert second > (budget - 0.13) * full_cost  # the granularity is one uncheckpointed block


def build_conv_block():
    return nn.Sequential(
        nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.Conv2d(8, 4, 1), nn.ReLU(True)
    )


@pytest.mark.parametrize(
    ("block", "container", "shape"),
    [
        (lambda: nn.TransformerEncoderLayer(8, 2, 32, batch_first=True), nn.Sequential, (2, 8, 8)),
        (build_conv_block, nn.Sequential, (2, 4, 12, 12)),
        (lambda: RandomInPlaceBlock(8), lambda *blocks: BlockStack(blocks), (16, 8)),
        (lambda: InputMutatingBlock(8, 8), lambda *blocks: BlockStack(blocks), (16, 8)),
    ],
    ids=["never saves its input", "saves its output", "mutates results", "mutates its input"],
)
@settings(max_examples=8)
@given(budget=st.floats(0.3, 1))
def test_auto_stays_inside_its_budget_for_any_block(block, container, shape, budget):
    baseline, x = container(*(block() for _ in range(3))), torch.randn(shape)
    model = copy_with_checkpointing(baseline, SelectiveCheckpointConfig("auto", budget=budget))
    first, second, full_cost = (measure_retained_bytes(m, x) for m in (model, model, baseline))
    assert max(first, second) <= budget * full_cost


class NumberedBlocks(nn.ModuleDict):
    def forward(self, x):
        return nn.Sequential(*self.values())(x)


@pytest.mark.parametrize(
    "nest",
    [
        lambda blocks: nn.Sequential(nn.Identity(), nn.Sequential(*blocks), nn.Identity()),
        lambda blocks: NumberedBlocks({str(index): block for index, block in enumerate(blocks)}),
    ],
    ids=["between other layers", "in a dictionary"],
)
def test_each_block_of_a_stack_is_found(nest):
    blocks, x = [build_conv_block() for _ in range(3)], torch.randn(2, 4, 12, 12)
    nested, flat = (
        copy_with_checkpointing(m, POLICIES["all"]) for m in (nest(blocks), nn.Sequential(*blocks))
    )
    assert measure_retained_bytes(nested, x) == measure_retained_bytes(flat, x)


def test_buffers_are_not_activations():
    baseline = build_decoder()
    for block in baseline.blocks:
        block.register_buffer("table", torch.ones(4096, 32))
        block.mlp.register_forward_hook(lambda _, __, y, table=block.table: y * table[0])
    model = apply_selective_checkpointing(baseline, POLICIES["auto"])
    assert (
        max(measure_retained_bytes(model, generate_tokens()) for _ in range(2))
        <= measure_retained_bytes(build_decoder(), generate_tokens()) / 2
    )


def test_autocast_retains_no_low_precision_weights():
    retained = []
    for layers in (2, 3):
        with torch.autocast("cpu", torch.bfloat16):
            retained.append(
                measure_retained_bytes(
                    copy_with_checkpointing(build_decoder(layers), POLICIES["all"]),
                    generate_tokens(),
                )
            )
    assert retained[1] - retained[0] == 2 * 16 * 32 * 4  # one more block's input


def test_auto_plans_again_for_another_shape():
    limit = measure_retained_bytes(build_decoder(), generate_tokens())
    model = copy_with_checkpointing(
        build_decoder(), SelectiveCheckpointConfig("auto", budget_bytes=limit)
    )
    retained = [measure_retained_bytes(model, generate_tokens(batch)) for batch in (2, 6, 6, 2)]
    assert max(retained) == retained[-1] == limit


def test_infeasible_budget_error_reports_the_minimum():
    def build_auto_model(**budget):
        return copy_with_checkpointing(build_decoder(), SelectiveCheckpointConfig("auto", **budget))

    with pytest.raises(ValueError, match="cannot be met") as error:
        build_auto_model(budget=0.01)(generate_tokens())
    min_bytes, fraction = re.search(
        r"budget_bytes=([\d_]+), or budget=([\d.]+)", str(error.value)
    ).groups()
    assert int(min_bytes) == measure_retained_bytes(
        copy_with_checkpointing(build_decoder(), POLICIES["all"]), generate_tokens()
    )
    for model in (
        build_auto_model(budget_bytes=int(min_bytes)),
        build_auto_model(budget=float(fraction)),
    ):
        assert [measure_retained_bytes(model, generate_tokens()) for _ in range(2)] == [
            int(min_bytes)
        ] * 2
    with pytest.raises(ValueError, match="cannot be met"):
        build_auto_model(budget_bytes=int(min_bytes) - 1)(generate_tokens())


def test_block_that_runs_twice_counts_twice_in_the_budget():
    baseline = build_decoder()
    baseline.blocks = nn.ModuleList(2 * list(baseline.blocks))
    model = copy_with_checkpointing(baseline, SelectiveCheckpointConfig("auto", budget=0.3))
    model(generate_tokens())
    assert (
        0.27
        < measure_retained_bytes(model, generate_tokens())
        / measure_retained_bytes(baseline, generate_tokens())
        <= 0.3
    )


@pytest.mark.parametrize(
    ("options", "cached", "recomputed"),
    [
        ({"policy": "all"}, 0, 3),
        ({"policy": "heavy_ops", "max_recompute": 0.7}, 1, 2),
        ({"policy": "auto", "budget_bytes": 2 * 32 * 16 * 4}, 2, 1),
        ({"policy": "custom", "keep_ops": torch.ops.aten.mm}, 3, 0),
    ],
)
def test_single_calls_trade_cached_results_for_matmuls(options, cached, recomputed):
    layers = nn.Sequential(*(m for _ in range(3) for m in (nn.Linear(16, 16, False), nn.GELU())))
    x, checkpoint = torch.randn(32, 16), SelectiveCheckpoint(SelectiveCheckpointConfig(**options))
    with StorageTracker() as tracker:
        persistent = [tensor.detach() for tensor in (x, *layers.parameters())]
        loss = checkpoint(layers, x).sum()
        assert tracker.live - sum(t.nbytes for t in persistent) - loss.nbytes == cached * x.nbytes
    extra = count_step_flops(lambda x: checkpoint(layers, x), x) - count_step_flops(layers, x)
    assert extra == recomputed * 2 * 32 * 16 * 16


pairs = st.tuples(st.integers(0, 20), st.integers(0, 20))


@given(
    st.lists(st.lists(pairs, min_size=1, max_size=3), min_size=1, max_size=5), st.integers(0, 60)
)
def test_knapsack_solver_matches_brute_force(groups, slack):
    totals = [tuple(map(sum, zip(*selected, strict=True))) for selected in product(*groups)]
    limit = min(totals)[0] + slack
    point = select_fewest_flops(compute_pareto_front(groups), limit)
    selected = [group[index] for group, index in zip(groups, point.selections, strict=True)]
    assert sum(size for size, _ in selected) <= limit
    assert sum(flops for _, flops in selected) == min(f for size, f in totals if size <= limit)


def test_subsampled_pareto_front_keeps_both_ends():
    front = compute_pareto_front([(0, 2**i), (2**i, 0)] for i in range(16))
    assert len(front) <= MAX_FRONT_SIZE + 1
    assert (front[0][:2], front[-1][:2]) == ((0, 2**16 - 1), (2**16 - 1, 0))


def test_fused_attention_flops_match_the_math_backend():
    query = torch.randn(2, 4, 8, 16, requires_grad=True)
    key, value = torch.randn(2, 2, 2, 12, 16, requires_grad=True)

    def count_flops(counter, backend):
        with sdpa_kernel(backend), counter:
            output = F.scaled_dot_product_attention(query, key, value, enable_gqa=True)
            forward = counter.get_total_flops()
            torch.autograd.grad(output.sum(), (query, key, value))
        return forward, counter.get_total_flops() - forward

    forward, backward = count_flops(FlopCounterMode(display=False), SDPBackend.MATH)
    recomputed_scores = forward // 2
    assert count_flops(flop_counter(), SDPBackend.FLASH_ATTENTION) == (
        forward,
        backward + recomputed_scores,
    )
