"""Arranges the results of many commits as one series for each cell and metric."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Final, Literal, NamedTuple

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.comparability import find_loss_mismatch
from nexus_bench.analysis.contention import describe_cpu_contention
from nexus_bench.analysis.intervals import Estimate
from nexus_bench.analysis.paired_times import pair_step_times
from nexus_bench.analysis.regression.cell_matching import match_cells
from nexus_bench.analysis.regression.checks import collect_gated_counts
from nexus_bench.analysis.study import Study

HAS_FAILURE: Final = "has_failure"  # 1 if a run of the cell failed, diverged or was skipped

Outcome = Literal["passed", "worse", "undecided"]  # of the last commit against the first


class Measurement(NamedTuple):
    """The results of one commit, and of the reference commit's runs that were interleaved."""

    study: Study
    reference: Study
    attempt_count: int  # how often its timed runs were done

    @property
    def is_contended(self) -> bool:
        """Whether CPU contention made a step time of either commit unusable."""
        cells = (*self.study.cells, *self.reference.cells)
        return any(describe_cpu_contention(cell.timings.values()) for cell in cells)

    @property
    def is_complete(self) -> bool:
        """Whether no run crashed, and contention left every step time usable."""
        failures = (failure for cell in self.study.cells for failure in cell.failures)
        return not (self.is_contended or any(failure.is_unfinished for failure in failures))


class Point(NamedTuple):
    """The value of one metric at one commit."""

    position: int  # the commit's index in the range
    samples: Mapping[Any, float]  # by seed or by round; an exact count has one
    scale: int = 0  # only points with the same scale are comparable


@dataclass(frozen=True, eq=False)
class Series:
    cell: str
    metric: str
    points: list[Point]  # oldest first

    def estimate_value(self, point: Point) -> Estimate:
        if self.metric in ("step_s", "val_loss"):
            return Estimate.from_samples(point.samples.values())
        return Estimate(point.samples[0])


class Change(NamedTuple):
    """A change by the commits from position `before` + 1 to `after`."""

    before: int
    after: int
    ratio: Estimate | None  # None if the earlier value is 0
    is_regression: bool
    is_gradual: bool = False


class Trend(NamedTuple):
    """The conclusions about one series."""

    series: Series
    changes: list[Change]
    outcome: Outcome


def collect_series(
    measurements: Mapping[int, Measurement], reference_times: Mapping[str, float]
) -> list[Series]:
    """Return every series that is not 0 throughout.

    Args:
        measurements: The results by the commit's position.
        reference_times: The step time of each cell of the reference commit, which converts ratios
            to seconds.
    """
    times = {
        cell: samples
        for measurement in measurements.values()
        for cell, samples in _normalize_step_times(measurement, reference_times)
    }
    series = []
    for cells in _track_cells(measurements):
        points: dict[str, list[Point]] = defaultdict(list)
        cell_by_scale: dict[int, CellResults] = {}
        has_status_changed = len({bool(cell.failures) for cell in cells.values()}) > 1
        for position, cell in cells.items():
            if cell in times:
                points["step_s"].append(Point(position, times[cell]))
            if cell.losses:
                scales = (s for s, c in cell_by_scale.items() if not find_loss_mismatch(c, cell))
                scale = next(scales, len(cell_by_scale))
                cell_by_scale[scale] = cell
                points["val_loss"].append(Point(position, cell.losses, scale))
            counts = collect_gated_counts(cell)
            if has_status_changed:
                counts[HAS_FAILURE] = int(bool(cell.failures))
            for metric, count in counts.items():
                if count is not None:
                    points[metric].append(Point(position, {0: count}))
        series += [
            Series(cells[max(cells)].label, metric, values)
            for metric, values in points.items()
            if any(any(point.samples.values()) for point in values)
        ]
    return series


def _track_cells(measurements: Mapping[int, Measurement]) -> list[dict[int, CellResults]]:
    """Return each cell's results by position."""
    tracks: dict[CellResults, dict[int, CellResults]] = {}  # by the newest results
    for position, measurement in sorted(measurements.items()):
        previous = _match_by_settings_or_label(measurement.study.cells, list(tracks))
        for cell in measurement.study.cells:
            tracks[cell] = tracks.pop(previous[cell]) if cell in previous else {}
            tracks[cell][position] = cell
    return list(tracks.values())


def _match_by_settings_or_label(
    cells: list[CellResults], others: list[CellResults]
) -> dict[CellResults, CellResults]:
    """Match as the gate does, and then by label, so that an edited setting shows as a change."""
    matches = match_cells(cells, others)
    unmatched = {other.label: other for other in others if other not in matches.values()}
    return {cell: unmatched[cell.label] for cell in cells if cell.label in unmatched} | matches


def _normalize_step_times(
    measurement: Measurement, reference_times: Mapping[str, float]
) -> Iterator[tuple[CellResults, dict[Any, float]]]:
    """Yield each timed cell, with its step times corrected for the machine's speed by round."""
    references = [cell for cell in measurement.reference.cells if cell.timings]
    matches = _match_by_settings_or_label(measurement.study.cells, references)
    for cell in measurement.study.cells if references else ():
        reference = matches.get(cell, references[0])  # any cell shows the machine's speed
        invocations = defaultdict(list)
        for key in cell.timings:
            if key in reference.timings:
                invocations[key[0]].append(key)
        samples: dict[Any, float] = {}
        for keys in invocations.values():
            sides = [{key: side.timings[key] for key in keys} for side in (reference, cell)]
            if not any(describe_cpu_contention(side.values()) for side in sides):
                paired, own = pair_step_times(*sides)
                samples |= {k: reference_times[reference.label] * own[k] / paired[k] for k in keys}
        if samples:
            yield cell, samples
