"""`report A B` pools real runs only if the same code produced them."""

from tests.support.cli import read_csv, run_cli

MODEL_SOURCE = """
    from torch import nn

    def build(vocab_size):
        return nn.Sequential(nn.Embedding(vocab_size, {width}), nn.Linear({width}, vocab_size))
"""


def test_results_of_edited_plugin_are_not_pooled(project):
    def run_into(name, width, measure):
        project.write("model.py", MODEL_SOURCE.format(width=width))
        project.output_directory = project.directory.parent / name
        project.run_and_read_rows("matrix: {model: 'model.py:build'}", measure=measure)
        return project.output_directory

    def list_merged_columns(*directories):
        output_directory = project.directory.parent / "merged"
        assert run_cli("report", *directories, "--out", output_directory).exit_code == 0
        rows = read_csv(output_directory / "results.csv")
        return [(bool(row["val_loss"]), bool(row["peak_bytes"])) for row in rows]

    losses = run_into("losses", 8, "convergence")
    assert list_merged_columns(losses, run_into("same", 8, "memory")) == [(True, True)]
    edited = run_into("edited", 16, "memory")
    assert list_merged_columns(losses, edited) == [(True, False), (False, True)]
