"""The result of `nexus-bench history`, and its exit code."""

from dataclasses import dataclass
from typing import NamedTuple

from nexus_bench.analysis.history.series import Measurement, Trend
from nexus_bench.errors import ExitCode
from nexus_bench.records.criteria import GateThresholds


class Commit(NamedTuple):
    id: str  # the full hash
    subject: str

    @property
    def short_id(self) -> str:
        return self.id[:10]


@dataclass(frozen=True)
class History:
    """The analysis of a range of commits. A position is an index into `commits`."""

    commits: list[Commit]  # oldest first
    measurements: dict[int, Measurement]  # by position; there is at least one
    gaps: dict[int, str]  # why the commit at each of these positions has no results
    trends: list[Trend]
    thresholds: GateThresholds
    reference: str  # the hash of the commit with which the timed runs were interleaved

    @property
    def worse_trends(self) -> list[Trend]:
        """The series whose value at the last commit is worse than their first."""
        current = (t for t in self.trends if t.series.points[-1].position == len(self.commits) - 1)
        return [trend for trend in current if trend.outcome == "worse"]

    def list_gap_ranges(self) -> list[range]:
        """Return the positions of each run of consecutive gaps that have the same reason."""
        ranges: list[range] = []
        for position, reason in sorted(self.gaps.items()):
            start = ranges.pop().start if self.gaps.get(position - 1) == reason else position
            ranges.append(range(start, position + 1))
        return ranges

    def list_undecided_reasons(self) -> list[str]:
        """Return the reasons why the last commit could not be fully compared with the first."""
        first, last = min(self.measurements), len(self.commits) - 1
        if last in self.gaps:
            return ["The last commit has no results."]
        if first == last:
            return ["Only one commit has results."]
        reasons = []
        if not all(self.measurements[position].is_complete for position in (first, last)):
            reasons.append("A run of the first or last commit failed, or waited for a CPU.")
        for series, _, outcome in self.trends:
            name = f"{series.metric} of {series.cell}"
            if series.points[-1].position < last:
                if series.points[0].position == first:
                    reasons.append(f"The last commit has no {name}.")
            elif series.points[0].scale != series.points[-1].scale:
                reasons.append(f"The validation data or the scorer changed for {name}.")
            elif outcome == "undecided" and len(series.points) > 1:
                replicates = "rounds" if series.metric == "step_s" else "seeds"
                # An edit of the matrix would not apply to the earlier commits.
                reasons.append(f"The {name} is too noisy: raise `{replicates}` with --set.")
        return reasons if reasons or self.trends else ["Every value is 0 or missing."]

    @property
    def exit_code(self) -> ExitCode:
        if self.worse_trends:
            return ExitCode.GATE_FAILED
        return ExitCode.NOT_MEASURED if self.list_undecided_reasons() else ExitCode.DONE
