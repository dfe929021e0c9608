"""Reads and updates the reports/ directory, and checks it for private data."""

import lzma
import re
import shutil
import socket
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from nexus_bench.analysis.claims import ClaimResult
from nexus_bench.analysis.loading import load_result_set
from nexus_bench.analysis.publishing import REASONS, PublishedClaim, load_archive
from nexus_bench.analysis.study import Study
from nexus_bench.errors import InputError
from nexus_bench.records.io import write_compressed_records, write_manifest
from nexus_bench.records.ownership import MARKER
from nexus_bench.report.exporters.files import FIGURE_DIRECTORY, write_report
from nexus_bench.spec.yaml_parser import read_document
from publish.comparisons import Benchmark, BenchmarkResults

PEERS: Final = "peers"
GPU_PEERS: Final = "peers-gpu"

_PDF_LINK: Final = r" \(\[PDF\]\(\S+\)\)"
_ABSOLUTE_PATH: Final = r"(?<![\w.:/<*)\]])/[\w.-]+/[\w.-]+"


@dataclass(frozen=True)
class Archive:
    studies: dict[str, Study]  # by directory name
    claims: dict[str, PublishedClaim]  # by ID, merged over the reports
    benchmarks: BenchmarkResults
    reasons: dict[str, str]  # why a claim is refuted, by its id

    @classmethod
    def read(cls, reports: Path) -> "Archive":
        reasons = reports / REASONS
        return cls(
            *load_archive(reports),
            BenchmarkResults(tests=_read_tests(reports, PEERS) | _read_tests(reports, GPU_PEERS)),
            read_document(reasons, str(reasons)).to_python() or {},
        )

    @property
    def claim_results(self) -> list[ClaimResult]:
        return [claim.result for claim in self.claims.values()]


def import_results(name: str, source: Path, reports: Path) -> None:
    """Replace the results published as `name`, after all of `source` has been read."""
    if name == PEERS:
        _import_benchmarks(source, reports)
        return
    manifest, cells, tunings, recipe_trials = load_result_set(source)
    trials = [trial.record for tuning in tunings for trial in tuning.trials if trial.record]
    trials += [trial.record for trial in recipe_trials if trial.record]
    referenced = [*trials, *(record for cell in cells for record in cell.records)]
    records = {(record.key, record.sitting): record for record in referenced}
    directory = reports / name
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    write_manifest(directory, manifest)
    write_compressed_records(directory, records.values())
    (directory / MARKER).unlink()  # a published report is identified by its manifest


def _import_benchmarks(source: Path, reports: Path) -> None:
    """Replace the CPU benchmarks by source file, and the GPU benchmarks by test."""
    results = BenchmarkResults.read(source)
    if tiny_test := next((name for name, test in results.tests.items() if test.is_tiny), None):
        raise InputError(f"{source}: {tiny_test} is a tiny form. Publish the results of a GPU run.")
    if (cpu_results := results.select_tests(on_gpu=False)).tests:
        published = BenchmarkResults(tests=_read_tests(reports, PEERS))
        files = published.group_by_file() | cpu_results.group_by_file()
        tests = {name: test for file in files.values() for name, test in file.tests.items()}
        BenchmarkResults(tests=tests).write(reports / f"{PEERS}.json")
    if gpu_tests := results.select_tests(on_gpu=True).tests:
        merged = BenchmarkResults(tests=_read_tests(reports, GPU_PEERS) | gpu_tests)
        merged.write(reports / f"{GPU_PEERS}.json")


def _read_tests(reports: Path, name: str) -> dict[str, Benchmark]:
    path = reports / f"{name}.json"
    return BenchmarkResults.read(path).tests if path.exists() else {}


def render_report(study: Study, directory: Path) -> None:
    """Write the Markdown report, its SVG plots and claims.csv, without HTML or PDF files."""
    with tempfile.TemporaryDirectory() as temporary:
        write_report(study, full_report := Path(temporary))
        shutil.rmtree(directory / FIGURE_DIRECTORY, ignore_errors=True)
        shutil.copytree(
            full_report / FIGURE_DIRECTORY,
            directory / FIGURE_DIRECTORY,
            ignore=shutil.ignore_patterns("*.pdf"),
        )
        text = re.sub(_PDF_LINK, "", (full_report / "report.md").read_text("utf-8"))
        (directory / "report.md").write_text(text, "utf-8")
        if study.claims:
            shutil.copy(full_report / "claims.csv", directory)


def find_private_data(reports: Path) -> Iterator[str]:
    """Yield absolute paths, and the host name unless it could be a word such as "runner"."""
    host = socket.gethostname()
    hosts = [] if host.isalpha() and len(host) < 12 else [rf"\b{re.escape(host)}\b"]
    pattern = re.compile("|".join([_ABSOLUTE_PATH, *hosts]))
    for path in sorted(reports.rglob("*.*")):
        content = path.read_bytes()
        text = lzma.decompress(content) if path.suffix == ".xz" else content
        if match := pattern.search(text.decode(errors="replace")):
            yield f"{path.relative_to(reports.parent)} holds {match[0]}"
