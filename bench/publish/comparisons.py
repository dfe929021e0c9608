"""The format of benchmark results, which bench/peers writes and docs/speed.md is built from."""

from pathlib import Path
from typing import Final, Literal

from nexus_bench.records.io import write_atomically
from nexus_bench.records.record import RecordModel

GPU_PREFIX: Final = "gpu/"  # of the names of the tests in bench/peers/gpu


class BenchmarkComparison(RecordModel):
    """Nexus's cost compared with a peer's, or with a fixed limit if there is no `peer`."""

    what: str
    size: str
    unit: str  # "s" and "bytes" get a unit prefix; any other unit is printed unchanged
    ours: float | None = None  # None only with a `failure`
    peer: str | None = None
    package: str | None = None  # the peer's, with its version; None if the peer is our own code
    theirs: float | None = None
    ratio: float | None = None  # theirs / ours; the median over rounds if interleaved
    at_least: float | None = None  # the target for theirs / ours
    at_most: float | None = None  # the target for ours / theirs
    cause: str | None = None  # of a known miss
    failure: str | None = None  # which contenders have no valid measurement, and why

    @property
    def value(self) -> float | None:
        """The value that is compared with the target."""
        if self.ratio is None:
            return self.ours
        return self.ratio if self.at_most is None else 1 / self.ratio

    @property
    def target(self) -> float | None:
        return self.at_least if self.at_most is None else self.at_most

    def is_within(self, limit: float | None) -> bool:
        if limit is None:
            return True
        if self.failure or self.value is None:
            return False
        return self.value >= limit if self.at_most is None else self.value <= limit

    @property
    def is_met(self) -> bool:
        return self.is_within(self.target)

    def format_summary(self) -> str:
        text = f"{self.what}, {self.size}:"
        if self.ours is not None:
            text += f" {self.ours:.4g} {self.unit}"
        if self.ratio is not None:
            text += f" against {self.theirs:.4g} for {self.peer}, ratio {self.value:.3g}"
        if self.target is not None:
            text += f" ({'at least' if self.at_most is None else 'at most'} {self.target:.3g})"
        return f"{text} FAILED: {self.failure}" if self.failure else text


class Benchmark(RecordModel):
    """One test. Like a record, it holds no path, user name or host name."""

    comparisons: list[BenchmarkComparison]
    hardware: str
    cores: int
    versions: dict[str, str]
    commit: str | None = None
    is_tiny: bool | None = None  # a GPU benchmark's tiny form, whose figures mean nothing


class BenchmarkResults(RecordModel):
    format: Literal[1] = 1
    tests: dict[str, Benchmark] = {}  # by file and name, in the order of their first runs

    @classmethod
    def read(cls, path: Path) -> "BenchmarkResults":
        return cls.model_validate_json(path.read_bytes())

    def select_tests(self, *, on_gpu: bool) -> "BenchmarkResults":
        return BenchmarkResults(
            tests={k: v for k, v in self.tests.items() if k.startswith(GPU_PREFIX) == on_gpu}
        )

    def group_by_file(self) -> dict[str, "BenchmarkResults"]:
        """Return the results of each source file, by its path from bench/peers."""
        groups: dict[str, dict[str, Benchmark]] = {}
        for name, test in self.tests.items():
            groups.setdefault(name.partition("::")[0], {})[name] = test
        return {file: BenchmarkResults(tests=tests) for file, tests in sorted(groups.items())}

    def list_comparisons(self) -> list[BenchmarkComparison]:
        return [comparison for test in self.tests.values() for comparison in test.comparisons]

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, self.model_dump_json(indent=1, exclude_none=True).encode() + b"\n")
