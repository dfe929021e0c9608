"""Selects and orders the timed runs that are missing.

A machine's speed drifts, so cells are interleaved in rounds. A ratio of step times is computed only
between two runs of the same round and invocation, so a missing run also repeats its paired cell. A
round that contention disturbed is repeated once. A later invocation ignores rounds that remained
unusable.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Final

from nexus_bench.analysis.contention import describe_contention, find_disturbed_rounds
from nexus_bench.harness.job import Job
from nexus_bench.records.record import Throughput
from nexus_bench.runner.store import RecordStore

MAX_ATTEMPTS: Final = 2  # of one round in one invocation


def list_missing_timed_jobs(
    rounds_by_label: dict[str, list[Job]],
    pairs: Iterable[tuple[str, str]],
    store: RecordStore,
    force_retiming: bool,
) -> list[Job]:
    """Return the timed jobs to run, in order.

    Args:
        rounds_by_label: Each cell's timed jobs, one per round.
        pairs: The (cell, baseline) labels whose step times are compared.
        store: The records so far.
        force_retiming: Whether to ignore the timed runs of earlier invocations.
    """
    cells_by_baseline = defaultdict(list)
    for cell, baseline in pairs:
        if cell != baseline and rounds_by_label.get(cell) and rounds_by_label.get(baseline):
            cells_by_baseline[baseline].append(cell)

    missing, retries = set[Job](), set[Job]()
    usable_invocations: dict[Job, set[str]] = defaultdict(set)
    for rounds in rounds_by_label.values():
        # A single round gives no confidence interval, so contention does not repeat it.
        is_checked = len(rounds) > 1
        for invocation, timings in _group_timings(rounds, store).items():
            if is_checked and invocation == store.invocation_id:
                retries.update(j for j in _list_disturbed_jobs(timings) if _can_retry(j, store))
            elif is_checked and describe_contention(timings.values()):
                continue
            for job in timings:
                usable_invocations[job].add(invocation)
        for job in rounds:
            record = store.get_latest_record(job)
            if (
                force_retiming
                or record is None
                or (record.throughput and record.sitting not in usable_invocations[job])
            ):
                missing.add(job)
    for baseline, cells in cells_by_baseline.items():
        for cell in cells:
            for pair in zip(rounds_by_label[cell], rounds_by_label[baseline], strict=False):
                paired = usable_invocations[pair[0]] & usable_invocations[pair[1]]
                if not paired and all(_can_be_timed(job, store) for job in pair):
                    missing.update(pair)

    ordered = []
    for round_index in range(max(map(len, rounds_by_label.values()), default=0)):
        # A baseline runs before its cells, so an interruption leaves no cell unpaired. Their
        # order alternates, so that no cell is always closest to the baseline in time.
        direction = -1 if round_index % 2 else 1
        groups = [[baseline, *cells[::direction]] for baseline, cells in cells_by_baseline.items()]
        labels = [label for group in groups for label in group] + list(rounds_by_label)
        ordered += [
            job for label in labels for job in rounds_by_label[label][round_index : round_index + 1]
        ]
    pending = {job for job in missing if _is_pending(job, store)} | retries
    return [job for job in dict.fromkeys(ordered) if job in pending]


def _group_timings(rounds: list[Job], store: RecordStore) -> dict[str, dict[Job, Throughput]]:
    """Return the last timing of each of `rounds`, by invocation."""
    timings: dict[str, dict[Job, Throughput]] = defaultdict(dict)
    for job in rounds:
        for record in store.get_timed_records(job):
            assert record.throughput is not None
            timings[record.sitting][job] = record.throughput
    return timings


def _list_disturbed_jobs(timings: dict[Job, Throughput]) -> list[Job]:
    """Omit the rounds in lockstep that were only slow. Repeating one would unpair its samples."""
    disturbed = find_disturbed_rounds(timings)
    return [job for job in disturbed if timings[job].is_contended or not timings[job].lockstep_span]


def _can_retry(job: Job, store: RecordStore) -> bool:
    attempt_count = sum(
        record.sitting == store.invocation_id for record in store.get_timed_records(job)
    )
    return attempt_count < MAX_ATTEMPTS and _can_be_timed(job, store)


def _can_be_timed(job: Job, store: RecordStore) -> bool:
    record = store.get_latest_record(job)
    return store.should_run(job) and (record is None or record.status == "ok")


def _is_pending(job: Job, store: RecordStore) -> bool:
    record = store.get_latest_record(job)
    return store.should_run(job) and (record is None or record.sitting != store.invocation_id)
