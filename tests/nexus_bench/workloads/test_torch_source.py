"""The corpus of installed source files."""

import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

from nexus_bench.workloads.data.builtin_text import TEXT_SPLITS
from nexus_bench.workloads.data.torch_source import load_source_corpus

FILE_COUNT = 300


@pytest.fixture
def package(tmp_path):
    """Return a package in which each file has a copy that differs only in whitespace."""
    root = tmp_path / "package"
    (root / "vendored").mkdir(parents=True)
    for index in range(FILE_COUNT):
        (root / f"module_{index}.py").write_text(f"value = {index}\n")
        (root / f"vendored/copy_{index}.py").write_bytes(f"value={index}\r\n".encode())
    (root / "notes.txt").write_text("value = -1\n")
    return root


def read_values(corpus, split):
    return [int(line.split(b"=")[1]) for line in bytes(corpus.get_text(split)).splitlines()]


def test_each_distinct_file_is_in_exactly_one_split(package):
    corpus = load_source_corpus({"package": package})
    splits = [read_values(corpus, split) for split in TEXT_SPLITS]
    assert all(splits)
    assert sorted(value for split in splits for value in split) == list(range(FILE_COUNT))


def test_digest_depends_on_content_and_not_on_location(package, tmp_path):
    corpus = load_source_corpus({"package": package})
    assert load_source_corpus({"package": package}).directory == corpus.directory
    copy = shutil.copytree(package, tmp_path / "copy")
    assert load_source_corpus({"package": copy}).digest == corpus.digest
    (package / "module_7.py").write_text("value = 8000\n")
    assert load_source_corpus({"package": package}).digest != corpus.digest


def test_pickled_corpus_holds_no_text_and_reads_the_same_windows(package):
    corpus = load_source_corpus({"package": package})
    serialized = pickle.dumps(corpus)
    assert b"value" not in serialized
    inputs, targets = pickle.loads(serialized).load_examples("train", 5).get_batch(np.array([1]))
    text = bytes(corpus.get_text("train"))
    assert (inputs.tolist(), targets.tolist()) == ([list(text[5:10])], [list(text[6:11])])


@pytest.mark.slow
def test_installed_source_is_large_and_loads_without_importing_torch():
    script = (
        "import sys; from nexus_bench.techniques.data import TorchSourceSpec\n"
        "assert len(TorchSourceSpec().load_corpus('lm').get_text('train')) > 6e7\n"
        "assert not {'torch', 'sympy', 'scipy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
