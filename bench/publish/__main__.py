"""`python -m publish`, which `nox -s publish` runs."""

import re
import sys
from pathlib import Path

import click
from pydantic import ValidationError

from nexus_bench.analysis.publishing import BASELINE, is_pilot
from nexus_bench.errors import InputError
from publish.api_reference import API_PAGE, generate_api_reference
from publish.archive import Archive, find_private_data, import_results, render_report
from publish.figure import render_verdicts_svg
from publish.pages import find_publishing_problems, render_pages
from publish.verdicts import FIGURE_PATH


@click.command()
@click.argument("results", nargs=-1, metavar="[NAME=PATH]...")
def main(results: tuple[str, ...]) -> None:
    """Import result directories into reports/, then regenerate every page that depends on it.

    Run it in the repository root. The name `peers` imports the benchmarks' JSON file.
    """
    root, reports = Path(), Path("reports")
    if not reports.is_dir():
        raise click.UsageError("There is no reports/ here. Run it in the repository's root.")
    try:
        for name, source in [_parse_named_path(result) for result in results]:
            import_results(name, source, reports)
        archive = Archive.read(reports)
        for path, text in render_pages(archive, root).items():
            (root / path).write_text(text, "utf-8")
    except (InputError, OSError, ValidationError) as error:
        raise click.UsageError(str(error)) from None
    for name, study in archive.studies.items():
        if not is_pilot(name):
            render_report(study, reports / name)
    (root / API_PAGE).write_text(generate_api_reference(), "utf-8")
    (root / FIGURE_PATH).write_bytes(render_verdicts_svg(archive.claim_results))
    if problems := [*find_publishing_problems(archive), *find_private_data(reports)]:
        sys.exit("\n".join(["Written, but not ready to commit:", *problems]))


def _parse_named_path(result: str) -> tuple[str, Path]:
    match = re.fullmatch(r"([a-z0-9][a-z0-9-]*)=(.+)", result)
    if not match or match[1] == BASELINE:
        raise click.UsageError(
            f'"{result}" is not NAME=PATH, with a name in lower case other than {BASELINE}.'
        )
    return match[1], Path(match[2]).expanduser()


if __name__ == "__main__":
    main()
