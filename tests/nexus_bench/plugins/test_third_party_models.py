"""Third-party models train under every combination of optimizer, precision and parallelism."""

import itertools
import json
import re
from pathlib import Path

import pytest

from nexus_bench.spec.component_lookup import list_built_in_classes
from tests.support.cli import load_records, read_csv, run_cli

OPTIMIZERS = [*list_built_in_classes("optimizer"), "torch.optim:Adam"]
PRECISIONS = [name for name in list_built_in_classes("precision") if name != "tf32"]
PRECISIONS += [{"name": name, "master_weights": False} for name in ("bf16", "fp8", "mxfp4")]
PARALLELISMS = list(list_built_in_classes("parallelism"))
ALL_COMBINATIONS = list(itertools.product(OPTIMIZERS, PRECISIONS, PARALLELISMS))
# Every value of every axis, once or more.
SAMPLE = list(zip(itertools.cycle(OPTIMIZERS), PRECISIONS, itertools.cycle(PARALLELISMS)))
SAMPLE += [("muon", {"name": "bf16", "master_weights": False}, "fsdp2")]  # BatchNorm stays fp32

WORKLOADS = {
    "encoder": {
        "model": "third_party_models.py:TransformerModel",
        "data": {"name": "synthetic", "validation_tokens": 64},
        "seq_len": 16,
    },
    "cnn": {
        "model": "third_party_models.py:Net",
        "data": "third_party_models.py:build_quadrant_dataset",
        "task": "classify",
    },
}
# The forms of model parallelism that do not support each model, with the expected reason.
SKIP_REASONS = {
    "encoder": {"cp": "cannot pass token positions", "tp": "nothing to split"},
    "cnn": dict.fromkeys(("cp", "tp", "pp"), "splits only language models"),
}


def assert_cells_train(project, workload, cells):
    project.write(
        "third_party_models.py", Path(__file__).with_name("third_party_models.py").read_text()
    )
    axes = ("optimizer", "precision", "parallelism")
    first, *others = (dict(zip(axes, cell, strict=True)) for cell in cells)
    base = WORKLOADS[workload] | {"steps": 6, "batch_size": 8, "eval_interval": 6, "device": "cpu"}
    matrix = {
        "base": base,
        "matrix": first,
        "include": others,
        "measure": "convergence",
        "seeds": 1,
    }
    run_cli("run", project.write("m.yaml", json.dumps(matrix)), "--out", project.output_directory)

    rows = read_csv(project.output_directory / "results.csv")
    assert len(rows) == len(cells)
    assert [f"{r['cell']}: {r['reason']}" for r in rows if not is_as_expected(r, workload)] == []
    for record in load_records(project.output_directory).values():
        if record["status"] == "ok":
            start, end = (point["val_loss"] for point in record["convergence"]["curve"])
            assert end != start


def is_as_expected(row, workload):
    is_quantized = re.search(r"fp[48] master_weights=false", row["cell"])
    reason = SKIP_REASONS[workload].get(row["parallelism"])
    if is_quantized and row["optimizer"] == "torch.optim:Adam":
        reason = "cannot update quantized weights"
    return row["status"] == ("skipped" if reason else "ok") and (reason or "") in row["reason"]


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.slow
def test_sampled_combinations_train_or_are_skipped(project, workload):
    assert_cells_train(project, workload, SAMPLE)


@pytest.mark.slow
@pytest.mark.parametrize("parallelism", PARALLELISMS)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_all_combinations_train_or_are_skipped(project, workload, parallelism):
    assert_cells_train(
        project, workload, [cell for cell in ALL_COMBINATIONS if cell[2] == parallelism]
    )
