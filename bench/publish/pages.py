"""Renders every generated page outside the reports, and finds what blocks publishing."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Final

from nexus_bench.analysis.cell import NOT_RUN
from nexus_bench.analysis.publishing import BASELINE, CLAIMS, REASONS, is_pilot
from nexus_bench.analysis.study import Study
from nexus_bench.errors import InputError
from nexus_bench.text import format_count
from publish import choosing, speed, verdicts
from publish.archive import GPU_PEERS, PEERS, Archive
from publish.markdown import (
    NOTICE,
    UNPUBLISHED,
    MarkdownRow,
    join_blocks,
    render_table,
    replace_block,
    wrap_paragraph,
)

BlockRenderer = Callable[[Archive], str]


def _bind_report(name: str, render: Callable[[Study], str]) -> BlockRenderer:
    return lambda archive: render(archive.studies[name]) if name in archive.studies else UNPUBLISHED


# For each handwritten page: the render function of each generated block, by its name.
BLOCKS: Final[dict[str, dict[str, BlockRenderer]]] = {
    "README.md": {"headline": verdicts.render_headline},
    "docs/choosing.md": {
        "optimizers": choosing.render_optimizer_table,
        "precisions": _bind_report(CLAIMS, choosing.render_precision_table),
        "parallelisms": _bind_report("recipes", choosing.render_parallelism_table),
        "memory": _bind_report("scale", choosing.render_memory_table),
    },
    "docs/estimates.md": {
        "sharded-7b": _bind_report("scale", choosing.render_sharded_7b_table),
        "long-sequences": _bind_report("scale", choosing.render_long_sequence_table),
    },
}


def render_pages(archive: Archive, root: Path) -> dict[str, str]:
    """Return the text of each generated page, by its path relative to `root`."""
    texts = {
        "reports/README.md": _render_index(archive),
        "docs/verdicts.md": verdicts.render_page(archive),
        "docs/speed.md": speed.render_page(archive.benchmarks),
    }
    for path, blocks in BLOCKS.items():
        texts[path] = (root / path).read_text("utf-8")
        for block, render in blocks.items():
            text = render(archive)
            try:
                texts[path] = replace_block(texts[path], block, text)
            except InputError as error:
                raise InputError(f"{path}: {error}") from None
    return texts


def find_publishing_problems(archive: Archive) -> Iterator[str]:
    """Yield each unfinished run, missing reason for a refutation, and unexplained miss."""
    for name, study in archive.studies.items():
        for cell in study.cells:
            # The upper rungs of a ladder may be left to run, and each claim then says so.
            failures = (f for f in cell.failures if not (cell.entry.rung and f.reason == NOT_RUN))
            if failure := next((f for f in failures if f.is_unfinished), None):
                yield f"reports/{name}: {cell.label}: {failure.status}: {failure.reason}"
    refuted = [c.criterion.id for c in archive.claim_results if c.verdict == "refuted"]
    for id in refuted:
        if not archive.reasons.get(id):
            yield f"reports/{REASONS}: {id} is refuted, and needs a reason"
    for id in archive.reasons:
        if id not in refuted:
            yield f"reports/{REASONS}: {id} is not refuted, so remove its reason"
    for test, benchmark in archive.benchmarks.tests.items():
        if not benchmark.comparisons:
            yield f"bench/peers/{test} did not finish"
        for missed in (c for c in benchmark.comparisons if not (c.is_met or c.cause or c.failure)):
            yield f"bench/peers/{test}: {missed.what} misses its target, and needs a cause"


def _render_index(archive: Archive) -> str:
    rows = [_build_index_row(name, study) for name, study in archive.studies.items()]
    gpu_benchmarks = archive.benchmarks.select_tests(on_gpu=True)
    rows += [
        {
            "Report": f"[{name}](../docs/speed.md)",
            "Contents": f"Speed compared with other packages: {speed.format_target_count(results)}",
            "Command": f"`nox -s peers{arguments}`",
            "Ran on": speed.format_environment(results),
        }
        for name, results, arguments in [
            (PEERS, archive.benchmarks.select_tests(on_gpu=False), ""),
            (GPU_PEERS, gpu_benchmarks, " -- bench/peers/gpu"),
        ]
        if results.tests
    ]
    studies = archive.studies.values()
    executed_cells = (
        c for study in studies for c in study.cells if c.basis in ("measured", "emulated")
    )
    used_gpu = any(cell.settings["device"] == "cuda" for cell in executed_cells)
    subject, scope = "None of these", "value"
    if gpu_benchmarks.tests:
        subject, scope = f"Only {GPU_PEERS}", "other value"
    parts = [
        "# Reference reports",
        NOTICE,
        render_table(rows),
        "" if used_gpu else f"**{subject} ran on a GPU.** Every {scope} for a GPU is an estimate.",
        wrap_paragraph(f"""Each directory holds the records from which its report is built, so
            `nexus-bench report reports/{CLAIMS} --out results/{CLAIMS}-report` produces the HTML
            page and every CSV file, with the [published
            verdicts](../docs/claims.md#published-verdicts).
            [Verdicts](../docs/verdicts.md) summarizes the claims, with the
            reasons from [{REASONS}]({REASONS}). `{BASELINE}` is the baseline of [the regression
            gate](../docs/gate.md)."""),
        "## Publishing",
        wrap_paragraph(f"""`nox -s publish -- NAME=DIRECTORY` replaces a report with a result
            directory, and `{PEERS}=results/{PEERS}.json` replaces the benchmarks that the file
            holds: a whole source file of CPU benchmarks, or one GPU part. A name that ends
            in `-pilot` keeps only the records. With or without arguments, the command then
            regenerates every page from this directory alone. It exits with status 1 and lists the
            problems if a run is unfinished outside the upper rungs of a ladder, a refuted claim
            has no reason, a missed target has no cause,
            or a file contains a path or a host name. The tests fail if a page differs from
            what the records produce."""),
    ]
    return join_blocks(*parts) + "\n"


def _build_index_row(name: str, study: Study) -> MarkdownRow:
    records = [record for cell in study.cells for record in cell.records]
    torch_versions = ", ".join(
        dict.fromkeys(record.provenance.versions["torch"] for record in records)
    )
    description = (
        "The pilot, which set the numbers of seeds and rounds" if is_pilot(name) else study.name
    )
    return {
        "Report": f"[{name}]({name}{'' if is_pilot(name) else '/report.md'})",
        "Contents": f"{description}: {format_count(len(study.cells), 'cell')}",
        "Command": f"`{study.manifests[0].command}`",
        "Ran on": f"{verdicts.format_hardware(study)}, with torch {torch_versions}",
    }
