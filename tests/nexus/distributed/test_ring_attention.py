"""Ring attention matches torch's attention on the full sequence, computed in float64."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

from nexus.training._utils.ring_communicator import RingCommunicator
from nexus.training.distributed import (
    ContextParallelAttention,
    gather_sequence,
    init_context_parallel_group,
    ring_attention,
    sequence_positions,
    shard_sequence,
)
from nexus.training.distributed._torch import run_attention_backward, run_attention_forward
from nexus.training.distributed.context_parallelism.sequence_sharding import (
    count_unpadded_tokens,
    get_sequence_shard,
    get_shard_length,
)
from tests.support.parallel_training import compute_relative_error


def make_inputs(length, heads=4, key_heads=2, dtype=torch.float32, device="cpu"):
    """Return the query, the key, the value and the gradient of the output."""
    generator = torch.Generator().manual_seed(length)
    counts = heads, key_heads, key_heads, heads
    return [torch.randn(2, n, length, 8, generator=generator).to(device, dtype) for n in counts]


def run_forward_backward(attend, query, key, value, grad):
    inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
    out = attend(*inputs)
    return [out, *torch.autograd.grad(out, inputs, grad)]


def compute_reference(tensors, causal, scale=None):
    options = {"is_causal": causal, "scale": scale, "enable_gqa": True}
    with sdpa_kernel(SDPBackend.MATH):
        return run_forward_backward(
            lambda *inputs: F.scaled_dot_product_attention(*inputs, **options),
            *(tensor.double() for tensor in tensors),
        )


def measure_errors(tensors, causal, scale=None):
    group, length = dist.group.WORLD, tensors[0].shape[2]
    options = {"is_causal": causal, "scale": scale, "length": length}
    shards = [shard_sequence(tensor, group, dim=2) for tensor in tensors]
    actual = run_forward_backward(
        lambda *inputs: ring_attention(*inputs, group, **options), *shards
    )
    return [
        compute_relative_error(
            gather_sequence(actual_tensor, group, 2, length).double(), expected_tensor
        )
        for actual_tensor, expected_tensor in zip(
            actual, compute_reference(tensors, causal, scale), strict=True
        )
    ]


def _measure_max_error_over_shapes(causal):
    shapes = [(24, 4, 4), (23, 6, 3), (25, 4, 1), (2, 4, 2), (5, 2, 2), (70, 4, 2)]
    return max(max(measure_errors(make_inputs(*shape), causal, scale=0.5)) for shape in shapes)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("world_size", [1, 2, 3, 4])
def test_matches_reference_for_any_length_and_head_grouping(ranks, world_size, causal):
    assert max(ranks.run(world_size, _measure_max_error_over_shapes, causal)) < 1e-5


def _record_kernel_head_sizes():
    with patch(
        "nexus.training.distributed.context_parallelism.ring.run_attention_forward",
        wraps=run_attention_forward,
    ) as spy:
        max_error = max(
            measure_errors([tensor[..., :5] for tensor in make_inputs(12)], causal=True)
        )
    return max_error < 1e-5, {call.args[0].shape[-1] for call in spy.call_args_list}


def test_head_size_is_padded_to_kernel_alignment(ranks):
    assert ranks.run(2, _record_kernel_head_sizes) == [(True, {8})] * 2


def _measure_bf16_error_ratio(causal):
    tensors = make_inputs(256, dtype=torch.bfloat16)
    single_rank = run_forward_backward(
        lambda *inputs: F.scaled_dot_product_attention(*inputs, is_causal=causal, enable_gqa=True),
        *tensors,
    )
    single_rank_errors = map(
        compute_relative_error,
        [tensor.double() for tensor in single_rank],
        compute_reference(tensors, causal),
    )
    return max(
        error / baseline
        for error, baseline in zip(measure_errors(tensors, causal), single_rank_errors, strict=True)
    )


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("world_size", [2, 4, pytest.param(8, marks=pytest.mark.slow)])
def test_bf16_error_does_not_grow_with_world_size(ranks, world_size, causal):
    assert max(ranks.run(world_size, _measure_bf16_error_ratio, causal)) < 1.5


def _measure_error_with_extreme_scores(causal):
    query, key, value, grad = make_inputs(32)
    query[..., 0] = 10
    key[:, :, 4:8, 0], key[:, :, 20:24, 0] = 10, -10
    return max(measure_errors([query, key, value, grad], causal, scale=1.0))


@pytest.mark.parametrize("causal", [True, False])
def test_merge_is_stable_for_large_score_differences(ranks, causal):
    assert max(ranks.run(4, _measure_error_with_extreme_scores, causal)) < 1e-3


def _measure_peak_key_fraction():
    """Count the local keys, the block in use and the block being received."""
    group, received_sizes, pass_on = dist.group.WORLD, [], RingCommunicator._start_transfer
    query, key, value, _ = (shard_sequence(tensor, group, dim=2) for tensor in make_inputs(48))

    def record_transfer(ring, tensors, rows, hop):
        received_sizes.append(tensors[0].numel())
        return pass_on(ring, tensors, rows, hop)

    with patch.object(RingCommunicator, "_start_transfer", record_transfer):
        ring_attention(query, key, value, group)
    remote_count = min(group.size() - 1, 2) * max(received_sizes)
    return (key.numel() + remote_count) / (key.numel() * group.size())


@pytest.mark.parametrize("world_size", [2, 3, 4])
def test_no_rank_holds_all_keys(ranks, world_size):
    assert max(ranks.run(world_size, _measure_peak_key_fraction)) <= 0.75


def _record_event_order():
    events, shards = [], [shard_sequence(t, dist.group.WORLD, dim=2) for t in make_inputs(16)[:3]]

    def record_calls(name, function):
        return lambda *args: events.append(name) or function(*args)

    with (
        patch("torch.distributed.batch_isend_irecv", record_calls("send", dist.batch_isend_irecv)),
        patch(
            "nexus.training.distributed.context_parallelism.ring.run_attention_forward",
            record_calls("attend", run_attention_forward),
        ),
    ):
        ring_attention(*shards, dist.group.WORLD)
    return events


def test_transfer_starts_before_the_block_is_computed(ranks):
    assert ranks.run(4, _record_event_order) == [["send", "attend"] * 3 + ["attend"]] * 4


def _check_attention_module(causal):
    cp_group = init_context_parallel_group(cp_size=2)
    torch.manual_seed(0)
    attention = ContextParallelAttention(
        hidden_size=16, num_heads=4, cp_group=cp_group, causal=causal
    )
    x = torch.randn(3, 11, 16)
    out = attention(shard_sequence(x, cp_group), length=11)
    weights = shard_sequence(torch.ones(3, 11, 1), cp_group)
    (grad,) = torch.autograd.grad((out * weights).square().sum(), attention.k_proj.weight)
    dist.all_reduce(grad, group=cp_group)

    projections = attention.q_proj, attention.k_proj, attention.v_proj
    heads = (layer(x).unflatten(-1, (4, 4)).transpose(1, 2) for layer in projections)
    attended = F.scaled_dot_product_attention(*heads, is_causal=causal)
    expected = attention.o_proj(attended.transpose(1, 2).flatten(2))
    torch.testing.assert_close(gather_sequence(out, cp_group, length=11), expected)
    torch.testing.assert_close(
        grad, *torch.autograd.grad(expected.square().sum(), projections[1].weight)
    )
    return dist.get_process_group_ranks(cp_group), sequence_positions(8, cp_group).tolist()


@pytest.mark.parametrize("causal", [True, False])
def test_attention_module_matches_reference_in_two_groups(ranks, causal):
    groups, positions = zip(*ranks.run(4, _check_attention_module, causal), strict=True)
    assert groups == ([0, 1], [0, 1], [2, 3], [2, 3])
    assert positions == ([[0, 1, 6, 7]], [[2, 3, 4, 5]]) * 2


@given(st.integers(1, 200), st.integers(1, 9))
def test_every_token_is_on_one_rank_and_causal_work_is_equal(length, ranks):
    shards = [
        get_sequence_shard(torch.arange(length), rank, ranks, dim=0, fill=-1)
        for rank in range(ranks)
    ]
    unpadded = [
        shard[: count_unpadded_tokens(length, rank, ranks)] for rank, shard in enumerate(shards)
    ]
    assert {len(shard) for shard in shards} == {get_shard_length(length, ranks)}
    assert sorted(torch.cat(unpadded).tolist()) == list(range(length))
    assert (torch.cat(shards) >= 0).sum() == length
    if length % (2 * ranks) == 0:
        assert len({shard.sum().item() for shard in shards}) == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)])
def test_fused_kernels_match_reference(device, causal, dtype, tolerance):
    *inputs, grad = tensors = make_inputs(45, dtype=dtype, device=device)
    out, lse = run_attention_forward(*inputs, causal, None)
    actual = out, *run_attention_backward(grad, inputs, out, lse, causal, None)
    for actual_tensor, expected_tensor in zip(
        actual, compute_reference(tensors, causal), strict=True
    ):
        assert compute_relative_error(actual_tensor.double(), expected_tensor) < tolerance
