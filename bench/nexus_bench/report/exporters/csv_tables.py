"""The CSV exporters: results, loss curves, claims and tuning trials."""

import csv
import io
import json
from collections.abc import Iterable

from nexus_bench.analysis.study import Study
from nexus_bench.analysis.table import CURVE_COLUMNS, CsvRow, iter_curve_rows, iter_result_rows
from nexus_bench.analysis.trials import iter_trial_rows, list_trial_columns
from nexus_bench.report.sections.claims import CLAIM_COLUMNS, iter_claim_rows
from nexus_bench.text import escape_unprintable

_FORMULA_PREFIXES = ("=", "+", "-", "@")


def export_results(study: Study) -> bytes:
    """Return a CSV table with one row for each cell and seed."""
    rows = list(iter_result_rows(study))
    return encode_csv(list(rows[0]), rows)


def export_curves(study: Study) -> bytes:
    """Return a CSV table with one row for each evaluation of each training run."""
    return encode_csv(CURVE_COLUMNS, iter_curve_rows(study))


def export_claims(study: Study) -> bytes:
    """Return a CSV table with one row for each claim."""
    return encode_csv(CLAIM_COLUMNS, iter_claim_rows(study))


def export_trials(study: Study) -> bytes:
    """Return a CSV table with one row for each tuning trial."""
    return encode_csv(list_trial_columns(study), iter_trial_rows(study))


def encode_csv(columns: list[str], rows: Iterable[CsvRow]) -> bytes:
    """Return the `columns` of `rows`, in which no text is a formula to a spreadsheet."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_escape_field, columns))
    writer.writerows([_escape_field(row[column]) for column in columns] for row in rows)
    return text.getvalue().encode()


def _escape_field(value: object) -> object:
    if isinstance(value, list | dict):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    text = escape_unprintable(value)
    # A leading apostrophe prevents formula injection in a spreadsheet.
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text
