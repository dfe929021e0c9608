"""The communication probe against closed-form byte counts and the kernel's network counters."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from nexus_bench.harness.probes.collectives import CollectiveCounter
from tests.support.cli import read_csv, run_in_namespace
from tests.support.jobs import (
    SMALL_PARAMETER_COUNT,
    create_small_job,
    estimate_in_process,
    measure_on_ranks,
)

MODEL_BYTES = 4 * SMALL_PARAMETER_COUNT
BLOCK_BYTES = MODEL_BYTES - 4 * (2 * 256 * 32 + 32)
TOKEN_COUNT_BYTES = 8  # one int64 is summed over the ranks


def measure_traffic(ranks, **settings):
    return measure_on_ranks(ranks, create_small_job("communication", **settings)).communication


def test_one_process_sends_nothing(ranks):
    assert measure_traffic(ranks).comm_bytes == 0


@pytest.mark.parametrize(("no_sync", "exchanges"), [(True, 1), (False, 3)])
def test_ddp_exchanges_gradients_once_with_no_sync(ranks, no_sync, exchanges):
    traffic = measure_traffic(
        ranks, parallelism=f"{{name: ddp, no_sync: {no_sync}}}", accumulation=3
    )
    assert (traffic.comm_bytes, traffic.cross_node_bytes) == (
        exchanges * MODEL_BYTES + TOKEN_COUNT_BYTES,
        0,
    )


@pytest.mark.parametrize(
    ("strategy", "precision", "gathered"),
    [
        ("full", "fp32", MODEL_BYTES + BLOCK_BYTES),
        ("full", "bf16", (MODEL_BYTES + BLOCK_BYTES) / 2),
        ("shard_grad_op", "fp32", MODEL_BYTES),
    ],
)
def test_fsdp2_bytes_by_collective(ranks, strategy, precision, gathered):
    parallelism = f"{{name: fsdp2, sharding_strategy: {strategy}}}"
    traffic = measure_traffic(ranks, parallelism=parallelism, precision=precision).by_collective
    assert traffic["all_gather"].bytes == gathered / 2
    assert (traffic["reduce_scatter"].bytes, traffic["reduce_scatter"].calls) == (
        MODEL_BYTES / 2,
        3,
    )


@pytest.mark.parametrize("name", ["ddp", "fsdp2"])
def test_one_ring_link_crosses_nodes_on_real_and_fake_ranks(ranks, name):
    job = create_small_job(
        "communication", parallelism=f"{{name: {name}, ranks: 4, ranks_per_node: 2}}"
    )
    real = measure_on_ranks(ranks, job).communication
    assert real.cross_node_bytes == real.comm_bytes >= 1.5 * MODEL_BYTES
    assert estimate_in_process(job).communication == real


def _count_each_collective():
    rank, tensor = dist.get_rank(), torch.ones(30)  # 120 bytes
    subgroup = dist.new_group([0, 2])
    calls = {
        "all_reduce": lambda: dist.all_reduce(tensor),
        "functional": lambda: functional.all_reduce(tensor, "sum", dist.group.WORLD).wait(),
        "all_gather": lambda: dist.all_gather([torch.ones(30) for _ in range(3)], tensor),
        "broadcast": lambda: dist.broadcast(tensor, 1),
        "gather": lambda: dist.gather(tensor, None if rank else [torch.ones(30)] * 3),
        "all_to_all": lambda: dist.all_to_all_single(
            torch.ones(3 * [5, 10, 15][rank]), tensor, [[5, 10, 15][rank]] * 3, [5, 10, 15]
        ),
        "send": lambda: (
            (dist.send, dist.barrier, dist.recv)[rank](tensor, 2 - rank) if rank != 1 else None
        ),
        "subgroup": lambda: dist.all_reduce(tensor, group=subgroup) if rank != 1 else None,
        "barrier": dist.barrier,
    }
    traffic = {}
    for name, call in calls.items():
        with CollectiveCounter() as counter:
            call()
        traffic[name] = {receiver: size for _, receiver, size in counter.transfers}
    return traffic


def test_each_collective_is_counted_by_receiver(ranks):
    traffic = ranks.run(3, _count_each_collective)
    assert {name: [rank[name] for rank in traffic] for name in traffic[0]} == {
        "all_reduce": [{1: 160}, {2: 160}, {0: 160}],
        "functional": [{1: 160}, {2: 160}, {0: 160}],
        "all_gather": [{1: 240}, {2: 240}, {0: 240}],
        "broadcast": [{}, {2: 120}, {0: 120}],
        "gather": [{}, {0: 120}, {0: 120}],
        "all_to_all": [{1: 40, 2: 60}, {0: 20, 2: 60}, {0: 20, 1: 40}],
        "send": [{2: 120}, {}, {}],
        "subgroup": [{2: 120}, {}, {0: 120}],
        "barrier": [{}, {}, {}],
    }


@pytest.mark.slow
def test_ddp_bytes_match_loopback_counters(tmp_path):
    """Runs in a network namespace that has only a loopback interface and no other traffic."""
    steps = 200  # enough to dominate start-up and the communication probe's four steps
    (tmp_path / "ddp.yaml").write_text(f"""
        base: {{parallelism: ddp, device: cpu, data: {{name: synthetic, validation_tokens: 8}},
               model: {{layers: 1}}, steps: {steps}, batch_size: 2, seq_len: 4}}
        measure: [communication, convergence]
        seeds: 1
    """)
    script = "python -m nexus_bench run ddp.yaml --out out && grep lo: /proc/net/dev"
    process = run_in_namespace(script, tmp_path)
    assert process.returncode == 0, process.stderr
    loopback_bytes = int(process.stdout.rpartition("lo:")[2].split()[0])
    (row,) = read_csv(tmp_path / "out/results.csv")
    assert float(row["comm_bytes"]) == pytest.approx(loopback_bytes / 2 / steps, rel=0.05)
