"""The communication probe: bytes sent per step, by collective and between nodes."""

from collections import Counter
from dataclasses import dataclass

from nexus.training._utils.process_group import all_gather_objects
from nexus_bench.harness.job import Job
from nexus_bench.harness.probes.collectives import CollectiveCounter
from nexus_bench.harness.probes.compilation import force_eager
from nexus_bench.harness.training import TrainingFactory, TrainingRun
from nexus_bench.records.record import Communication, Traffic
from nexus_bench.spec.settings import Settings


@dataclass(frozen=True)
class RankTraffic:
    node: int
    cross_node_bytes: int
    by_collective: dict[str, Traffic]

    @property
    def sent_bytes(self) -> int:
        return sum(traffic.bytes for traffic in self.by_collective.values())


def measure_communication(job: Job, build: TrainingFactory) -> tuple[TrainingRun, Communication]:
    training = build()
    with force_eager(job):
        training.warm_up()
        counter = training.retry_on_overflow(lambda: _count_collectives(training))
    return training, aggregate_traffic(
        all_gather_objects(compute_rank_traffic(counter, training.rank, job.settings))
    )


def compute_rank_traffic(counter: CollectiveCounter, rank: int, settings: Settings) -> RankTraffic:
    """Return the mean traffic per step of `rank`, over the period that `counter` recorded."""
    ranks_per_node, steps = settings.parallelism.ranks_per_node or settings.ranks, settings.period
    node, transfers = rank // ranks_per_node, counter.list_transfers(rank)
    by_collective = {
        kind: Traffic(
            bytes=round(sum(size for k, _, size in transfers if k == kind) / steps),
            calls=calls / steps,
        )
        for kind, calls in counter.calls.items()
    }
    cross_node_bytes = sum(
        size for _, receiver, size in transfers if receiver // ranks_per_node != node
    )
    return RankTraffic(node, round(cross_node_bytes / steps), by_collective)


def aggregate_traffic(rank_traffic: list[RankTraffic]) -> Communication:
    """Return the traffic of the rank, and of the node, that sends the most."""
    busiest = max(rank_traffic, key=lambda rank: rank.sent_bytes)
    bytes_by_node: Counter[int] = Counter()
    for rank in rank_traffic:
        bytes_by_node[rank.node] += rank.cross_node_bytes
    return Communication(
        comm_bytes=busiest.sent_bytes,
        cross_node_bytes=max(bytes_by_node.values()),
        by_collective=busiest.by_collective,
    )


def _count_collectives(training: TrainingRun) -> CollectiveCounter:
    with CollectiveCounter() as counter:
        training.run_period()
    return counter
