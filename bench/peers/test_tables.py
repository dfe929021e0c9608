"""Table reading: its scaling with the row count, and its speed relative to `datasets`."""

import shutil
import subprocess
import sys
from collections import deque

import datasets
import pytest

from nexus_bench.workloads.data.builtin_text import load_python_stdlib
from nexus_bench.workloads.files.discovery import build_listing
from nexus_bench.workloads.files.tables.reader import read_examples
from tests.nexus_bench.workloads.table_samples import write_table
from tests.support.data_samples import prepare_workload

ROW_COUNT, CELL_LENGTH = 10_000, 500
FORMATS = {
    ".parquet": ("Parquet", "parquet"),
    ".csv": ("CSV", "csv"),
    ".json": ("a JSON array", "json"),
    ".jsonl.gz": ("gzipped JSON Lines", "json"),
}
SLOWER_CSV = {
    "cause": "Python's csv module parses more slowly, and in return gives each error its line. "
    "Tokenizing takes longer than either",
    "tolerated": 10,
}
LINEAR_TIME = {
    "cause": "the time is linear in the rows, so the ratio is at the limit, and noise decides the "
    "result",
    "tolerated": 10.5,
}
# Runs in a new process, so that the peak covers only reading, tokenizing and packing one file.
MEASURE_PEAK_MEMORY = r"""
import re, sys
from pathlib import Path
from nexus_bench.techniques.data import FilesSpec
from nexus_bench.workloads.files.corpus import load_corpus
from nexus_bench.workloads.files.tokenizers import ByteTokenizer

data = FilesSpec.create_subclass(sys.argv[1], Path.cwd())()
load_corpus(data, 1024, ByteTokenizer, lambda: True, None)
print(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
"""


def write_pairs(path, row_count):
    """Write distinct prompts and completions, cut from Python's source."""
    text = load_python_stdlib().train.decode("ascii", errors="ignore")
    starts = (index * 997 % (len(text) - 2 * CELL_LENGTH) for index in range(row_count))
    rows = [
        {
            "prompt": text[i : i + CELL_LENGTH],
            "completion": text[i + CELL_LENGTH : i + 2 * CELL_LENGTH],
        }
        for i in starts
    ]
    return write_table(path, rows)


@pytest.mark.parametrize("suffix", FORMATS)
def test_ten_times_the_rows(time_interleaved, compare, tmp_path, monkeypatch, suffix):
    monkeypatch.setenv("NEXUS_BENCH_CACHE", str(tmp_path / "cache"))
    long = write_pairs(tmp_path / f"long{suffix}", 10 * ROW_COUNT)
    short = write_pairs(tmp_path / f"short{suffix}", ROW_COUNT)

    def prepare(path):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        prepare_workload(tmp_path, data=path.name, seq_len=1024)

    def measure_peak_bytes(path):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        command = [sys.executable, "-c", MEASURE_PEAK_MEMORY, path]
        return 1024 * int(subprocess.check_output(command))

    description, size = f"Preparing {FORMATS[suffix][0]}", f"{10 * ROW_COUNT:,} rows of 1 kB"
    times = time_interleaved(lambda: prepare(long), lambda: prepare(short), rounds=5)
    compare(description, size, *times, "a tenth of them", at_most=10, **LINEAR_TIME)
    peaks = [measure_peak_bytes(path) for path in (long, short)]
    compare(
        f"{description}, peak memory", size, *peaks, "a tenth of them", unit="bytes", at_most=1.5
    )


@pytest.mark.parametrize("suffix", FORMATS)
def test_reading_beside_datasets(time_interleaved, compare, tmp_path, monkeypatch, suffix):
    path = write_pairs(tmp_path / f"a{suffix}", 5 * ROW_COUNT)
    name, builder = FORMATS[suffix]

    def read_with_nexus():
        deque(read_examples(build_listing([path], path, False), None, None), maxlen=0)

    def read_with_peer():
        rows = datasets.load_dataset(builder, data_files=str(path), split="train", streaming=True)
        deque(rows, maxlen=0)

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # or it reports each call
    times = time_interleaved(read_with_nexus, read_with_peer, rounds=5)
    size, peer = f"{5 * ROW_COUNT:,} rows of 1 kB", "load_dataset with streaming"
    known_miss = SLOWER_CSV if builder == "csv" else {}
    compare(f"Reading {name}", size, *times, peer, package="datasets", at_most=1, **known_miss)
