"""What the figures draw for intervals and searches."""

from dataclasses import replace

from matplotlib.markers import CARETRIGHT, CARETUP

from nexus_bench.report.figures.bars import plot_throughput
from nexus_bench.report.figures.claims import plot_claims
from nexus_bench.report.figures.curves import plot_loss_by_lr
from nexus_bench.report.figures.trends import plot_loss_ratio
from tests.support.result_builder import ResultBuilder


def count_markers(plot, marker):
    return sum(line.get_marker() == marker for line in plot.axes.lines)


def test_a_clipped_interval_ends_in_an_arrowhead(tmp_path):
    builder = ResultBuilder(tmp_path).add_cell("base", times=(0.1, 0.1))
    builder.add_cell("noisy", losses=(1.6, 2.0, 2.5), times=(0.09, 0.11))
    builder.add_cell("long", settings={"steps": 400}, times=(), baseline="long")
    settings = {"steps": 400, "optimizer": {"name": "noisy", "lr": None}}
    builder.add_cell("noisy long", settings=settings, times=(), baseline="long")
    builder.cells[2]["settings"]["optimizer"] = builder.cells[0]["settings"]["optimizer"]
    for index in range(4):
        builder.add_claim("val_loss", "better", {"noisy": None}, id=str(index))
    study = builder.load_study()
    assert count_markers(plot_throughput(study), CARETRIGHT) == 1
    assert count_markers(plot_claims(study, "loss"), CARETRIGHT) == 4
    assert count_markers(plot_loss_ratio(study, "tokens"), CARETUP) == 1


def test_a_joint_search_has_a_line_and_its_legend_counts_its_cells(tmp_path):
    builder = ResultBuilder(tmp_path).add_cell("a").add_cell("b")
    study = builder.add_search(["a", "b"], {0.001: 2.2, 0.01: 2.0, 0.1: 2.4}).load_study()
    (search,) = study.searches
    trials = [t._replace(values=t.values | {"clip": i}) for i, t in enumerate(search.trials)]
    axes = plot_loss_by_lr(
        replace(study, searches=[replace(search, trials=trials, best=trials[1])])
    ).axes
    assert axes.lines[0].get_xydata().tolist() == [[0.001, 2.2], [0.01, 2.0], [0.1, 2.4]]
    assert axes.lines[0].get_linestyle() == "-"
    assert axes.figure.legends[0].texts[0].get_text() == "a (2 cells)"
