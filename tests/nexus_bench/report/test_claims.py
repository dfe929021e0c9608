"""The claim tables and plots: grouping by verdict, required ranges and cell names."""

import re

import numpy as np
import pytest

from nexus_bench.report.builder import build_document
from nexus_bench.report.exporters.markup import render_markdown
from nexus_bench.report.figures.claims import plot_claims
from nexus_bench.report.sections.claims import build_claim_tables, iter_claim_rows
from tests.support.result_builder import ResultBuilder

X, AT_MOST, AT_LEAST = (
    "\N{MULTIPLICATION SIGN}",
    "\N{LESS-THAN OR EQUAL TO}",
    "\N{GREATER-THAN OR EQUAL TO}",
)
LARGE = "adamw / gpt-small layers=12 / batch_size=8 / seq_len=128 / offload=true"


def get_row_texts(row):
    return [[line.text for line in entry.lines] for entry in row]


@pytest.fixture
def builder(tmp_path):
    """A matrix of one cell, and two larger cells that a claim added."""
    builder = ResultBuilder(tmp_path).add_cell("adamw", settings={"offload": False})
    settings = {
        "model": {"name": "gpt-small", "layers": 12},
        "optimizer": {"name": "adamw", "lr": None},
        "batch_size": 8,
        "seq_len": 128,
        "offload": True,
    }
    builder.add_cell(LARGE, settings=settings, for_claim=True)
    settings |= {"precision": {"name": "fp8", "master_weights": False, "block": 32}}
    smaller = {"memory": {"param_bytes": 1_000_000}, "losses": (2.0, 2.0, "oom"), "emulated": True}
    return builder.add_cell(
        f"{LARGE} / fp8 master_weights=false", settings=settings, for_claim=True, **smaller
    )


def add_large_claim(builder, metric, kind, figure, **criterion):
    return builder.add_claim(
        metric, kind, {builder.cells[2]["label"]: figure}, baseline_label=LARGE, **criterion
    )


def test_a_row_says_what_differs_and_the_scale_once(builder):
    add_large_claim(
        builder, "param_bytes", "at_least", 50, unit="saving", tolerance=2, documented="Half"
    )
    (table,) = build_claim_tables(builder.load_study())
    assert table.title == "Confirmed: 1"
    assert get_row_texts(table.rows[0]) == [
        ["Half", "claim"],
        ["-75.0%", "Weights: 977 KiB vs 3.81 MiB"],
        [f"{AT_MOST} -48%", "claimed: -50%"],
        [
            "fp8 master_weights=false vs fp32",
            "both offload=true",
            f"gpt-small layers=12, 1.00M parameters, 8 {X} 128 tokens per step, 1 rank",
            *("emulated", "results", "baseline"),
        ],
    ]


@pytest.mark.parametrize(
    ("unit", "kind", "figure", "measured", "required", "band"),
    [
        ("overhead", "at_most", 0, "-75.0%", f"{AT_MOST} +0.5%", (0, 1.005)),
        ("saving", "within", 75, "-75.0%", "-75.5% to -74.5%", (0.245, 0.255)),
        ("factor", "at_least", 4, f"4.00{X} less", f"{AT_LEAST} 3.5{X}", (0, 1 / 3.5)),
        ("ratio", "at_least", 1, f"0.25{X}", f"{AT_LEAST} 0.5{X}", (0.5, np.inf)),
        ("ratio", "better", None, f"0.25{X}", "a decrease", (0, 1)),
    ],
)
def test_the_required_range_is_stated_and_plotted(
    builder, unit, kind, figure, measured, required, band
):
    for name in "abcd":
        add_large_claim(builder, "param_bytes", kind, figure, unit=unit, tolerance=0.5, id=name)
    study = builder.load_study()
    row = next(iter_claim_rows(study))
    assert (row["measured"], row["needed"]) == (measured, required)
    axes = plot_claims(study, "bytes").axes
    assert axes.patches[0].get_bbox().intervalx == pytest.approx(np.clip(band, *axes.get_xlim()))
    assert plot_claims(study, "loss") is None


@pytest.mark.parametrize(
    ("unit", "figure", "expected"),
    [("ratio", 0.2625, f"0.2630{X}"), ("overhead", -73.72, "-73.70%")],
)
def test_a_near_miss_has_the_digits_to_show_it(tmp_path, unit, figure, expected):
    builder = (
        ResultBuilder(tmp_path).add_cell("base").add_cell("cell", memory={"param_bytes": 1_052_000})
    )
    (row,) = iter_claim_rows(
        builder.add_claim("param_bytes", "at_most", {"cell": figure}, unit=unit).load_study()
    )
    assert (row["verdict"], row["measured"]) == ("refuted", expected)


def test_estimated_hardware_is_always_labeled_as_estimated(tmp_path):
    builder = ResultBuilder(tmp_path, hardware="H100").add_cell("base").add_cell("cell")
    builder.records = [run.model_copy(update={"basis": "estimated"}) for run in builder.records]
    text = render_markdown(
        build_document(builder.add_claim("peak_bytes", "better", {"cell": None}).load_study(), [])
    )
    assert text.count(b"H100") == len(re.findall(b"estimate[ds] for H100", text)) == 4


def test_refuted_claims_come_first_and_labels_are_shortened(builder):
    add_large_claim(builder, "val_loss", "better", None, id="unfinished")
    add_large_claim(builder, "param_bytes", "better", None, id="true")
    add_large_claim(builder, "peak_bytes", "better", None, id="false")
    page = build_document(builder.load_study(), [])
    assert page.findings[0].answer == "1 refuted, 1 inconclusive, 1 confirmed"
    assert [get_row_texts(table.rows[0])[0] for table in page.sections[0].tables] == [
        *(["false"], ["unfinished"], ["true"])
    ]
    text = render_markdown(page).decode()
    assert "fp8 master_weights=false: 2 of 3 seeds finished." in text
    assert "offload=true (for unfinished)" in text
    assert "batch_size=8" not in text


def test_every_case_has_a_row_and_the_weakest_is_first(tmp_path):
    builder = (
        ResultBuilder(tmp_path).add_cell("base").add_cell("two", memory={"peak_bytes": 10_500_000})
    )
    builder.add_cell("four", memory={"peak_bytes": 7_000_000})
    (table,) = build_claim_tables(
        builder.add_claim("peak_bytes", "at_most", {"two": 0.5, "four": 0.25}).load_study()
    )
    assert [[lines[0] for lines in get_row_texts(row)] for row in table.rows] == [
        ["claim", f"0.33{X}", f"{AT_MOST} 0.25{X}", "four vs base"],
        ["claim, case 2 of 2: confirmed", f"0.50{X}", f"{AT_MOST} 0.5{X}", "two vs base"],
    ]


@pytest.mark.parametrize(
    ("metric", "sides"), [("val_loss", "1.100 vs 1.000"), ("step_s", "110 ms vs 100 ms")]
)
def test_both_values_use_the_seeds_and_rounds_of_their_ratio(tmp_path, metric, sides):
    builder = ResultBuilder(tmp_path, seeds=range(5))
    builder.add_cell("base", losses=(1.0, 1.0, 1.0, 3.0, 3.0), times=(0.1, 0.1, 0.1, 0.15, 0.15))
    builder.add_cell("few", losses=[1.1] * 3, times=[0.11] * 3, seeds=(0, 1, 2))
    (table,) = build_claim_tables(
        builder.add_claim(metric, "at_most", {"few": 20}, unit="overhead").load_study()
    )
    figure, paired_values = get_row_texts(table.rows[0])[1][:2]
    assert float(figure.rstrip("%")) == 10
    assert paired_values.endswith(sides)
