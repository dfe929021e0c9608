import csv
import io
import re
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from nexus_bench.analysis.regression.checks import compare_studies
from nexus_bench.cli.reporting import run_gate
from nexus_bench.errors import ExitCode
from nexus_bench.report.comparison import print_comparison, write_comparison
from nexus_bench.report.document import CELL_COLUMN, Table, build_entry
from nexus_bench.report.exporters.files import write_report
from nexus_bench.report.exporters.terminal import print_summary, print_table
from nexus_bench.report.sections.provenance import build_subtitle
from nexus_bench.report.sections.results import build_results_table
from tests.support.result_builder import NOT_RUN, ResultBuilder, build_full_study

NAMES = [
    "<b>bold</b> & co",
    "=1+1",
    "$x^2$ or $\\oops",
    "_hidden_ *star* `tick`",
    "a|b [link](x) [/red]",
    "学习率 :smile:",
]


def read_csv_rows(path):
    return list(csv.DictReader(io.StringIO(path.read_text(encoding="utf-8"))))


def capture_output(printer, subject):
    console = Console(file=io.StringIO(), width=80)
    printer(subject, console)
    return console.file.getvalue()


def read_markdown_texts(path):
    """Return the plain text of each paragraph, heading and table cell, as parsed by markdown-it."""
    tokens = MarkdownIt("commonmark").enable("table").parse(path.read_text(encoding="utf-8"))
    children = (child for token in tokens for child in token.children or ())
    return [child.content for child in children if child.type == "text"]


def read_figure_texts(path):
    return [element.text for element in ElementTree.parse(path).findall(".//{*}text")]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return build_full_study(tmp_path_factory.mktemp("showcase"), 6).load_study()


@pytest.fixture(scope="module")
def report(study, tmp_path_factory):
    out = tmp_path_factory.mktemp("report")
    write_report(study, out)
    return out


def test_results_have_the_documented_columns(report):
    results = read_csv_rows(report / "results.csv")
    documented = """ranks lr seed status reason basis parameters param_bytes grad_bytes
        optimizer_bytes activation_bytes peak_bytes step_s tokens_per_s comm_bytes cross_node_bytes
        val_loss steps_to_target seconds_to_target"""
    header = " ".join(results[0])
    assert header.startswith("cell model optimizer precision")
    assert " ".join(documented.split()) in header
    assert len(results) == 6 * 3
    assert all(row["peak_bytes"].isdigit() for row in results)


def test_claims_are_stored_in_their_own_unit(tmp_path):
    builder = ResultBuilder(tmp_path).add_cell("adamw", times=(), losses=())
    builder.add_cell("lion", times=(), losses=(), memory={"optimizer_bytes": 4_000_000})
    builder.add_claim("optimizer_bytes", "at_least", {"lion": 50}, unit="saving", documented="half")
    write_report(builder.load_study(), tmp_path)
    assert list(read_csv_rows(tmp_path / "claims.csv")[0].items())[:8] == [
        ("claim", "claim"),
        ("documented", "half"),
        ("value", "50.0"),
        ("low", "50.0"),
        ("high", "50.0"),
        ("verdict", "confirmed"),
        ("basis", "measured"),
        ("scale", "gpt-tiny, 1.00M parameters, 512 tokens per step, 1 rank, Test CPU"),
    ]


def test_summary_comes_first_and_provenance_last(report):
    text = (report / "report.md").read_text(encoding="utf-8")
    assert text.index("Recommended recipe") < text.index("## Claims")
    assert re.findall(r"^## (.*)", text, re.MULTILINE) == [
        *("Runners-up", "Effect of each setting", "Trade-offs"),
        *("Claims", "Figures", "Results", "Runs without a result", "Tuning"),
        "How it was measured",
    ]
    assert "at the search boundary" in text


def test_every_figure_is_linked_and_exists_as_svg_and_pdf(report):
    linked = set(re.findall(r"\((figures/.*?)\)", (report / "report.md").read_text("utf-8")))
    assert linked == {f"figures/{path.name}" for path in (report / "figures").iterdir()}
    assert len(linked) == 2 * 10
    assert (report / "figures/memory.pdf").read_bytes().startswith(b"%PDF")


def test_another_render_gives_the_same_bytes_and_no_path(study, report, tmp_path):
    write_report(study, tmp_path)
    for path in report.rglob("*.*"):
        assert path.read_bytes() == (tmp_path / path.relative_to(report)).read_bytes(), path.name
        assert str(report.parent).encode() not in path.read_bytes()


def test_stale_figures_are_deleted_and_user_files_are_kept(tmp_path):
    (tmp_path / "figures").mkdir()
    for name in ("throughput.svg", "throughput.pdf", "mine.svg"):
        (tmp_path / "figures" / name).touch()
    write_report(ResultBuilder(tmp_path).add_cell("only", skipped="no GPU").load_study(), tmp_path)
    assert [path.name for path in (tmp_path / "figures").iterdir()] == ["mine.svg"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("cell", "expected_text"),
    [
        ({"losses": [None] * 3, "times": ()}, "diverged"),
        ({"losses": ["failed"] * 3, "times": ["oom"], "memory": None}, "Nothing was measured"),
        ({"losses": [NOT_RUN] * 3, "times": [0.1]}, "not run yet"),
        ({"losses": [0.0] * 3, "times": (), "collectives": {}}, "0"),
        ({"losses": [-0.1, 0.0, 0.1], "times": (), "memory": None}, "zero or less"),
    ],
)
def test_a_study_with_little_to_show_still_reports(tmp_path, cell, expected_text):
    builder = ResultBuilder(tmp_path).add_cell("first", **cell).add_cell("second", **cell)
    study = builder.add_claim("val_loss", "better", {"second": None}).load_study()
    write_report(study, tmp_path)
    assert expected_text in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert expected_text in capture_output(print_summary, study)


def test_the_summary_fits_80_columns_without_wrapping_a_value(study):
    summary = capture_output(print_summary, study)
    assert max(map(len, summary.splitlines())) <= 80
    assert len(re.findall(r"\d ms ±\d%", summary)) == 6
    for expected in ("Recommended recipe", "the loss was nan at step 50", "refuted"):
        assert expected in summary


@pytest.mark.filterwarnings("error")
def test_user_supplied_names_are_escaped(tmp_path):
    builder = ResultBuilder(tmp_path, manifest={"name": "# <i>title</i>"})
    for name in [*NAMES, "bell\a\x1b[31m\nend"]:
        builder.add_cell(name)
    study = builder.load_study()
    write_report(study, tmp_path)

    assert {*NAMES, "# <i>title</i>"} <= set(read_markdown_texts(tmp_path / "report.md"))
    assert set(NAMES) <= set(read_figure_texts(tmp_path / "figures/loss-by-tokens.svg"))
    assert set(NAMES[1:]) <= set(read_figure_texts(tmp_path / "figures/memory.svg"))
    assert not re.search("<b>|<i>", (tmp_path / "report.html").read_text(encoding="utf-8"))
    stored = {row["cell"] for row in read_csv_rows(tmp_path / "results.csv")}
    assert stored >= {"'=1+1" if name == "=1+1" else name for name in NAMES}
    summary = capture_output(print_summary, study)
    assert all(name in summary for name in NAMES)
    assert not {"\a", "\x1b"} & set(summary)


@pytest.mark.parametrize(
    "word",
    ["@octocat", "(#12)", "a/b#3", "GH-4", "https://e.example/x_", "www.e.example", "a@b.io"],
)
def test_words_that_github_would_autolink_become_code_spans(tmp_path, word):
    study = ResultBuilder(tmp_path).add_cell(f"*a*|{word}` b").load_study()
    write_comparison(compare_studies(study, study), tmp_path)
    tokens = MarkdownIt().enable("table").parse((tmp_path / "comparison.md").read_text("utf-8"))
    (name,) = (token.children for token in tokens if word in token.content)
    parts = [(child.type, child.content) for child in name]
    assert parts == [("text", "*a*|"), ("code_inline", word), ("text", "` b")]


def test_skipped_cells_do_not_use_up_legend_colors(tmp_path):
    builder = ResultBuilder(tmp_path).add_cell("best").add_cell("beaten", times=[9.0] * 5)
    for index in range(10):
        builder.add_cell(str(index), skipped="no GPU")
    write_report(builder.load_study(), tmp_path)
    assert "beaten" in read_figure_texts(tmp_path / "figures/memory-by-time.svg")


def test_a_ratio_is_marked_only_if_it_is_final_and_shows_a_change(tmp_path):
    builder = ResultBuilder(tmp_path).add_cell("base")
    builder.add_cell("early", losses=(1.0, 1.01, NOT_RUN), memory={"peak_bytes": 20_997_900})
    study = builder.load_study()
    lines = [line for entry in build_results_table(study).rows[1] for line in entry.lines]
    assert "2 of 3 seeds finished" in [line.text for line in lines]
    assert "good" not in [line.tone for line in lines]


def test_a_lower_negative_loss_is_marked_as_better(tmp_path):
    builder = ResultBuilder(tmp_path).add_cell("base", losses=(-2.0, -2.1, -1.9))
    builder.add_cell("lower", losses=(-2.2, -2.31, -2.09)).add_cell(
        "higher", losses=(-1.8, -1.91, -1.69)
    )
    rows = build_results_table(builder.load_study()).select_columns("Validation loss").rows
    assert [losses.lines[1][:2] for (losses,) in rows[1:]] == [
        ("-0.200", "good"),
        ("+0.200", "bad"),
    ]


def test_cells_with_other_seeds_say_so(tmp_path):
    builder = ResultBuilder(tmp_path, seeds=range(5)).add_cell("base", losses=[2.0] * 5)
    study = builder.add_cell("few", seeds=(0, 1, 2)).load_study()
    assert [
        seeds.sort_key for (seeds,) in build_results_table(study).select_columns("Seeds").rows
    ] == [5, 3]
    assert "3 to 5 seeds" in build_subtitle(study)
    assert "need not be the quotient" in capture_output(print_summary, study)


def test_a_terminal_gets_the_first_rows_of_a_long_table():
    table = Table([CELL_COLUMN], [[build_entry(f"row {number}")] for number in range(150)])
    assert re.search(
        r"row 99\s+50 more rows in the report.\s+$", capture_output(print_table, table)
    )


def test_a_commit_keeps_its_dirty_suffix(tmp_path):
    builder = ResultBuilder(tmp_path, commit="0123456789ab-dirty").add_cell(
        "only", times=(), losses=()
    )
    write_report(builder.load_study(), tmp_path)
    assert "0123456789ab-dirty" in read_markdown_texts(tmp_path / "report.md")


def test_a_contrastive_study_shows_recall(tmp_path):
    study = (
        ResultBuilder(tmp_path)
        .add_cell("siglip", losses=[0.4] * 3, times=(), contrastive=True)
        .load_study()
    )
    write_report(study, tmp_path)
    missed = "1 \N{MINUS SIGN} recall at 10"
    assert {"Recall at 10", "60.0%", missed} <= set(read_markdown_texts(tmp_path / "report.md"))
    assert missed in read_figure_texts(tmp_path / "figures/loss-by-tokens.svg")
    assert read_csv_rows(tmp_path / "results.csv")[0]["recall"] == "0.6"
    assert "60.0%" in capture_output(print_summary, study)


@pytest.mark.parametrize("policy", ["none", "all"])
def test_flops_are_shown_where_checkpointing_varies(tmp_path, policy):
    builder, differs = ResultBuilder(tmp_path), policy == "all"
    for label, name, flops in (("a", "none", 3e9), ("b", policy, 4e9 if differs else 3e9)):
        settings = {"checkpointing": {"name": name}}
        builder.add_cell(
            label, memory={"flops": int(flops)}, times=(), losses=(), settings=settings
        )
    write_report(builder.load_study(), tmp_path)
    assert read_csv_rows(tmp_path / "results.csv")[0]["flops"] == "3000000000"
    assert ("3.00 GFLOP" in read_markdown_texts(tmp_path / "report.md")) == differs
    figure = tmp_path / "figures/memory-by-recomputation.svg"
    assert (figure.exists() and "FLOPs per step (GFLOP)" in read_figure_texts(figure)) == differs


@pytest.mark.parametrize(
    ("source", "steps", "same"),
    [("5ource", 100, True), ("edited", 100, False), ("5ource", 9, False)],
)
def test_a_comparison_says_when_both_sides_ran_the_same_code(tmp_path, source, steps, same):
    base = ResultBuilder(tmp_path / "base").add_cell("a").add_cell("b")
    new = (
        ResultBuilder(tmp_path / "new", source=source)
        .add_cell("a")
        .add_cell("b", settings={"steps": steps})
    )
    summary = capture_output(print_comparison, compare_studies(base.load_study(), new.load_study()))
    assert ("Both sides ran the same nexus code" in summary) == same


@pytest.mark.parametrize(
    ("digest", "expected"), [("edited", "module:model.py"), ("original", "No recorded input")]
)
def test_a_failed_gate_names_its_commits_and_changes_and_marks_the_report(
    tmp_path, digest, expected
):
    options = {"times": (), "losses": ()}
    base = ResultBuilder(
        tmp_path / "a", commit="abc1", dependencies={"module:model.py": "original"}
    )
    new = ResultBuilder(tmp_path / "b", commit="def2", dependencies={"module:model.py": digest})
    base.add_cell("cell", memory=None, collectives={"all_reduce": (100, 1)}, **options)
    new.add_cell("cell", memory=None, collectives={"all_reduce": (200, 1)}, **options)
    write_report(new.load_study(), new.path)
    assert run_gate(base.write(), new.path, new.path) == ExitCode.GATE_FAILED

    comment = (new.path / "comparison.md").read_text("utf-8")
    assert f"Changed: **{expected}**. BASE is at abc1, and NEW is at def2" in comment
    assert "same nexus code" not in comment
    assert "Regression gate: **Failed**" in (new.path / "report.md").read_text("utf-8")
    page = (new.path / "report.html").read_text("utf-8")
    assert re.search(r'<strong>Failed</strong>.*<a href="comparison.html">', page)


def test_an_unfinished_base_is_an_error_with_its_cause(tmp_path):
    base = ResultBuilder(tmp_path / "base").add_cell("a", losses=["oom"]).load_study()
    write_comparison(
        compare_studies(base, ResultBuilder(tmp_path / "new").add_cell("a").load_study()), tmp_path
    )
    assert "planted oom" in ElementTree.parse(tmp_path / "junit.xml").find(".//error").text
    assert "BASE has runs that never finished" in read_markdown_texts(tmp_path / "comparison.md")


def test_a_comparison_is_valid_junit_with_names_as_text(tmp_path):
    base, new = ResultBuilder(tmp_path / "base"), ResultBuilder(tmp_path / "new", machine="second")
    for name in [*NAMES, "bell\a"]:
        base.add_cell(name)
        new.add_cell(name, memory={"peak_bytes": 42_000_000})
    comparison = compare_studies(base.load_study(), new.load_study())
    write_comparison(comparison, tmp_path)

    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert [case.get("classname") for case in suite.findall("*[failure]")] == [*NAMES, "bell\\x07"]
    counts = [len(suite.findall(path)) for path in ("testcase", "*[failure]", "*[skipped]")]
    assert [int(suite.get(name)) for name in ("tests", "failures", "skipped")] == counts
    assert {*NAMES, "Failed", "20.0 MiB to 40.1 MiB"} <= set(
        read_markdown_texts(tmp_path / "comparison.md")
    )
    assert "the machines differ" in capture_output(print_comparison, comparison)


def test_comparing_nothing_is_an_error_in_junit(tmp_path):
    study = ResultBuilder(tmp_path).add_cell("only", skipped="no GPU").load_study()
    write_comparison(compare_studies(study, study), tmp_path)
    assert ElementTree.parse(tmp_path / "junit.xml").find(".//error") is not None


def test_a_pull_request_comment_stays_short(tmp_path):
    base, new = ResultBuilder(tmp_path / "base"), ResultBuilder(tmp_path / "new")
    for index in range(100):
        base.add_cell(f"cell {index}", times=(), losses=())
        new.add_cell(f"cell {index}", times=(), losses=(), memory={"peak_bytes": 42_000_000})
    write_comparison(compare_studies(base.load_study(), new.load_study()), tmp_path)
    comment = (tmp_path / "comparison.md").read_text(encoding="utf-8")
    assert len(comment.splitlines()) < 50
    assert "90 more rows" in comment
    assert "cell 99" in (tmp_path / "comparison.html").read_text(encoding="utf-8")
