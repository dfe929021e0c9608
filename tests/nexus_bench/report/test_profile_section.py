"""A stored profile as columns, a diagnosis and trace files."""

import pytest

from nexus_bench.analysis.profile import compute_breakdown, diagnose_step
from nexus_bench.analysis.table import iter_result_rows
from nexus_bench.records.record import PHASES, Profile
from nexus_bench.report.sections.profile import build_profile_section
from nexus_bench.report.sections.summary import build_findings
from nexus_bench.report.traces import write_traces
from nexus_bench.spec.settings import Settings
from tests.support.result_builder import PROVENANCE, ResultBuilder

KEY = "0123456789abcdef0123"


def load_study(directory, busy, idle=(0,) * 5, settings=None, **fields):
    """Return a study of one cell with a step of 100 ms. `busy` and `idle` are ms by phase."""
    builder = ResultBuilder(directory)
    builder.add_cell("AdamW, bf16", times=(0.1,), settings=Settings().to_dict() | (settings or {}))
    profile = {
        "phases": {
            phase: {"busy_s": busy_ms / 1000, "idle_s": idle_ms / 1000}
            for phase, busy_ms, idle_ms in zip(PHASES, busy, idle, strict=True)
        },
        "operator_seconds": {"aten::mm": 0.02},
        "operator_bytes": {"aten::mul": 2048},
        "model_flops": 4 * 10**10,
        "recomputed_flops": 0,
        "peak_flops_per_s": 1e12,
        "peak_source": "measured fp32 matmul",
        "trace": Profile.encode_trace(b"{}"),
    }
    builder.cells[0]["runs"]["profile"] = KEY
    builder._add_record("", "profile", 0, profile | fields, key=KEY)
    return builder.load_study()


def test_cpu_phases_are_scaled_to_the_timed_step(tmp_path):
    study = load_study(tmp_path, busy=(2, 60, 120, 0, 18))
    row = next(iter_result_rows(study))
    assert [row["mfu"], row["forward_s"], row["backward_s"]] == pytest.approx([0.4, 0.03, 0.06])
    assert row["commit"] == PROVENANCE["commit"]
    rows = (table.rows[0] for table in build_profile_section(study).tables)
    texts = {line.text for row in rows for entry in row for line in entry.lines}
    assert {"40.0%", "measured fp32 matmul", "10.0 ms aten::mm", "2.00 KiB aten::mul"} <= texts


@pytest.mark.parametrize(
    ("busy", "expected"),
    [((0, 10, 20, 0, 5), [5, 40, 50, 0, 5]), ((0, 40, 80, 0, 5), [0, 32, 64, 0, 4])],
)
def test_gpu_idle_time_absorbs_the_profiler_overhead(tmp_path, busy, expected):
    breakdown = compute_breakdown(load_study(tmp_path, busy, idle=(5, 90, 90, 0, 0)).cells[0])
    assert [1000 * s for s in breakdown.phase_seconds.values()] == pytest.approx(expected)


@pytest.mark.parametrize("is_contended", [False, True])
def test_summary_names_the_bottleneck_unless_contended(tmp_path, is_contended):
    study = load_study(tmp_path, (1, 2, 2, 0, 5), is_contended=is_contended)
    findings = [finding for finding in build_findings(study) if finding.topic == "Bottleneck"]
    expected = ["optimizer, 50% of the step"] * (not is_contended)
    assert [finding.answer for finding in findings] == expected
    name_entry = build_profile_section(study).tables[0].rows[0][0]
    assert ("contended" in [line.text for line in name_entry.lines]) == is_contended


def test_mfu_is_left_out_if_the_step_beats_the_measured_peak(tmp_path):
    study = load_study(tmp_path, (1, 1, 1, 0, 1), peak_flops_per_s=1e11)
    assert next(iter_result_rows(study))["mfu"] is None


LAUNCH_BOUND = (0, 10, 20, 0, 5), (1, 90, 90, 0, 0)
COMPUTE_BOUND = (0, 30, 60, 0, 8), (1, 90, 90, 0, 0)  # idle only under the profiler


@pytest.mark.parametrize(
    ("times", "settings", "bottleneck", "remedy"),
    [
        (LAUNCH_BOUND, {}, "kernel launches", "cuda_graph: true"),
        (LAUNCH_BOUND, {"checkpointing": {"name": "all"}}, "kernel launches", "compile: default"),
        (COMPUTE_BOUND, {}, "computation", "precision: bf16"),
        (((0, 20, 40, 0, 5), (35, 1, 1, 0, 0)), {}, "data", "loader.workers: 2"),
        (
            ((0, 20, 40, 35, 5), (0, 1, 1, 0, 0)),
            {"accumulation": 2, "parallelism": {"name": "fsdp2", "no_sync": False}},
            "communication",
            "parallelism.no_sync: true",
        ),
        (
            ((0, 20, 40, 0, 40), (0, 1, 1, 0, 0)),
            {"optimizer": {"name": "soap", "precondition_frequency": 10}},
            "optimizer",
            "optimizer.precondition_frequency: 20",
        ),
    ],
)
def test_diagnosis_names_a_setting_that_applies(tmp_path, times, settings, bottleneck, remedy):
    (cell,) = load_study(tmp_path, *times, settings | {"device": "cuda"}).cells
    diagnosis = diagnose_step(cell, compute_breakdown(cell))
    assert diagnosis.bottleneck == bottleneck
    assert diagnosis.remedy.startswith(remedy)


def test_traces_replace_only_stale_traces(tmp_path):
    (tmp_path / "traces").mkdir()
    for name in ("mine.json", f"old-{KEY}.json"):
        (tmp_path / "traces" / name).write_text("before")
    write_traces(load_study(tmp_path, (1, 1, 1, 0, 1)), tmp_path)
    contents = {path.name: path.read_text() for path in (tmp_path / "traces").iterdir()}
    assert contents == {"mine.json": "before", f"adamw-bf16-{KEY}.json": "{}"}
