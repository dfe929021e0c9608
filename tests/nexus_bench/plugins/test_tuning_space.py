"""The keys of `tune.space` are checked against the signatures of plug-ins."""

import pytest

from tests.support.cli import read_csv

OPTIMIZERS = """
    import torch

    def build_sgd(params, lr=0.1, momentum=0.0):
        return torch.optim.SGD(params, lr=lr, momentum=momentum)

    def forward_options(params, lr=0.1, momentum=0.0, **options):
        return torch.optim.SGD(params, lr=lr, momentum=momentum, **options)
"""


def plan_search(project, optimizers, key):
    project.write("plugin.py", OPTIMIZERS)
    matrix = f"matrix: {{optimizer: [{optimizers}]}}\ntune:\n  space: {{{key}: [0.5]}}"
    return project.run(matrix, "--dry-run")


@pytest.mark.parametrize(
    ("optimizers", "key", "expected"),
    [
        ("adamw, plugin.py:build_sgd", "weight_decy", "optimizer.weight_decay"),
        ("plugin.py:build_sgd", "momentun", "optimizer.momentum"),
        ("adamw, plugin.py:forward_options", "weight_decy", "optimizer.weight_decay"),
        ("plugin.py:forward_options", "momentm", "optimizer.momentum"),
    ],
)
def test_misspelled_key_is_error_with_its_line(project, optimizers, key, expected):
    result = plan_search(project, optimizers, key)
    assert result.exit_code == 2
    assert f'm.yaml:13: no tuned cell has an unset option "{key}"' in result.output
    assert f'Did you mean "{expected}"?' in result.output


@pytest.mark.parametrize(
    ("optimizers", "key"),
    [("adamw, plugin.py:build_sgd", "momentum"), ("plugin.py:forward_options", "dampening")],
)
def test_key_that_only_a_plugin_accepts_is_searched(project, optimizers, key):
    result = plan_search(project, optimizers, key)
    assert result.exit_code == 0, result.output
    assert "tuning" in result.output


MODEL = """
    from torch import nn

    def build_model(vocab_size, size=8, dropout=0.0):
        layers = nn.Embedding(vocab_size, size), nn.Dropout(dropout), nn.Linear(size, vocab_size)
        return nn.Sequential(*layers)

    def compute_loss(model, batch, weight=1.0):
        return weight * sum(p.square().mean() for p in model.parameters())
"""


def run_model_search(project, space, *arguments):
    project.write("plugin.py", MODEL)
    axes = "{model: plugin.py:build_model, steps: 2}"
    return project.run(f"matrix: {axes}\ntune: {{trials: 4, space: {{{space}}}}}", *arguments)


def test_option_of_a_model_and_clip_reach_the_runs(project):
    space = "lr: [0.01], model.dropout: [0.5], clip: [1e-9]"
    assert run_model_search(project, space, "--set", "tune.trials=3").exit_code == 0
    rows = read_csv(project.output_directory / "trials.csv")
    assert {row["model.dropout"] for row in rows} == {"0.0", "0.5"}
    assert {row["clip"] for row in rows} == {"1.0", "1e-09"}
    assert len({row["val_loss"] for row in rows}) == 3


@pytest.mark.parametrize(
    ("space", "override", "expected"),
    [
        ("model.size: [64]", "seeds=1", "64 changes the size of the model"),
        ("loss.weight: [0.1]", "loss=plugin.py:compute_loss", "the loss scores itself"),
    ],
)
def test_option_whose_losses_do_not_compare_is_rejected(project, space, override, expected):
    result = run_model_search(project, space, "--set", override)
    assert (result.exit_code, expected in result.output) == (2, True), result.output
