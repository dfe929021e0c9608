"""The cases of a GPU benchmark, and the comparisons that their measurements yield."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from peers.gpu.processes import Contender, Measurement, Outputs
from publish.comparisons import BenchmarkComparison

Results = Mapping[str, Measurement | str]  # by contender; a string says why it has no measurement


@dataclass(frozen=True)
class Row:
    """Compares the contender `ours` with each of `peers`. The target is against the best one."""

    what: str
    ours: str
    peers: tuple[str, ...]
    at_least: float | None = None
    metric: str = "seconds"  # a field of `Measurement`
    cause: str | None = None  # of a known miss


@dataclass(frozen=True)
class Case:
    """Contenders that do the same work."""

    size: str
    contenders: dict[str, Contender]  # in the order in which they start
    reference: str  # the contender whose outputs the others must reproduce
    tolerances: dict[str, float]  # the largest relative L2 error of each output
    rows: list[Row]
    gigabytes: float  # the GPU memory that one contender needs

    def compute_errors(self, outputs: Outputs, expected: Outputs) -> dict[str, float]:
        return {
            name: math.dist(outputs[name], expected[name]) / (math.hypot(*expected[name]) or 1e-30)
            for name in (self.tolerances if outputs else ())  # a memory copy has no outputs
        }

    def find_failure(self, name: str, results: Results) -> str | None:
        """Return why the contender `name` has no valid measurement, if it has none."""
        result, reference = results.get(name, "it did not run"), results.get(self.reference)
        if isinstance(result, str):
            return f"{name}: {result}"
        if not isinstance(reference, Measurement):
            return f"{name}: its results are unchecked, because {self.reference} has none"
        for output, error in self.compute_errors(result.outputs, reference.outputs).items():
            if not error <= self.tolerances[output]:
                return f"{name}: its {output} differs from {self.reference}'s by {error:.2%}"
        return None

    def build_comparisons(self, results: Results) -> Iterator[BenchmarkComparison]:
        for row in self.rows:
            if row.at_least is not None:
                yield self._compare_with_best(row, row.peers, row.at_least, results)
            if row.at_least is None or len(row.peers) > 1:
                yield from (self._compare_with_best(row, (p,), None, results) for p in row.peers)

    def _compare_with_best(
        self, row: Row, peers: tuple[str, ...], at_least: float | None, results: Results
    ) -> BenchmarkComparison:
        costs = {n: getattr(r, row.metric) for n, r in results.items() if not isinstance(r, str)}
        best = min(peers, key=lambda name: costs.get(name, math.inf))
        ours, theirs = costs.get(row.ours), costs.get(best)
        package = theirs and self.contenders[best].package
        failures = filter(None, (self.find_failure(name, results) for name in (row.ours, *peers)))
        return BenchmarkComparison(
            what=row.what,
            size=self.size,
            unit="s" if row.metric == "seconds" else "bytes",
            ours=ours,
            peer=best if len(peers) == 1 else f"the best of {len(peers)}: {best}",
            package=f"{package} {results[best].version}" if package else None,
            theirs=theirs,
            ratio=theirs / ours if ours and theirs else None,
            at_least=at_least,
            cause=None if at_least is None else row.cause,
            failure="; ".join(failures) or None,
        )
