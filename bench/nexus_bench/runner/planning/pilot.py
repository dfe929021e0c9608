"""`--pilot`: sizes a confirmatory run from a pilot, with fresh seeds and enough replicates.

Adding seeds until a verdict appears inflates the false positive rate. The pilot therefore fixes
every sample size in advance, and none of its losses or step times enters the verdict.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from nexus_bench.analysis.cell import NOT_RUN, CellResults
from nexus_bench.analysis.claims import get_replicate_kind, plan_replicate_count
from nexus_bench.analysis.study import load_study
from nexus_bench.errors import InputError
from nexus_bench.records.io import read_records
from nexus_bench.records.metrics import METRICS
from nexus_bench.records.record import FAILURES, Record
from nexus_bench.spec.matrix import TUNING_SEED, Matrix


def resize_from_pilot(matrix: Matrix, directory: Path) -> Matrix:
    """Return `matrix` with fresh seeds, and the sample sizes that the pilot in `directory` implies.

    A cell gets the largest count that any of its claims needs, and at least the matrix's count.
    A claim about an exact count needs no replicates, so the pilot may omit it.
    """
    pilot = load_study([directory])
    pilot_claims = {claim.criterion.id: claim for claim in pilot.claims}
    if not matrix.claims:
        raise InputError("--pilot sets the seeds of a matrix's claims, and this one has none.")
    if any(map(_was_interrupted, pilot.cells)):
        raise InputError(f"{directory}: the pilot is unfinished. Run its command again first.")
    counts = {cell.label: {"seed": len(cell.seeds), "round": cell.rounds} for cell in matrix.cells}
    for claim in matrix.claims:
        if METRICS[claim.metric].is_exact:
            continue
        if claim.id not in pilot_claims:
            raise InputError(f'{directory}: the pilot did not try the claim "{claim.id}".')
        replicate, required_count = (
            get_replicate_kind(claim),
            plan_replicate_count(pilot_claims[claim.id]),
        )
        for label in (side for case in claim.cases for side in (case.cell, case.baseline)):
            counts[label][replicate] = max(counts[label][replicate], required_count)

    first_seed = max(pilot.manifests[0].seeds) + 1
    if first_seed + max(count["seed"] for count in counts.values()) > TUNING_SEED:
        raise InputError(f"{directory}: no fresh seeds follow {first_seed - 1}. Use lower seeds.")
    cells = [
        replace(
            cell, seeds=tuple(range(first_seed, first_seed + count["seed"])), rounds=count["round"]
        )
        for cell, count in zip(matrix.cells, counts.values(), strict=True)
    ]
    return replace(matrix, cells=cells)


def _was_interrupted(cell: CellResults) -> bool:
    """Return whether `cell` has missing runs that no failure explains."""
    has_failed = any(failure.status in FAILURES for failure in cell.failures)
    return not has_failed and any(failure.reason == NOT_RUN for failure in cell.failures)


def read_reusable_records(pilot: Path) -> Iterator[Record]:
    """Yield the pilot's byte counts and tuning trials, which are not replicates."""
    for *_, record in read_records(pilot).values():
        is_shared = record.probe in ("memory", "communication") or record.seed == TUNING_SEED
        if is_shared and record.status not in FAILURES:
            yield record
