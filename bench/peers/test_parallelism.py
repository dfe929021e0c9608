"""Two single-threaded ranks against one rank, and against torch's tensor parallelism.

Each ratio is the median over interleaved calls. Run it on an idle machine with two free cores.
"""

import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from nexus.training import Recipe, apply_recipe
from nexus.training._utils.device_profile import has_native_cpu_matmul
from nexus.training.distributed import (
    apply_tensor_parallel,
    build_mesh,
    ring_attention,
    shard_sequence,
)
from nexus.training.loop.objective import cross_entropy
from nexus_bench.workloads.decoder import Decoder
from tests.support.parallel_training import build_sgd, make_parallel_options
from tests.support.process_pool import ProcessPool

NOISE = {"cause": "the ratio is at its target, and noise decides the result", "tolerated": 1.6}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pool = ProcessPool(tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.close()


def time_interleaved(candidate, baseline, rounds):
    """Return the seconds that the slower rank takes for both calls, per round after a warm-up."""

    def time_call(call):
        dist.barrier()
        start = time.perf_counter()
        call()
        dist.barrier()
        return time.perf_counter() - start

    return [(time_call(candidate), time_call(baseline)) for _ in range(rounds + 1)][1:]


def restrict_to_rank_zero(call):
    return call if dist.get_rank() == 0 else lambda: None


def collect_timings(ranks, function, *arguments):
    """Return the timings of Nexus and those of the peer."""
    return zip(*ranks.run(2, function, *arguments)[0], strict=True)


def _time_attention(length, heads, key_heads, features, dtype, rounds):
    torch.manual_seed(0)
    counts, group = (heads, key_heads, key_heads, heads), dist.group.WORLD
    tensors = [torch.randn(1, count, length, features, dtype=dtype) for count in counts]
    shards = [shard_sequence(tensor, group, dim=2) for tensor in tensors]

    def run_forward_backward(attend, *tensors):
        inputs = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
        attend(*inputs).backward(tensors[3])

    ring = partial(ring_attention, group=group)
    full = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    return time_interleaved(
        partial(run_forward_backward, ring, *shards),
        restrict_to_rank_zero(partial(run_forward_backward, full, *tensors)),
        rounds,
    )


@pytest.mark.parametrize(
    "shape",
    [(8, 8, 64, torch.float32), (8, 2, 64, torch.bfloat16), (2, 1, 128, torch.float32)],
    ids=["fp32", "bf16-grouped", "one-key-head"],
)
def test_causal_ring_attention_over_8k_tokens(compare, ranks, shape):
    if shape[-1] == torch.bfloat16 and not has_native_cpu_matmul(torch.bfloat16):
        pytest.skip("without bf16 instructions, the rounds exceed the ranks' timeout")
    compare_ring_with_one_rank(compare, ranks, 8192, *shape, rounds=5, at_least=1.7, **NOISE)


@pytest.mark.parametrize(("length", "rounds"), [(1001, 21), (20_000, 1)])
def test_ring_attention_at_other_lengths(compare, ranks, length, rounds):
    compare_ring_with_one_rank(compare, ranks, length, 2, 2, 64, torch.float32, rounds, at_least=1)


def compare_ring_with_one_rank(
    compare, ranks, length, heads, key_heads, features, dtype, rounds, **goal
):
    times = collect_timings(
        ranks, _time_attention, length, heads, key_heads, features, dtype, rounds
    )
    format = "fp32" if dtype == torch.float32 else "bf16"
    size = f"{length:,} tokens, {heads} heads of {features} ({key_heads} for keys), {format}"
    peer = "fused attention on one rank"
    compare("Causal ring attention on two ranks", size, *times, peer, package="torch", **goal)


def format_size(width, rows, length):
    return f"4 layers of width {width}, {rows} x {length:,} tokens"


def build_model_and_batch(width, rows, length):
    torch.manual_seed(0)
    return Decoder(4, width, 4, 256, tied=False), tuple(torch.randint(256, (2, rows, length)))


def _time_step(kind, shape, rounds):
    (model, batch), (reference_model, _) = (
        build_model_and_batch(*shape),
        build_model_and_batch(*shape),
    )
    recipe = Recipe(build_sgd, max_grad_norm=1.0, **make_parallel_options(**{kind: 2}))
    candidate, baseline = (
        apply_recipe(model, recipe),
        apply_recipe(reference_model, Recipe(build_sgd, max_grad_norm=1.0)),
    )
    return time_interleaved(
        partial(candidate, batch), restrict_to_rank_zero(partial(baseline, batch)), rounds
    )


@pytest.mark.parametrize(
    ("kind", "shape"), [("cp", (128, 1, 4096)), ("tp", (512, 4, 256)), ("pp", (256, 16, 128))]
)
def test_training_step_against_one_rank(compare, ranks, kind, shape):
    times = collect_timings(ranks, _time_step, kind, shape, 3)
    compare(
        f"A step under {kind} on two ranks", format_size(*shape), *times, "one rank", at_least=1
    )


def _time_against_torch_styles(shape, rounds):
    (candidate, batch), (baseline, _) = build_model_and_batch(*shape), build_model_and_batch(*shape)
    mesh = build_mesh("cpu", tp=2)
    apply_tensor_parallel(candidate, mesh)
    columns = "attention.query", "attention.key", "attention.value", "mlp.gate", "mlp.up"
    plan = {f"blocks.*.{name}": ColwiseParallel() for name in columns}
    plan |= {f"blocks.*.{name}": RowwiseParallel() for name in ("attention.out", "mlp.down")}
    parallelize_module(baseline, mesh.tensor, plan)
    torch.testing.assert_close(cross_entropy(candidate, batch), cross_entropy(baseline, batch))

    def run_forward_backward(model):
        model.zero_grad()
        cross_entropy(model, batch).backward()

    return time_interleaved(
        partial(run_forward_backward, candidate), partial(run_forward_backward, baseline), rounds
    )


@pytest.mark.parametrize(("shape", "rounds"), [((64, 16, 64), 21), ((512, 4, 256), 3)])
def test_tensor_parallelism_against_torch_styles(compare, ranks, shape, rounds):
    times = collect_timings(ranks, _time_against_torch_styles, shape, rounds)
    title, peer = "Tensor parallelism, both passes", "ColwiseParallel and RowwiseParallel"
    compare(title, format_size(*shape), *times, peer, package="torch", at_least=1)
