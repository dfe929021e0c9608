"""Reports the search space and the selected values of each hyperparameter search."""

from nexus_bench.analysis.loading import SearchResult
from nexus_bench.analysis.study import Study
from nexus_bench.records.manifest import LR_PATH
from nexus_bench.report.document import CELL_COLUMN, Column, Line, Table, TableEntry, build_entry
from nexus_bench.report.formatting import EN_DASH, format_list, format_setting

_EDGE_WARNING = "at the search boundary: the optimum may lie outside"


def build_tuning_table(study: Study) -> Table:
    columns = [CELL_COLUMN, Column("Trials", "number"), Column("Search space"), Column("Selected")]
    return Table(
        columns, [_build_search_row(search) for search in study.searches]
    ).make_interactive_if_long()


def _build_search_row(search: SearchResult) -> list[TableEntry]:
    spans = {path: (dimension.low, dimension.high) for path, dimension in search.ranges.items()}
    if learning_rates := [trial.lr for trial in search.trials]:
        spans[LR_PATH] = min(learning_rates), max(learning_rates)
    else:
        spans.pop(LR_PATH, None)
    dimensions = {
        path: EN_DASH.join(map(format_setting, dict.fromkeys(span))) for path, span in spans.items()
    } | {path: ", ".join(map(format_setting, values)) for path, values in search.space.items()}
    searched = [Line(f"{_get_name(path)} {text}") for path, text in dimensions.items()]
    if search.warm_start:
        searched.append(Line(f"starts from {search.warm_start}"))
    selected = [Line("none", "warning")]
    if search.best:
        values = search.best.values
        selected = [Line(f"{_get_name(path)} {format_setting(values[path])}") for path in values]
        if names := [_get_name(path) for path in search.edge_paths]:
            selected.append(Line(f"{format_list(names)} {_EDGE_WARNING}", "warning"))
    return [
        build_entry(format_list(search.cells)),
        TableEntry([Line(str(len(search.trials)))], len(search.trials)),
        TableEntry(searched),
        TableEntry(selected),
    ]


def _get_name(path: str) -> str:
    return "lr" if path == LR_PATH else path
