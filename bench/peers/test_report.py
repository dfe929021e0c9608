"""Measures how the time and memory of `nexus-bench report` and `compare` scale with records."""

import json
import random
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from nexus_bench.records.io import read_records
from nexus_bench.records.ownership import MANIFEST, RECORDS
from tests.support.result_builder import ResultBuilder

SIZES = (200, 2_000, 20_000)
# A child's peak RSS includes its parent's at the fork, so a small process launches the command.
LAUNCHER_SCRIPT = """
import resource, subprocess, sys, time
started = time.perf_counter()
done = subprocess.run([sys.executable, "-m", "nexus_bench", *sys.argv[1:]], capture_output=True)
assert done.returncode == 0, done
print(time.perf_counter() - started, 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure_cost(*arguments):
    command = [sys.executable, "-c", LAUNCHER_SCRIPT, *map(str, arguments)]
    seconds, peak = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()
    return float(seconds), int(peak)


def write_results(path, records, cells):
    """Write records of realistic size, with a claim on every tenth cell and some divergence."""
    stored = read_records(Path(__file__).parents[2] / "reports/baseline")
    sample_record = max(
        (runs[0] for _, runs in sorted(stored.items())), key=lambda run: len(run.code)
    )
    replicates, rng = (records // cells - 2) // 2, random.Random(0)
    builder = ResultBuilder(path, seeds=range(replicates))
    for index in range(cells):
        label = f"adamw weight_decay={index / 1000}"
        losses = [rng.gauss(2 + index / cells, 0.01) for _ in range(replicates)]
        builder.add_cell(
            label,
            losses=[None, *losses[1:]] if index % 20 == 3 else losses,
            times=[rng.gauss(0.1, 0.002) for _ in range(replicates)],
            collectives={"all_reduce": (1 << 20, 4)},
            settings=sample_record.settings
            | {"optimizer": {"name": "adamw", "weight_decay": index / 1000}, "steps": 100},
        )
        if index % 10 == 1:
            builder.add_claim("val_loss", "at_most", {label: 1.5}, id=f"claim-{index}")
    padding = {"settings": sample_record.settings, "code": sample_record.code}
    builder.records = [record.model_copy(update=padding) for record in builder.records]
    assert len(builder.records) == records
    return builder.write()


def copy_with_added_setting(base, path):
    """Copy `base` with one more setting, so that no cell matches exactly."""
    manifest = json.loads((base / MANIFEST).read_text())
    for cell in manifest["cells"]:
        cell["settings"]["added"] = True
    path.mkdir()
    (path / MANIFEST).write_text(json.dumps(manifest))
    (path / RECORDS).symlink_to(base / RECORDS)
    return path


@pytest.mark.parametrize("scaled_axis", ["cells", "seeds and rounds"])
def test_cost_scales_linearly_with_record_count(compare, tmp_path, scaled_axis):
    costs = {"report": {}, "compare": {}}
    for size in SIZES:
        base = write_results(
            tmp_path / f"{size}", size, size // 10 if scaled_axis == "cells" else 5
        )
        new = copy_with_added_setting(base, tmp_path / f"{size}-new")
        costs["report"][size] = measure_cost("report", base, "--out", tmp_path / "out")
        costs["compare"][size] = measure_cost("compare", base, new, "--out", tmp_path / "out")

    for command, by_size in costs.items():
        title = f"nexus-bench {command}"
        compare(title, f"2,000 records, many {scaled_axis}", by_size[2_000][0], at_most=20)
        for small, large in pairwise(SIZES):
            size, peer = f"{large:,} records, many {scaled_axis}", f"itself on {small:,}"
            for unit, cost_value, smaller_cost in zip(
                ("s", "bytes"), by_size[large], by_size[small], strict=True
            ):
                name = title if unit == "s" else f"{title}, peak memory"
                compare(name, size, cost_value, smaller_cost, peer, unit=unit, at_most=10)
