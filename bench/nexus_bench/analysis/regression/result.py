"""The result of the regression gate, and its exit code."""

from dataclasses import dataclass
from typing import Final

from nexus_bench.analysis.cell import CellResults, RunFailure
from nexus_bench.analysis.intervals import Estimate
from nexus_bench.analysis.settings import serialize_settings
from nexus_bench.analysis.study import Study
from nexus_bench.errors import ExitCode
from nexus_bench.records.criteria import GateThresholds

# Check subjects that are not metrics, and a check name that is not a cell's label.
STATUS: Final = "status"
COLLECTIVE_CALLS: Final = "collective_calls"
VERDICT: Final = "verdict"
WHOLE_CELL: Final = "whole cell"
ALL_CELLS: Final = "mean over cells"


@dataclass(frozen=True)
class GateCheck:
    """One comparison of NEW with BASE. It passed if `failure` and `undecided` are empty."""

    name: str  # a cell's label or a claim's id
    subject: str
    failure: str = ""  # why it failed
    base: Estimate | None = None
    new: Estimate | None = None
    ratio: Estimate | None = None
    undecided: str = ""  # why it neither passed nor failed


@dataclass(frozen=True)
class UngatedItem:
    """A cell, metric or claim that was not checked, because BASE has no reference value."""

    name: str
    subject: str
    reason: str


@dataclass(frozen=True)
class GateResult:
    """All checks of one study, NEW, against another, BASE."""

    base: Study
    new: Study
    gate: GateThresholds
    matched_cells: dict[CellResults, CellResults]  # the cells that ran in BASE and are in NEW
    checks: list[GateCheck]
    ungated: list[UngatedItem]

    @property
    def failures(self) -> list[GateCheck]:
        return [check for check in self.checks if check.failure]

    @property
    def undecided(self) -> list[GateCheck]:
        return [check for check in self.checks if check.undecided]

    @property
    def needs_more_rounds(self) -> bool:
        """Whether nothing failed, and the noise of a step time left its check undecided."""
        is_noisy = any(check.subject == "step_s" and check.ratio for check in self.undecided)
        return is_noisy and not self.failures

    @property
    def unfinished_base_runs(self) -> dict[CellResults, RunFailure]:
        """The most severe unfinished run of each cell in BASE that has one."""
        worst = {
            cell: next((failure for failure in cell.failures if failure.is_unfinished), None)
            for cell in self.base.cells
        }
        return {cell: failure for cell, failure in worst.items() if failure}

    @property
    def changed_inputs(self) -> list[str]:
        """The names of the recorded dependencies and the settings that differ between the sides."""
        names = set()
        for base, new in self.matched_cells.items():
            before, after = _collect_dependencies(base), _collect_dependencies(new)
            # Another version may record other dependencies, or none.
            names |= {name for name in before.keys() & after if before[name] != after[name]}
        base_settings, new_settings = (
            {serialize_settings(cell.settings) for cell in side.cells}
            for side in (self.base, self.new)
        )
        return sorted(names) + ["settings"] * (base_settings != new_settings)

    @property
    def exit_code(self) -> ExitCode:
        if self.failures and self.matched_cells:
            return ExitCode.GATE_FAILED
        # A single process always communicates 0 bytes, so comparing 0 with 0 tests nothing.
        has_comparison = any(
            c.base and c.new and (c.base.value or c.new.value) for c in self.checks
        )
        is_decided = has_comparison and not self.unfinished_base_runs and not self.undecided
        return ExitCode.DONE if is_decided else ExitCode.NOT_MEASURED


def _collect_dependencies(cell: CellResults) -> dict[str, str]:
    digests: dict[str, str] = {}
    for provenance in (record.provenance for record in cell.records):
        digests |= {"source": provenance.source, "data": provenance.data}
        digests |= provenance.dependencies | provenance.runtime_dependencies
    return digests
