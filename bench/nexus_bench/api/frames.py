"""Builds a study's DataFrames from the rows of its CSV files, with no escaping.

A fixed column has a declared dtype, so that it is the same whether or not it was measured. The
dtype of a setting's column follows from its values.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final

import pandas as pd

from nexus_bench.analysis.cell_table import iter_cell_rows
from nexus_bench.analysis.study import Study
from nexus_bench.analysis.table import (
    CURVE_COLUMNS,
    RESULT_COLUMNS,
    CsvRow,
    iter_curve_rows,
    iter_result_rows,
)
from nexus_bench.analysis.trials import iter_trial_rows, list_trial_columns
from nexus_bench.records.metrics import METRICS
from nexus_bench.report.sections.claims import CLAIM_COLUMNS, iter_claim_rows

# Unlike Float64, float64 marks a missing value as NaN, which NumPy and matplotlib accept.
_TEXT, _INTEGER, _FLOAT, _BOOLEAN = "string", "Int64", "float64", "boolean"
_DTYPE_BY_TYPE: Final = {str: _TEXT, int: _INTEGER, bool: _BOOLEAN}
_TEXT_COLUMNS: Final = [
    *("cell", "baseline", "status", "reason", "basis", "target", "contention", "commit"),
    *("at_edge", "warm_start", "phase"),
]
_INTEGER_COLUMNS: Final = [
    *("ranks", "seed", "parameters", "scale", "train_tokens", "graph_breaks", "trial"),
    *(metric for metric, spec in METRICS.items() if spec.unit == "bytes"),
]
_DTYPES: Final = {
    **dict.fromkeys(RESULT_COLUMNS, _FLOAT),
    **dict.fromkeys(_TEXT_COLUMNS, _TEXT),
    **dict.fromkeys(_INTEGER_COLUMNS, _INTEGER),
    "selected": _BOOLEAN,
}
_CURVE_DTYPES: Final = _DTYPES | {"step": _INTEGER, "tokens": _INTEGER}  # also names of settings
_TRIAL_DTYPES: Final = _DTYPES | {"steps": _INTEGER}
_CLAIM_DTYPES: Final = {
    **dict.fromkeys(CLAIM_COLUMNS, _TEXT),
    **dict.fromkeys(["value", "low", "high"], _FLOAT),
    "scale_count": _INTEGER,
}


def build_run_frame(study: Study) -> pd.DataFrame:
    rows = list(iter_result_rows(study))
    return _build_frame(rows, rows[0], _DTYPES)


def build_cell_frame(study: Study) -> pd.DataFrame:
    rows = list(iter_cell_rows(study))
    return _build_frame(rows, rows[0], _DTYPES)


def build_curve_frame(study: Study) -> pd.DataFrame:
    return _build_frame(list(iter_curve_rows(study)), CURVE_COLUMNS, _CURVE_DTYPES)


def build_trial_frame(study: Study) -> pd.DataFrame:
    return _build_frame(list(iter_trial_rows(study)), list_trial_columns(study), _TRIAL_DTYPES)


def build_claim_frame(study: Study) -> pd.DataFrame:
    return _build_frame(list(iter_claim_rows(study)), CLAIM_COLUMNS, _CLAIM_DTYPES)


def _build_frame(
    rows: Sequence[CsvRow], columns: Iterable[str], dtypes: Mapping[str, str]
) -> pd.DataFrame:
    series = {}
    for column in columns:
        values = [_convert_field(row[column]) for row in rows]
        series[column] = pd.Series(values, dtype=dtypes.get(column) or _infer_dtype(values))
    return pd.DataFrame(series)


def _convert_field(value: Any) -> Any:
    """Return None for a field that the CSV file leaves empty, and a list as a hashable tuple."""
    if isinstance(value, list):
        return tuple(value)
    return None if value == "" else value


def _infer_dtype(values: Sequence[Any]) -> str:
    types = {type(value) for value in values if value is not None}
    if types in (set(), {float}, {int, float}):
        return _FLOAT
    if types == {int} and max(abs(value or 0) for value in values) >= 2**63:
        return "object"
    return _DTYPE_BY_TYPE.get(types.pop(), "object") if len(types) == 1 else "object"
