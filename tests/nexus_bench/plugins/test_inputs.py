"""A stored result is reused exactly as long as the inputs that its plug-ins read are unchanged."""

import hashlib
import http.server
import os
import shutil
import sqlite3
import subprocess
import sysconfig
import textwrap
import threading
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from nexus_bench.analysis.study import load_study
from nexus_bench.errors import RunnerError
from nexus_bench.harness.input_tracking.journal import Access, append_to_journal, get_signature
from nexus_bench.runner.dependencies.runtime import RuntimeDependencies
from nexus_bench.runner.run_state import attach_run_state
from nexus_bench.spec.matrix import load_matrix
from nexus_bench.workloads.data.inspection import MAX_EXAMPLE_COUNT
from nexus_bench.workloads.digests import compute_digest
from tests.support.cli import read_csv
from tests.support.jobs import create_small_job

NOTHING_REPEATED = "No run was missing.\n"
# `get_scale` is first called in the third step, which the preflight check does not reach.
OPTIMIZER = """
import glob, json, os, pathlib, subprocess, torch

class Scaled(torch.optim.SGD):
    def __init__(self, params, lr=0.1, source=None):
        super().__init__(params, lr)
        self.source, self.step_count = source, 0

    def step(self):
        self.step_count += 1
        if self.step_count == 3:
            self.param_groups[0]["momentum"] = float(get_scale(self.source)) / 10
        super().step()

def hide(name):
    return name[::-1]

def get_scale(source):
"""


def write_plugin(project, body):
    project.write("plugin.py", OPTIMIZER + textwrap.indent(textwrap.dedent(body), "    "))


def run_matrix(project, *arguments, source="null"):
    """Return the command's messages and the validation loss."""
    matrix = f"matrix: {{optimizer: {{name: 'plugin.py:Scaled', source: {source}}}}}"
    result = project.run(matrix, *arguments)
    assert result.exit_code == 0, result.output
    return result.stderr, read_csv(project.output_directory / "results.csv")[0]["val_loss"]


def write_text(path, value):
    path.write_text(str(value))


def write_safetensors(path, value):
    save_file({"scale": torch.tensor(value)}, path)


def write_parquet(path, value):
    pyarrow = pytest.importorskip("pyarrow")
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.table({"scale": [value]}), path)


def write_database(path, value):
    with closing(sqlite3.connect(path)) as database:
        database.execute(f"pragma user_version = {value}")


def write_tokenizer(path, value):
    tokenizers = pytest.importorskip("tokenizers")
    vocabulary = {"a" if index == value else str(index): index for index in range(10)}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "a")).save(str(path))


EXTENSION_SOURCE = """
#include <Python.h>
static PyObject *imread(PyObject *self, PyObject *path) {
    FILE *file = fopen(PyUnicode_AsUTF8(path), "rb");
    long value = fgetc(file);
    fclose(file);
    return PyLong_FromLong(value);
}
static PyMethodDef methods[] = {{"imread", imread, METH_O}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "native", 0, -1, methods};
PyMODINIT_FUNC PyInit_native(void) { return PyModule_Create(&module); }
"""


def write_byte_and_extension(path, value):
    path.write_bytes(bytes([value]))
    if not (library := path.parents[1] / "native.so").exists():
        include = sysconfig.get_path("include")
        command = ["cc", "-shared", "-fPIC", "-I", include, "-o", library, "-xc", "-"]
        subprocess.run(command, input=EXTENSION_SOURCE.encode(), check=True)


def toggle_file(path, value):
    path.touch() if value == 9 else path.unlink(missing_ok=True)


# `hide` keeps a path out of the source's literals, so that only its access can reveal it.
FILE_CASES = {
    "outside": ("../shared/a.json", write_text, "return open(hide('nosj.a/derahs/..')).read()"),
    "safetensors": (
        "w/a.st",
        write_safetensors,
        "from safetensors.torch import load_file; return load_file(hide('ts.a/w'))['scale']",
    ),
    "parquet": (
        "w/a.pq",
        write_parquet,
        "import pyarrow.parquet as p; return p.ParquetFile(hide('qp.a/w')).read()[0][0].as_py()",
    ),
    "sqlite": (
        "w/a.db",
        write_database,
        "import sqlite3\n"
        "return next(sqlite3.connect(hide('bd.a/w')).execute('pragma user_version'))[0]",
    ),
    "memory map": (
        "w/a.bin",
        lambda path, value: np.uint8(value).tofile(path),
        "import numpy; return numpy.memmap(hide('nib.a/w'))[0]",
    ),
    "native read of a literal": (
        "w/a.bin",
        lambda path, value: np.uint8(value).tofile(path),
        "return torch.from_file(f'{os.getcwd()}/w/a.bin', size=1, dtype=torch.uint8)",
    ),
    "torch.from_file": (
        "w/a.bin",
        lambda path, value: np.uint8(value).tofile(path),
        "return torch.from_file(hide('nib.a/w'), size=1, dtype=torch.uint8)",
    ),
    "tokenizers": (
        "w/a.tok",
        write_tokenizer,
        "from tokenizers import Tokenizer\n"
        "return Tokenizer.from_file(hide('kot.a/w')).token_to_id('a')",
    ),
    "extension module": (
        "w/a.bin",
        write_byte_and_extension,
        "from native import imread; return imread(hide('nib.a/w'))",
    ),
    "missing": ("w/flag", toggle_file, "return 9 * os.path.exists(hide('galf/w'))"),
    "late import": (
        "late.py",
        lambda path, value: path.write_text(f"SCALE = {value}"),
        "return __import__(hide('etal')).SCALE",
    ),
}
QUICK_CASES = ("outside", "safetensors", "missing")


@pytest.mark.parametrize(
    ("name", "write", "body"),
    [
        pytest.param(*case, id=name, marks=() if name in QUICK_CASES else pytest.mark.slow)
        for name, case in FILE_CASES.items()
    ],
)
def test_edited_input_repeats_run_and_is_reported(project, name, write, body):
    path = project.directory / name
    path.parent.mkdir(exist_ok=True)
    write_plugin(project, body)
    write(path, 1)
    _, first_loss = run_matrix(project)
    assert run_matrix(project) == (NOTHING_REPEATED, first_loss)
    write(path, 9)
    messages, second_loss = run_matrix(project)
    assert f"Repeating 1 run. Changed: file:{name}." in messages
    assert second_loss != first_loss


def test_reverting_edit_or_moving_project_reuses_first_result(project):
    write_plugin(project, "return 9 * len(glob.glob(hide('*/w')))")
    (project.directory / "w").mkdir()
    _, first_loss = run_matrix(project)
    added = project.write("w/new", "")
    messages, second_loss = run_matrix(project)
    assert ("Changed: listing:w." in messages, second_loss != first_loss) == (True, True)
    added.unlink()
    project.directory = shutil.copytree(project.directory, project.directory.with_name("moved"))
    assert run_matrix(project) == (NOTHING_REPEATED, first_loss)


def test_every_file_below_a_directory_option_is_an_input(project):
    write_plugin(
        project, "return torch.from_file(source + hide('b/a/'), size=1, dtype=torch.uint8)"
    )
    weights = project.write("../weights/a/b", "\x01")
    _, first_loss = run_matrix(project, source=weights.parents[1])
    os.utime(weights, (0, 0))
    assert run_matrix(project, source=weights.parents[1]) == (NOTHING_REPEATED, first_loss)
    weights.write_text("\x09")
    messages, second_loss = run_matrix(project, source=weights.parents[1])
    assert ("directory:../weights" in messages, second_loss != first_loss) == (True, True)
    assert str(project.directory.parent) not in str(project.load_records())


def test_environment_variable_is_input_with_unguessable_digest(project, monkeypatch):
    write_plugin(project, "return os.getenv(hide('NIP'), 1)")
    _, first_loss = run_matrix(project)
    for name, value in {"UNRELATED": "1", "NCCL_DEBUG": "INFO", "TORCHELASTIC_X": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", os.pathsep.join(reversed(os.get_exec_path())))
    assert run_matrix(project) == (NOTHING_REPEATED, first_loss)

    monkeypatch.setenv("PIN", "9")
    messages, second_loss = run_matrix(project)
    assert ("Changed: environment:PIN." in messages, second_loss != first_loss) == (True, True)
    for guess in (compute_digest("9"), hashlib.sha256(b"9").hexdigest()[:16]):
        assert guess not in str(project.load_records())


def test_results_from_before_and_after_an_edited_input_are_not_pooled(project):
    write_plugin(project, "return open(hide('elacs')).read()")
    for scale in "19":
        project.write("scale", scale)
        project.output_directory = project.directory / f"out-{scale}"
        run_matrix(project)
    assert len(load_study([project.directory / "out-1", project.directory / "out-9"]).cells) == 2


def test_plugin_outputs_are_not_inputs(project):
    body = """
        import tempfile
        os.makedirs("logs", exist_ok=True)
        with pathlib.Path("logs", "steps.log").open("a") as log:
            log.write("called")
        with tempfile.TemporaryDirectory() as directory:
            torch.save(torch.ones(()), f"{directory}/scale.pt")
            return torch.load(f"{directory}/scale.pt")
    """
    write_plugin(project, body)
    assert [run_matrix(project)[0] for _ in range(2)] == ["1 run finished.\n", NOTHING_REPEATED]


def test_variable_set_by_plugin_does_not_repeat_run(project):
    write_plugin(project, "os.environ['SCALE'] = '1'; return os.environ['SCALE']")
    assert [run_matrix(project)[0] for _ in range(2)] == ["1 run finished.\n", NOTHING_REPEATED]


@pytest.fixture
def server_url(project):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return str(project.directory / "scale")

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


UNTRACKED_CASES = {
    "subprocess": "return subprocess.check_output(['cat', hide('elacs')])",
    "ctypes": "import ctypes; return ctypes.CDLL(None).abs(int(open('scale').read()))",
    "os.environ": "dict(os.environ); return open('scale').read()",
    "VideoCapture": "VideoCapture = open; return VideoCapture(hide('elacs')).read()",
    "network": """
        from urllib.request import ProxyHandler, build_opener
        return build_opener(ProxyHandler({})).open(source).read()
    """,
}


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=() if kind == "subprocess" else pytest.mark.slow)
        for kind in UNTRACKED_CASES
    ],
)
def test_result_with_untracked_inputs_is_reused_only_on_request(project, server_url, kind):
    write_plugin(project, UNTRACKED_CASES[kind])
    project.write("scale", "1")
    _, first_loss = run_matrix(project, source=f"'{server_url}'")
    project.write("scale", "9")
    messages, second_loss = run_matrix(project, source=f"'{server_url}'")
    assert (f"cannot be tracked: {kind}." in messages, second_loss != first_loss) == (True, True)
    reused = run_matrix(project, "--reuse-untracked", source=f"'{server_url}'")
    assert reused == (NOTHING_REPEATED, second_loss)


@pytest.mark.slow
def test_edit_outside_inspected_sample_repeats_run(project):
    project.write(
        "plugin.py",
        """
        import numpy

        def load(split):
            tokens = numpy.load("ypn.snekot"[::-1])
            return [(row, row) for row in tokens[: None if split == "train" else 4]]
        """,
    )
    tokens = np.random.default_rng(0).integers(8, size=(3 * MAX_EXAMPLE_COUNT, 2))
    for value in (0, 1):
        tokens[4] = value  # the inspection reads rows 0, 3, 6 and so on
        np.save(project.directory / "tokens.npy", tokens)
        result = project.run("matrix: {data: 'plugin.py:load'}")
    assert "Repeating 1 run. Changed: file:tokens.npy." in result.stderr


def test_tracking_lets_shutil_copy_a_symbolic_link(project):
    project.write("target", "")
    (project.directory / "link").symlink_to("target")
    body = """
        import shutil, tempfile
        with tempfile.TemporaryDirectory() as directory:
            shutil.copy2("link", directory, follow_symlinks=False)
        return 1
    """
    write_plugin(project, body)
    assert float(run_matrix(project)[1]) > 0


def test_input_edited_between_runs_stops_sweep(tmp_path):
    config, dependencies = tmp_path / "config", RuntimeDependencies(tmp_path)

    def read_config(text):
        config.write_text(text)
        return {Access("read", str(config), get_signature("read", str(config)))}

    dependencies.collect(read_config("1"))
    with pytest.raises(RunnerError, match="config changed during the sweep"):
        dependencies.collect(read_config("22"))


def test_dataset_files_are_recorded_as_their_directory(tmp_path):
    paths = [tmp_path / f"images/{index % 20}/{index}.png" for index in range(200)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(path.name)
    stored = RuntimeDependencies(tmp_path).collect({Access("read", str(p)) for p in paths[::3]})
    assert list(stored) == ["directory:images"]
    assert not RuntimeDependencies(tmp_path).find_changes(stored)
    paths[0].write_text("edited")
    assert list(RuntimeDependencies(tmp_path).find_changes(stored)) == ["directory:images"]


def test_path_with_user_name_is_stored_as_opaque_id(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "alice"))
    config = tmp_path / "alice/config.json"
    config.parent.mkdir()
    config.write_text("1")
    stored = RuntimeDependencies(tmp_path / "project").collect({Access("read", str(config))})
    assert "alice" not in str(stored)
    assert not RuntimeDependencies(tmp_path / "project").find_changes(stored)
    assert RuntimeDependencies(tmp_path / "moved").find_changes(stored)
    config.write_text("2")
    assert RuntimeDependencies(tmp_path / "project").find_changes(stored)


def test_checkpoint_resumes_only_with_unchanged_inputs(project, monkeypatch):
    project.write("plugin.py", "")
    (cell,) = load_matrix(project.write("m.yaml", "base: {model: 'plugin.py:build'}")).cells
    job = replace(create_small_job("convergence"), settings=cell.settings)

    def start_run(width):
        monkeypatch.setenv("WIDTH", width)
        started = attach_run_state(job, project.directory, "a" * 20, set(), reuse_untracked=False)
        access = Access("environment", "WIDTH", get_signature("environment", "WIDTH"))
        append_to_journal(started.input_journal, "rank-0", [access])
        started.checkpoint_directory.mkdir(exist_ok=True)
        return started.checkpoint_directory

    first, second, third = map(start_run, ("16", "32", "16"))
    assert first == third != second
