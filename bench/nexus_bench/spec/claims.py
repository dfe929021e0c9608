"""The `claims` key: resolves catalog IDs and inline claims, and adds the cells that they need."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from pydantic import Field, PositiveFloat

from nexus_bench.errors import InputError, format_suggestion
from nexus_bench.records.criteria import Criterion, InputModel
from nexus_bench.records.metrics import METRICS
from nexus_bench.spec.builtin_matrices import CLAIM_CATALOG_DIRECTORY
from nexus_bench.spec.grid import Grid, build_settings
from nexus_bench.spec.labels import label_cells
from nexus_bench.spec.ladder import apply_rung, modify_setting, read_ladder
from nexus_bench.spec.run_length import read_level, scale_length, update_row
from nexus_bench.spec.selectors import CellIndex, CellRow, list_set_bits
from nexus_bench.spec.sweeps import (
    SettingValue,
    as_mapping,
)
from nexus_bench.spec.validation import match_name, validate_item
from nexus_bench.spec.yaml_parser import YamlItem, read_document
from nexus_bench.techniques import REGISTRIES

_LIST_KEYS = {"cases", "beside"}
_GROUP_KEYS = ("base", "ladder", "claims")  # a group evaluates claims with its own settings
_CELL_DESCRIPTION = "Settings to change, or the label of a cell in the matrix."


class CaseInput(InputModel):
    """One comparison between a cell and a baseline."""

    cell: dict[str, Any] | str | None = Field(None, description=_CELL_DESCRIPTION)
    baseline: dict[str, Any] | str | None = Field(None, description=_CELL_DESCRIPTION)
    figure: float | None = Field(None, description="The documented value, in the claim's unit.")
    length: PositiveFloat = Field(1.0, le=1000, description="A multiple of the cell's run length.")


class ClaimInput(CaseInput, Criterion):
    """A claim. With `cases`, its `cell`, `figure` and `length` are the defaults for each case."""

    cases: list[CaseInput] = Field([], description="Several comparisons that must all hold.")
    tuned: bool = Field(
        False, description="Whether the claim compares tuned cells. It enables `tune`."
    )


class ResolvedCase(NamedTuple):
    cell: int  # an index into the grid
    baseline: int
    figure: float | None
    rung: int | None = None  # an index into the claim's ladder


class ResolvedClaim(NamedTuple):
    definition: ClaimInput
    cases: list[ResolvedCase]


@cache
def load_claim_catalog() -> dict[str, YamlItem]:
    """Return the built-in claims, by ID."""
    documents = [
        read_document(path, path.name) for path in sorted(CLAIM_CATALOG_DIRECTORY.glob("*.yaml"))
    ]
    return {
        entry.value["id"].value: entry for document in documents for entry in document.as_list()
    }


def read_claims(
    claims: YamlItem, grid: Grid, template: Grid, ladder: list[YamlItem]
) -> list[ResolvedClaim]:
    """Resolve `claims`, and append the cells that they need to `grid`.

    Args:
        claims: The value of the `claims` key.
        grid: The matrix's cells, at every rung.
        template: The matrix's cells, before `ladder` is applied to them.
        ladder: The matrix's rungs. A group's own ladder replaces them for its claims.
    """
    entries: dict[str, _ClaimResolver] = {}
    for item, group in _flatten_groups(claims):
        entry = _ClaimResolver(item, group)
        if entries.setdefault(entry.definition.id, entry) is not entry:
            raise item.create_error(f'claim "{entry.definition.id}" is listed twice.')
    if not entries:
        return []
    cells = _CellResolver(grid, template if ladder else grid)
    # Added cells can lengthen labels, so claims that refer to a label are resolved last.
    ordered = sorted(entries.values(), key=lambda entry: entry.uses_labels)
    resolved = {entry: entry.resolve_cases(cells, ladder) for entry in ordered}
    return [ResolvedClaim(entry.definition, resolved[entry]) for entry in entries.values()]


def _flatten_groups(claims: YamlItem) -> Iterator[tuple[YamlItem, dict[str, YamlItem]]]:
    """Yield each claim with the keys of its group, which are empty if it is in no group."""
    for item in claims.as_list():
        if isinstance(item.value, dict) and item.value.keys() & _GROUP_KEYS:
            keys = item.require_keys("a group of claims", _GROUP_KEYS)
            if "claims" not in keys or len(keys) < 2:
                raise item.create_error(
                    "a group of claims needs both `claims` and a `base` or a `ladder`."
                )
            yield from ((member, keys) for member in keys["claims"].as_list())
        else:
            yield item, {}


class _ClaimResolver:
    """Validates one claim, and maps its cases to cells."""

    def __init__(self, reference: YamlItem, group: dict[str, YamlItem]) -> None:
        self._item, self._group = reference, group
        is_id = not isinstance(reference.value, dict)
        catalog = load_claim_catalog() if is_id else {}
        item = catalog[match_name(reference, "claim", catalog)] if is_id else reference
        keys = item.as_dict("a claim")
        keys = keys | {
            k: YamlItem(keys[k].as_list(), keys[k].location) for k in keys.keys() & _LIST_KEYS
        }
        self._case_defaults = {key: keys[key] for key in keys.keys() & CaseInput.model_fields}
        self._cases = keys["cases"].value if "cases" in keys else []
        for case in self._cases:
            validate_item(CaseInput, case, "a case")
        self.definition = validate_item(ClaimInput, YamlItem(keys, item.location), "a claim")

    @property
    def uses_labels(self) -> bool:
        cases = (self.definition, *self.definition.cases)
        return any(isinstance(side, str) for case in cases for side in (case.cell, case.baseline))

    def resolve_cases(self, cells: "_CellResolver", ladder: list[YamlItem]) -> list[ResolvedCase]:
        """Return the grid indices of each case: at each rung for a loss, else at the last rung."""
        group_base = self._apply_changes(cells.first_baseline, self._group.get("base"), cells)
        if "ladder" in self._group:
            ladder = read_ladder(self._group["ladder"], group_base)
        if not ladder:
            return self._resolve_rung(group_base, None, cells)
        rung_indices = range(len(ladder))
        resolved = []
        for index in rung_indices if self.definition.is_about_loss else rung_indices[-1:]:
            rung = ladder[index]
            for case in self._resolve_rung(apply_rung(group_base, rung), rung, cells):
                cells.assign_rung(case, index)
                resolved.append(
                    case._replace(rung=index if self.definition.is_about_loss else None)
                )
        return resolved

    def _resolve_rung(
        self, base: CellRow, rung: YamlItem | None, cells: "_CellResolver"
    ) -> list[ResolvedCase]:
        """A case's `baseline` modifies `base`, and its `cell` modifies that result."""
        claim_base = self._apply_changes(base, self._case_defaults.get("baseline"), cells, rung)
        resolved = []
        for case_keys in [case.as_dict("a case") for case in self._cases] or [{}]:
            keys = self._case_defaults | case_keys
            case = self._validate_case(
                validate_item(CaseInput, YamlItem(keys, self._item.location), "a case")
            )
            start = self._apply_changes(claim_base, case_keys.get("baseline"), cells, rung)
            row = self._apply_changes(start, keys.get("cell"), cells, rung)
            row = scale_length(row, case.length)
            if self.definition.unit == "GB":
                cell = cells.get_or_add_index(row, None, self._create_error)
                resolved.append(ResolvedCase(cell, cell, case.figure))
                continue
            baseline = cells.get_or_add_index(start, None, self._create_error)
            cell = cells.get_or_add_index(row, baseline, self._create_error)
            if cell == baseline and METRICS[self.definition.metric].needs_baseline:
                raise self._create_error("compares a cell with itself")
            resolved.append(ResolvedCase(cell, baseline, case.figure))
        return resolved

    def _validate_case(self, case: CaseInput) -> CaseInput:
        kind = self.definition.kind
        metrics = (self.definition.metric, *self.definition.beside)
        if self.definition.unit == "GB" and (
            kind == "better" or not all(METRICS[m].unit == "bytes" for m in metrics)
        ):
            raise self._create_error("in GB needs a `figure`, and metrics that are bytes")
        if not case.cell and METRICS[self.definition.metric].needs_baseline:
            raise self._create_error("needs a `cell`")
        if (kind == "better") != (case.figure is None):
            raise self._create_error(
                f"of kind `{kind}` {'takes no' if kind == 'better' else 'needs a'} `figure`"
            )
        return case

    def _apply_changes(
        self,
        start: CellRow,
        changes: YamlItem | None,
        cells: "_CellResolver",
        rung: YamlItem | None = None,
    ) -> CellRow:
        row = start
        if changes and changes.value is not None:
            row = cells.resolve_row(changes, start, rung)
        explicit_optimizer = (
            changes.value.get("optimizer") if changes and isinstance(changes.value, dict) else None
        )
        if not self.definition.tuned or (
            explicit_optimizer and "lr" in as_mapping(explicit_optimizer)
        ):
            return row
        # An `lr` inherited from the matrix would leave this cell untuned and bias the comparison.
        optimizer = row["optimizer"].value
        options = {k: v for k, v in optimizer.get_explicit_options().items() if k != "lr"}
        return row | {"optimizer": replace(row["optimizer"], value=type(optimizer)(**options))}

    def _create_error(self, cause: str) -> InputError:
        return self._item.create_error(f'claim "{self.definition.id}" {cause}.')


class _CellResolver:
    """Finds the cells that claims refer to, and appends missing ones to the grid."""

    def __init__(self, grid: Grid, template: Grid) -> None:
        self.first_baseline = template.rows[
            next(index for index in template.baselines if index is not None)
        ]
        self._grid, self._template = grid, template
        self._index = CellIndex(template.rows)
        self._indices = {build_settings(row): index for index, row in enumerate(grid.rows)}

    def resolve_row(self, item: YamlItem, start: CellRow, rung: YamlItem | None) -> CellRow:
        """Return the cell with the label `item` at `rung`, or `start` with `item`'s settings."""
        if isinstance(item.value, dict | list):
            changes = read_level(item, "a claim's cell")
            values = {s: self._resolve_value(s, value, start[s]) for s, value in changes.items()}
            return update_row(start, values)
        label = str(item.value)
        if label not in self._rows_by_label:
            raise item.create_error(
                f'"{label}" matches no cell. {format_suggestion(label, self._rows_by_label)}'
            )
        row = self._rows_by_label[label]
        return apply_rung(row, rung) if rung else row

    def assign_rung(self, case: ResolvedCase, rung_index: int) -> None:
        for index in (case.cell, case.baseline):
            self._grid.rungs.setdefault(index, rung_index)

    def get_or_add_index(
        self, row: CellRow, baseline: int | None, create_error: Callable[[str], InputError]
    ) -> int:
        settings, grid = build_settings(row), self._grid
        if settings in grid.excluded:
            raise create_error("matches no cell: `exclude` removes one that it needs")
        if settings not in self._indices:
            self._indices[settings] = len(grid.rows)
            grid.baselines.append(len(grid.rows) if baseline is None else baseline)
            grid.rows.append(row)
        return self._indices[settings]

    @cached_property
    def _rows_by_label(self) -> dict[str, CellRow]:
        rows = self._template.rows
        return dict(zip(label_cells(rows, self._template.axes), rows, strict=True))

    def _resolve_value(self, setting: str, item: YamlItem, current: SettingValue) -> SettingValue:
        """Return the value that `item` gives `setting`.

        A name selects the matrix's value of that name, with its options. Options alone modify
        `current`.
        """
        if setting in REGISTRIES and "name" in as_mapping(item):
            # `current` may come from a group's base, which is not in the matrix.
            if CellIndex([{setting: current}]).find_by_value(setting, item):
                return replace(current, is_explicit=True)
            if matches := list_set_bits(self._index.find_by_value(setting, item)):
                return replace(self._template.rows[matches[0]][setting], is_explicit=True)
        return modify_setting(setting, item, current, "a claim's cell")
