"""Rankings, tables, warnings and plots of cells at several scales."""

import pytest

from nexus_bench.analysis.table import iter_result_rows
from nexus_bench.report.figures.bars import plot_memory
from nexus_bench.report.figures.trends import plot_loss_ratio, plot_speedup
from nexus_bench.report.sections.results import build_results_table
from nexus_bench.report.sections.summary import build_findings
from tests.support.result_builder import TOKENS_PER_STEP, ResultBuilder

NOISE = (1.0, 1.01, 0.99)


def add_cell(builder, optimizer, loss, *, scale="", factor=1, width=64, **entry):
    """Add a cell whose batch, and so its token count, is `factor` times the default."""
    settings = {
        "optimizer": {"name": optimizer},
        "model": {"name": "gpt-tiny", "width": width},
        "batch_size": 8 * factor,
    }
    first_record = len(builder.records)
    builder.add_cell(
        f"{optimizer} / {scale}",
        losses=[loss * noise for noise in NOISE],
        settings=settings | entry.pop("settings", {}),
        **{"baseline": f"adamw / {scale}", "tokens_per_step": TOKENS_PER_STEP * factor} | entry,
    )
    builder.records[first_record:] = [
        record.model_copy(update={"parameters": 250 * width**2})
        for record in builder.records[first_record:]
    ]


@pytest.fixture
def ladder(tmp_path):
    """Lion is 20% worse than AdamW at the small scale, and 10% better at the large one."""
    builder = ResultBuilder(tmp_path)
    for optimizer, losses in {"adamw": (3.0, 2.0), "lion": (3.6, 1.8)}.items():
        add_cell(builder, optimizer, losses[0], scale="small")
        add_cell(builder, optimizer, losses[1], scale="large", factor=4)
    return builder.load_study()


def list_lines(plot):
    """Return the points of each line that connects several scales."""
    lines = [line.get_xydata().tolist() for line in plot.axes.lines[1:]]
    return [points for points in lines if len({x for x, _ in points}) > 1]


def test_summary_recommends_a_recipe_at_each_scale(ladder):
    recommendation, loss, *_ = build_findings(ladder)
    assert recommendation.answer == "lion / large"
    assert "205k tokens, 1 rank." in recommendation.detail
    assert recommendation.detail.endswith("At 51.2k tokens: adamw / small.")
    assert loss.detail.endswith("that of the baseline, adamw / large.")


def test_table_bars_and_csv_group_cells_by_scale(ladder):
    rows = [[entry.lines[0].text for entry in row[:2]] for row in build_results_table(ladder).rows]
    assert rows == [
        [f"{optimizer} / {scale}", tokens]
        for scale, tokens in (("small", "51.2k tokens"), ("large", "205k tokens"))
        for optimizer in ("adamw", "lion")
    ]
    labels = [text.get_text() for text in plot_memory(ladder).axes.texts[::2]]
    assert ["large" in label for label in labels] == [True, True, False, False]
    columns = {row["cell"]: (row["scale"], row["train_tokens"]) for row in iter_result_rows(ladder)}
    assert (columns["lion / small"], columns["lion / large"]) == ((1, 51200), (2, 204800))


def test_a_longer_run_does_not_win_against_a_shorter_one(tmp_path):
    builder = ResultBuilder(tmp_path)
    add_cell(builder, "adamw", 3.0, scale="small")
    add_cell(builder, "adamw", 2.0, scale="large", factor=4, baseline="adamw / small")
    study = builder.load_study()
    assert [finding.topic for finding in build_findings(study)] == ["Runs"]
    scales, batch_sizes, baselines = study.warnings
    assert "2 scales" in scales
    assert "set `tokens`" in batch_sizes
    assert "baseline of 1 cell is at another scale" in baselines


def test_batch_sizes_are_ranked_together_at_equal_tokens(tmp_path):
    builder = ResultBuilder(tmp_path)
    add_cell(builder, "adamw", 3.0, settings={"tokens": 51500})
    add_cell(builder, "lion", 2.0, factor=30, settings={"tokens": 51500, "steps": 3})
    study = builder.load_study()
    assert build_findings(study)[0][:2] == ("Recommended recipe", "lion / ")
    assert not study.warnings


def test_loss_ratio_is_plotted_against_tokens(ladder):
    plot = plot_loss_ratio(ladder, "tokens")
    assert list_lines(plot) == [[[51200, pytest.approx(1.2)], [204800, pytest.approx(0.9)]]]
    assert [text.get_text() for text in plot.axes.figure.legends[0].texts] == ["lion"]
    assert plot_loss_ratio(ladder, "parameters") is None
    assert plot_speedup(ladder, "tokens") is None


def test_a_grid_has_one_line_for_each_value_of_the_other_dimension(tmp_path):
    builder = ResultBuilder(tmp_path)
    for (width, factor), loss in {(64, 1): 1.8, (64, 4): 1.9, (128, 1): 2.1, (128, 4): 2.2}.items():
        scale = {"scale": f"width={width} / x{factor}", "width": width, "factor": factor}
        add_cell(builder, "adamw", 2.0, **scale)
        add_cell(builder, "lion", loss, **scale)
    study = builder.load_study()

    def list_ratios(dimension):
        return [
            [round(y, 6) for _, y in line] for line in list_lines(plot_loss_ratio(study, dimension))
        ]

    assert list_ratios("tokens") == [[0.9, 0.95], [1.05, 1.1]]
    assert list_ratios("parameters") == [[0.9, 1.05], [0.95, 1.1]]


def test_speedup_combines_the_steps_to_the_target_with_the_step_time(tmp_path):
    builder = ResultBuilder(tmp_path)
    for factor, step_s in ((1, 0.1), (4, 0.125)):
        scale = {"scale": f"x{factor}", "factor": factor}
        add_cell(builder, "adamw", 2.0, times=[0.1] * 3, **scale)
        lengths = [{35: 2.2 * noise, 50: 2.0 * noise} for noise in NOISE]
        add_cell(builder, "muon", 1.8, times=[step_s] * 3, lengths=lengths, **scale)
    (line,) = list_lines(plot_speedup(builder.load_study(), "tokens"))
    assert [y for _, y in line] == pytest.approx([2.0, 1.6])


@pytest.mark.parametrize(
    ("example_count", "lengths", "expected"),
    [(400, None, None), (None, None, None), (320, None, "2.5"), (400, [{140: 1.9}] * 3, "2.8")],
)
def test_more_than_two_passes_give_a_warning(tmp_path, example_count, lengths, expected):
    builder = ResultBuilder(tmp_path)
    add_cell(builder, "adamw", 2.0, example_count=example_count, lengths=lengths)
    warnings = [warning.split(" over its")[0] for warning in builder.load_study().warnings]
    assert warnings == [f"adamw /  makes up to {expected} passes"] * bool(expected)
