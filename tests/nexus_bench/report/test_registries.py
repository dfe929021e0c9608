"""The metric and exporter registries, against the code that consumes them."""

import csv
import io

from nexus_bench.analysis.metrics import estimate_metric_ratio
from nexus_bench.records.metrics import METRICS, MetricSpec
from nexus_bench.records.ownership import REPORT_OUTPUTS
from nexus_bench.report.exporters.csv_tables import export_results
from nexus_bench.report.exporters.files import EXPORTERS, FIGURE_DIRECTORY
from nexus_bench.report.formatting import format_quantity
from tests.support.result_builder import ResultBuilder


def test_every_exported_file_is_a_registered_output():
    assert {*EXPORTERS, FIGURE_DIRECTORY} == set(REPORT_OUTPUTS)


def test_every_tabulated_metric_has_a_csv_column(tmp_path):
    content = export_results(ResultBuilder(tmp_path).add_cell("base").load_study())
    columns = set(next(csv.reader(io.StringIO(content.decode()))))
    assert columns & set(METRICS) == {name for name, spec in METRICS.items() if spec.is_tabulated}


def test_one_registry_entry_gives_a_metric_a_ratio_and_a_unit(tmp_path, monkeypatch):
    spec = MetricSpec(
        "Temporaries", "memory", "bytes", lambda memory: memory.peak_bytes - memory.param_bytes
    )
    monkeypatch.setitem(METRICS, "temporaries", spec)
    builder = ResultBuilder(tmp_path).add_cell("base", memory={"peak_bytes": 12_000_000})
    base, small = builder.add_cell("small", memory={"peak_bytes": 6_000_000}).load_study().cells
    assert estimate_metric_ratio(small, base, "temporaries").value == 0.25
    assert format_quantity("temporaries", 2048) == "2.00 KiB"
