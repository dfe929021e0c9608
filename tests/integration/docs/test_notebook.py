"""The example notebook, in a real kernel, and the page of the Python API."""

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.docs import DOCS, run_python

# A process that forks after this would hang or fail in its first tensor operation.
USE_TORCH = """
import torch
torch.set_num_threads(2)
torch.ones(2**20, device="cuda" if torch.cuda.is_available() else "cpu").sum()
"""
CHECK_RESULTS = """
assert results.is_complete and len(results.runs) == 6
assert cells.optimizer_bytes_ratio.round(2).to_dict() == {"adamw": 1, "lion": 0.5}
assert [len(line.get_xdata()) for line in left.lines] == [5, 5]
assert (losses.iloc[-1] < losses.iloc[0]).all()
assert plt.rcParams["svg.hashsalt"] is None  # the report's style did not leak
"""


def test_notebook_runs_a_matrix_and_plots_it(tmp_path, monkeypatch):
    for variable in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    notebook = nbformat.read(DOCS / "notebook.ipynb", as_version=4)
    first, last = map(nbformat.v4.new_code_cell, (USE_TORCH, CHECK_RESULTS))
    notebook.cells = [first, *notebook.cells, last]
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = {cell.id: cell.get("outputs") for cell in notebook.cells}
    assert all(output.output_type != "stream" for output in outputs["run"]), outputs["run"]
    summary = outputs["run"][-1].data
    assert all("Recommended" in summary[kind] for kind in ("text/plain", "text/html"))
    assert ["image/png" in output.data for output in outputs["plot"]] == [True]
    assert (tmp_path / "results/notebook/report.html").is_file()


@pytest.mark.slow
def test_page_of_the_python_api_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = run_python("python.md")
    assert list(variables["cells"].index) == ["adamw", "lion"]
    assert list(variables["results"].cells.lr) == pytest.approx([0.01, 0.1])
    assert variables["results"].is_complete
