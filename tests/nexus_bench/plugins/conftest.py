import textwrap

import pytest

from tests.support.cli import load_records, read_csv, run_cli, write_matrix


class Project:
    """A user's project directory, with a matrix and plug-ins."""

    def __init__(self, directory):
        self.directory, self.output_directory = directory, directory / "out"
        directory.mkdir()

    def write(self, name, text):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def run(self, matrix, *arguments, measure="convergence"):
        text = f"measure: [{measure}]\nseeds: 1\nrounds: 1\n{textwrap.dedent(matrix)}"
        return run_cli(
            "run", write_matrix(self.directory, text), "--out", self.output_directory, *arguments
        )

    def run_and_read_rows(self, matrix, *arguments, **options):
        result = self.run(matrix, *arguments, **options)
        assert result.exit_code == 0, result.output
        return read_csv(self.output_directory / "results.csv")

    def load_records(self):
        return load_records(self.output_directory)


@pytest.fixture
def project(tmp_path, monkeypatch):
    # Rendering figures takes longer than these runs, and is tested elsewhere.
    monkeypatch.setattr("nexus_bench.report.exporters.files.render_figures", lambda study: [])
    return Project(tmp_path / "project")
