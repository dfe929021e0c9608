"""Runs the memory and communication probes on fake tensors, which allocate and send nothing.

One process simulates one rank of a fake process group of any size. All ranks of a pipeline stage
run the same program, so one of them is traced and the traffic of the others is inferred.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch.distributed as dist

from nexus.training._utils.mesh import CannotSplitError
from nexus.training.mixed_precision.conversion import NoConvertibleLayerError
from nexus_bench.harness._torch import UntraceableError, init_fake_process_group, use_fake_tensors
from nexus_bench.harness.codegen import generate_script
from nexus_bench.harness.estimation.fake_cuda import ALLOCATOR_BLOCK_BYTES, emulate_cuda_memory
from nexus_bench.harness.estimation.patches import (
    patch_attention_masks,
    patch_ring_steps,
)
from nexus_bench.harness.job import Heartbeat, Job
from nexus_bench.harness.probes.collectives import CollectiveCounter
from nexus_bench.harness.probes.communication import (
    RankTraffic,
    aggregate_traffic,
    compute_rank_traffic,
)
from nexus_bench.harness.probes.flops import FlopCounter
from nexus_bench.harness.probes.memory import MemoryReadings
from nexus_bench.harness.probes.memory_tracker import StorageTracker
from nexus_bench.harness.training import TrainingRun, build_recipe
from nexus_bench.records.record import Memory, Outcome
from nexus_bench.spec.settings import Settings
from nexus_bench.techniques.loader import LoaderSpec
from nexus_bench.techniques.precision import Fp32Spec
from nexus_bench.workloads.data.types import Corpus, PlaceholderCorpus

MAX_COUNTED_RANKS = 64  # per stage, or one node's ranks if more; the other nodes are symmetric


@dataclass(frozen=True)
class _RankTrace:
    memory: Memory
    counter: CollectiveCounter
    parameters: int
    code_path: dict[str, str]


def estimate_job(job: Job, corpus: Corpus, heartbeat: Heartbeat) -> Outcome:
    if corpus.get_skip_reason(job.settings.seq_len):
        corpus = PlaceholderCorpus(corpus.vocab_size)
    traces, traffic = [], []
    try:
        for trace, stage_traffic in _trace_stages(job, corpus, heartbeat):
            traces.append(trace)
            traffic += stage_traffic
    except (CannotSplitError, NoConvertibleLayerError) as error:
        return Outcome(status="skipped", basis="estimated", reason=str(error))
    except UntraceableError as error:
        return Outcome(status="skipped", basis="estimated", reason=f"cannot be estimated: {error}")
    return Outcome(
        basis="estimated",
        code_path={"estimate": _describe_estimate(job.settings)}
        | traces[0].code_path
        | traces[-1].code_path,
        code=generate_script(job, build_recipe(job.settings)),
        parameters=traces[0].parameters,
        memory=max((trace.memory for trace in traces), key=lambda memory: memory.peak_bytes),
        communication=aggregate_traffic(traffic),
    )


def _trace_stages(
    job: Job, corpus: Corpus, heartbeat: Heartbeat
) -> Iterator[tuple[_RankTrace, list[RankTraffic]]]:
    """Yield each trace, with the traffic of the ranks that it represents."""
    settings = job.settings
    ranks_per_stage = settings.ranks // settings.parallelism.degrees.pp
    per_node = settings.parallelism.ranks_per_node
    for first_rank in range(0, settings.ranks, ranks_per_stage):
        trace = _trace_rank(job, corpus, first_rank, heartbeat)
        if trace.counter.is_symmetric:
            ranks = range(
                first_rank, first_rank + min(ranks_per_stage, max(MAX_COUNTED_RANKS, per_node or 0))
            )
            yield trace, [compute_rank_traffic(trace.counter, rank, settings) for rank in ranks]
            continue
        # The ranks own different parameters, as with Muon. The first rank owns the most.
        for rank in range(first_rank, first_rank + min(ranks_per_stage, per_node or 1)):
            rank_trace = trace if rank == first_rank else _trace_rank(job, corpus, rank, heartbeat)
            yield rank_trace, [compute_rank_traffic(rank_trace.counter, rank, settings)]


def _trace_rank(job: Job, corpus: Corpus, rank: int, heartbeat: Heartbeat) -> _RankTrace:
    on_gpu = job.settings.device != "cpu"
    traceable_job = replace(job, settings=_make_traceable(job.settings))
    counter, flop_counter = CollectiveCounter(), FlopCounter()
    with (
        _simulate_rank(rank, job.settings),
        StorageTracker(ALLOCATOR_BLOCK_BYTES if on_gpu else 1) as meter,
    ):
        training = TrainingRun(traceable_job, corpus, heartbeat)
        first_batch = next(training.batches)
        with (
            patch_ring_steps(counter, flop_counter),
            patch_attention_masks(first_batch),
        ):
            training.run_step(first_batch)  # creates the optimizer state
            del first_batch
            with counter, flop_counter:
                readings = MemoryReadings(meter, training)
        memory = readings.to_record(flop_counter.flops // training.period, "fake tensors")
        return _RankTrace(
            memory,
            counter,
            training.parameter_count,
            training.describe_unconverted_weights() | training.describe_loss_path(),
        )


@contextmanager
def _simulate_rank(rank: int, settings: Settings) -> Iterator[None]:
    with ExitStack() as stack:
        if settings.parallelism.get_recipe_arguments():
            init_fake_process_group(rank, settings.ranks)
            stack.callback(dist.destroy_process_group)
        if settings.device != "cpu":
            stack.enter_context(emulate_cuda_memory())
        stack.enter_context(use_fake_tensors())
        yield


def _make_traceable(settings: Settings) -> Settings:
    """Remove the settings that affect only speed. tf32 stores the same tensors as fp32."""
    precision = Fp32Spec() if settings.precision.name == "tf32" else settings.precision
    return settings.replace(device="cpu", compile=None, loader=LoaderSpec(), precision=precision)


def _describe_estimate(settings: Settings) -> str:
    if settings.compiles:
        return "of eager execution; compiled, this cell will hold other activations"
    return "of eager execution"
