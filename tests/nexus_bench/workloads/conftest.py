import sys

import pytest

from tests.support.data_samples import save_tiny_model


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return f"hf:{save_tiny_model(tmp_path_factory.mktemp('llama'))}"


@pytest.fixture(autouse=True)
def _isolate_plugin_imports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)
