"""Accuracy in the results table, from records in the form that every release stores."""

import json

from nexus_bench.analysis.metrics import MissingValue, estimate_metric_ratio
from nexus_bench.analysis.study import load_study
from nexus_bench.report.sections.results import build_quality_table, build_results_table
from tests.support.result_builder import ResultBuilder


def load_accuracy_study(directory, accuracies, other_digest="same"):
    builder = ResultBuilder(directory).add_cell("base", digests=("same", "scorer"))
    builder.add_cell("other", digests=(other_digest, "scorer")).write()
    for path in directory.glob("records/*.json"):
        record = json.loads(path.read_text())
        if record.get("convergence"):
            record["convergence"]["figures"] = {"accuracy": accuracies[record["seed"]]}
            path.write_text(json.dumps(record))
    return load_study([directory])


def test_accuracy_follows_the_loss_and_its_interval_ends_at_100_percent(tmp_path):
    study = load_accuracy_study(tmp_path, [0.97, 1.0, 1.0])
    table = build_results_table(study)
    index = [column.title for column in table.columns].index("Accuracy")
    assert table.columns[index - 1].title == "Validation loss"
    line = table.rows[0][index].lines[0]
    assert (line.text, line.interval) == ("99.0%", "94.8\N{EN DASH}100.0")
    assert not build_quality_table(study).rows


def test_accuracies_on_different_examples_have_no_ratio(tmp_path):
    base, other = load_accuracy_study(tmp_path, [0.5, 0.6, 0.7], other_digest="other").cells
    assert isinstance(estimate_metric_ratio(other, base, "accuracy"), MissingValue)
