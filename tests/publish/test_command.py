"""`python -m publish` on results with known values."""

import socket

import pytest
from click.testing import CliRunner

from nexus_bench.records.io import read_records
from publish import __main__ as command
from publish import pages, speed
from publish.archive import find_private_data
from publish.comparisons import Benchmark, BenchmarkComparison, BenchmarkResults
from tests.support.result_builder import NOT_RUN, ResultBuilder

README = "Before.\n\n<!-- generated: headline -->\nstale\n<!-- end -->\n\nAfter.\n"


@pytest.fixture
def root(tmp_path, monkeypatch):
    for directory in ("reports", "docs"):
        (tmp_path / directory).mkdir()
    (tmp_path / "README.md").write_text(README)
    (tmp_path / "reports/reasons.yaml").write_text("lion-state: It keeps a | b.\n")
    monkeypatch.setattr(pages, "BLOCKS", {"README.md": pages.BLOCKS["README.md"]})
    monkeypatch.setattr("nexus_bench.report.exporters.files.render_figures", lambda study: [])
    monkeypatch.chdir(tmp_path)
    return tmp_path


def build_results(root, saving=90, **lion):
    builder = (
        ResultBuilder(root / "out")
        .add_cell("adamw")
        .add_search(["adamw"], {0.001: 2.1, 0.003: 2.0})
    )
    builder.add_cell("lion", memory={"optimizer_bytes": 4_000_000}, **lion)
    fields = {"id": "lion-state", "documented": "Lion keeps less", "unit": "saving"}
    return builder.add_claim("optimizer_bytes", "at_least", {"lion": saving}, **fields)


def run_publish(*arguments):
    return CliRunner().invoke(command.main, arguments, catch_exceptions=False)


def test_result_directory_is_published_with_referenced_records_only(root):
    builder = build_results(root)
    used = {record.key for record in builder.records}
    builder.add_timings("a cell that the matrix no longer has", [0.1])
    builder.write()
    assert run_publish("claims=out", "claims-pilot=out").exit_code == 0

    assert read_records(root / "reports/claims").keys() == used
    pilot = {path.name for path in (root / "reports/claims-pilot").iterdir()}
    assert pilot == {"manifest.json", "records.jsonl.xz"}
    verdicts, readme = ((root / p).read_text() for p in ("docs/verdicts.md", "README.md"))
    assert "## Refuted" in verdicts
    assert "Optimizer state: -50.0%" in verdicts
    assert r"It keeps a \| b." in verdicts
    assert readme.startswith("Before.")
    assert readme.endswith("After.\n")
    assert "1 refuted" in readme
    assert "stale" not in readme
    assert "lion-state" in (root / "reports/verdicts.svg").read_text()


@pytest.mark.parametrize(
    ("changes", "reasons", "message"),
    [
        ({}, "", "lion-state is refuted, and needs a reason"),
        ({"saving": 50}, "lion-state: Why.", "lion-state is not refuted"),
        ({"losses": [2.0, NOT_RUN, 2.0]}, "lion-state: Why.", "lion: skipped: not run yet"),
    ],
)
def test_publishing_problems_are_reported(root, monkeypatch, changes, reasons, message):
    monkeypatch.setattr(command, "render_verdicts_svg", lambda study: b"")
    (root / "reports/reasons.yaml").write_text(reasons)
    build_results(root, **changes).write()
    outcome = run_publish("claims=out")
    assert outcome.exit_code == 1
    assert message in outcome.output


@pytest.mark.parametrize("argument", ["claims=absent", "peers=README.md", "baseline=out", "..=out"])
def test_invalid_argument_leaves_reports_unchanged(root, argument):
    build_results(root).write()
    (published := root / "reports/claims").mkdir()
    (published / "report.md").write_text("published")
    assert run_publish(argument).exit_code == 2
    assert [path.name for path in root.glob("reports/*/*")] == ["report.md"]


def test_duplicate_reason_is_rejected_with_line_number(root):
    (root / "reports/reasons.yaml").write_text("lion-state: One.\nlion-state: Another.\n")
    outcome = run_publish()
    assert outcome.exit_code == 2
    assert "reasons.yaml:2" in outcome.output


@pytest.mark.parametrize("secret", ["/home/someone/m.yaml", "node-17"])
def test_path_or_host_name_is_found_in_compressed_records(root, monkeypatch, secret):
    monkeypatch.setattr(socket, "gethostname", lambda: "node-17")
    builder = ResultBuilder(
        root / "out", manifest={"command": ""}, command=f"nexus-bench run {secret}"
    )
    command.import_results("claims", builder.add_cell("adamw").write(), root / "reports")
    (leak,) = find_private_data(root / "reports")
    assert leak.startswith("reports/claims/records.jsonl.xz holds")


def test_speed_page_formats_each_ratio_like_its_target():
    def create_comparison(theirs, **target):
        values = {"ours": 0.002, "theirs": theirs, "ratio": theirs / 0.002, "unit": "s"}
        return BenchmarkComparison(
            what="A", size="B", peer="timm", package="timm 1.0", **values, **target
        )

    comparisons = [
        create_comparison(0.005, at_least=2, cause="not shown"),
        create_comparison(0.0016, at_most=1.15, cause="two passes"),
        BenchmarkComparison(what="Help", size="", unit="s", ours=0.06, at_most=0.3),
    ]
    benchmark = Benchmark(
        comparisons=comparisons, hardware="CPU", cores=2, versions={"torch": "2.14"}
    )
    page = speed.render_page(
        BenchmarkResults(tests={"test_low_memory.py::test": benchmark})
    ).replace("\u00d7", "x")
    assert "2 of 3 targets met" in " ".join(page.split())
    assert "| 2.00 ms | timm 1.0 | 5.00 ms | 2.50x as fast | ≥ 2x | met |" in page
    assert "| 1.25x the time | ≤ 1.15x |\n\nCauses:\n\n- A, B: two passes\n" in page
    assert "| 60.0 ms |  |  |  | ≤ 300 ms | met |" in page
    assert "not shown" not in page
