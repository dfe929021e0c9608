"""Checkpoints of version 1 that the first release wrote load with all of their state."""

import json
from pathlib import Path

import pytest

from nexus.training import Checkpoints, load_checkpoint
from tests.nexus.checkpoint.stored_runs import EveryOptimizerRun, QuantizedRun, create_batch

DATA = Path(__file__).with_name("data")


def read_values(path):
    """Return every value of a checkpoint by its path, with a tensor as its dtype and checksum."""
    content = json.loads((path / "manifest.json").read_text())["content"]

    def flatten(node, prefix):
        if not isinstance(node, dict) or node.keys() == {"tensor"}:
            yield prefix, node
        else:
            for key, value in node.get("dict", node.items()):
                yield from flatten(value, f"{prefix}/{key}")

    tensors = {
        name: (tensor["dtype"], tensor["shape"], [chunk[-1] for chunk in tensor["pieces"]])
        for name, tensor in content["tensors"].items()
    }
    trees = {"kinds": content["kinds"], "shared": content["shared"], **content["ranks"][0]}
    return tensors | dict(flatten(trees, ""))


@pytest.mark.parametrize(
    ("run_class", "name"), [(QuantizedRun, "quantized"), (EveryOptimizerRun, "every-optimizer")]
)
def test_saving_a_loaded_checkpoint_reproduces_every_stored_value(tmp_path, run_class, name):
    state = run_class(seed=1).state
    load_checkpoint(state, DATA / name)
    expected, actual = read_values(DATA / name), read_values(Checkpoints(tmp_path, state).save())
    # The kernel backend depends on the machine, so it is not restored.
    expected = {key: value for key, value in expected.items() if not key.endswith("/triton")}
    assert len(expected) > 100
    assert {key: actual.get(key, "missing") for key in expected} == expected


def test_quantized_weights_the_health_monitor_and_the_rollback_are_restored():
    run = QuantizedRun(seed=1)
    load_checkpoint(run.state, DATA / "quantized")
    assert (run.state.step, run.state.best) == (8, 0.5)
    assert run.step.evaluate([create_batch(99, 32)]) == pytest.approx(0.68979, abs=2e-3)
    assert [(spike[0], spike[1], spike[3]) for spike in run.rollback.spikes] == [(5, 100.0, 4)]
    assert run.step.optimizer.param_groups[0]["lr"] == pytest.approx(0.004)
    [(check, message)] = run.health.findings()
    assert check == "dead_units"
    assert "0 (12%)" in message


def test_every_optimizer_continues_as_it_did_in_the_first_release():
    run = EveryOptimizerRun(seed=1)
    load_checkpoint(run.state, DATA / "every-optimizer")
    run.train(until=8)
    expected = json.loads((DATA / "every-optimizer-step-8.json").read_text())
    assert run.get_weights() == {name: pytest.approx(w, abs=1e-5) for name, w in expected.items()}
