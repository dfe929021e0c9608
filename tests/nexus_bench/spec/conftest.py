import textwrap

import pytest

from nexus_bench.spec.matrix import load_matrix


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        path = tmp_path / "m.yaml"
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return load_matrix(path, overrides, shown_as="m.yaml")

    return load
