"""The digests that say whether two validation losses have a common scale."""

import sys
import textwrap

import numpy as np
import pytest

from nexus_bench.harness.score_digests import hash_examples, hash_scorer
from nexus_bench.harness.workload import Workload
from nexus_bench.workloads.data.types import ArrayExamples
from tests.support.jobs import create_small_job

SCORER_SOURCE = '''
    import torch
    import scorer_helpers

    WIDTH = 16
    WEIGHTS = torch.tensor([1.0, 2.0])
    criterion = torch.nn.CrossEntropyLoss(label_smoothing=0.0)

    def build_model():
        return torch.nn.Linear(WIDTH, 2)

    class Penalty:
        def __init__(self, weight):
            self.weight = weight

        def __call__(self, value):
            return self.weight * value.square()

    penalty = Penalty(0.25)

    @torch.enable_grad()
    def compute_loss(model, batch, scale=1.5):
        """A docstring."""
        from scorer_lazy import OFFSET

        value = criterion(model(batch[0]) * WEIGHTS, batch[1])  # a comment
        return scorer_helpers.reduce(value) * scale + penalty(value) + OFFSET
'''
FILES = {
    "scorer.py": textwrap.dedent(SCORER_SOURCE),
    "scorer_helpers.py": "UNRELATED = 3\n\ndef reduce(value):\n    return value.mean()\n",
    "scorer_lazy.py": "OFFSET = 7\n",
}


@pytest.fixture
def hash_edited_scorer(tmp_path_factory, monkeypatch):
    def hash_in_new_directory(old="", new="", options=""):
        directory = tmp_path_factory.mktemp("checkout")
        assert any(old in text for text in FILES.values())
        for name, text in FILES.items():
            (directory / name).write_text(text.replace(old, new))
        with monkeypatch.context() as patch:
            patch.chdir(directory)
            patch.setattr(sys, "path", list(sys.path))
            patch.setattr(sys, "dont_write_bytecode", True)
            job = create_small_job(
                "convergence", loss=f"{{name: 'scorer.py:compute_loss'{options}}}"
            )
            digest = hash_scorer(job.settings)
        for name in ("scorer", "scorer_helpers"):
            sys.modules.pop(name, None)
        return digest

    return hash_in_new_directory


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("", "", True),
        ("WIDTH = 16", "WIDTH = 32", True),
        ("Linear(WIDTH, 2)", "Linear(WIDTH, 2, bias=False)", True),
        ("UNRELATED = 3", "UNRELATED = 4", True),
        ("A docstring", "Other words", True),
        ("# a comment", "", True),
        ("* scale", "/ scale", False),
        ("scale=1.5", "scale=1.0", False),
        ("[1.0, 2.0]", "[1.0, 3.0]", False),
        ("smoothing=0.0", "smoothing=0.1", False),
        ("value.mean()", "value.sum()", False),
        ("Penalty(0.25)", "Penalty(0.5)", False),
        ("value.square()", "value.abs()", False),
        ("OFFSET = 7", "OFFSET = 8", False),
    ],
)
def test_scorer_digest_covers_only_what_the_function_uses(hash_edited_scorer, old, new, is_same):
    assert (hash_edited_scorer(old, new) == hash_edited_scorer()) == is_same


def test_scorer_digest_covers_options_unless_the_task_scores(hash_edited_scorer):
    assert hash_edited_scorer(options=", scale: 2") != hash_edited_scorer(options=", scale: 3")
    built_in = hash_scorer(create_small_job("convergence").settings)
    assert hash_edited_scorer(options=", scale: 2, score: task") == built_in


def test_validation_digest_ignores_batching_and_seed():
    def compute_digest(token_count=512, **settings):
        data = {"name": "synthetic", "validation_tokens": token_count}
        return Workload.of(data=data, seq_len=8, **settings).compute_validation_digest()

    expected = compute_digest(batch_size=4)
    assert compute_digest(batch_size=24, accumulation=2, seed=5) == expected
    assert compute_digest(batch_size=6, parallelism={"name": "ddp", "ranks": 3}) == expected
    assert compute_digest(token_count=520, batch_size=4) != expected


def test_validation_digest_covers_every_scored_row_and_no_other():
    tokens, rows = np.arange(400).reshape(100, 4), np.arange(0, 100, 2)
    expected = hash_examples(ArrayExamples(tokens, tokens), rows)
    for row in range(100):
        targets = tokens.copy()
        targets[row, -1] += 1
        assert (hash_examples(ArrayExamples(tokens, targets), rows) == expected) == (
            row not in rows
        )
