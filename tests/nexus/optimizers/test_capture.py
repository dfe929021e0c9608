"""Captured optimizer steps, with a replay of recorded operators in place of a CUDA graph."""

import pytest
import torch

from nexus._torch import OperatorMode, disable_dispatch_modes, get_mutated_arguments, tree_flatten
from nexus.training.optimizers import Lion, Prodigy
from nexus.training.optimizers.capture import CapturedStep
from tests.support.multi_tensor import check_captured_steps
from tests.support.optimizers import OPTIMIZERS, make_params, run_steps


class OperatorGraph(OperatorMode):
    """Records operators with their arguments and result buffers, as a CUDA graph does."""

    def __init__(self):
        super().__init__()
        self.calls, self.backups = [], []

    def dispatch_operator(self, op, args, kwargs):
        mutated = tree_flatten(get_mutated_arguments(op, args, kwargs))[0]
        self.backups += [(tensor, tensor.clone()) for tensor in mutated]
        result = op(*args, **kwargs)
        if mutated or (torch.is_tensor(result) and not op.is_view):
            self.calls.append((op, args, kwargs, None if mutated else result))
        return result

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, result in self.calls:
            values = op(*args, **kwargs)
            if result is not None:
                result.copy_(values)


def capture_operators(function):
    with OperatorGraph() as graph:
        function()
    with torch.no_grad():
        for tensor, backup in reversed(graph.backups):  # a capture executes nothing
            tensor.copy_(backup)
    return graph.replay


@pytest.mark.parametrize("name", [n for n, each in OPTIMIZERS.items() if each.func.is_capturable])
def test_replays_equal_eager_steps(name, monkeypatch):
    write_buffer = CapturedStep._write_buffer

    def write_on_host(*args):  # a CUDA graph does not record operators on host tensors
        with disable_dispatch_modes():
            return write_buffer(*args)

    monkeypatch.setattr(CapturedStep, "_write_buffer", write_on_host)
    check_captured_steps(name, False, "cpu", capture_operators)


def test_capture_needs_a_capturable_optimizer_with_unchanged_state():
    with pytest.raises(ValueError, match="Prodigy cannot be captured"):
        CapturedStep(Prodigy(make_params()))
    optimizer = Lion(make_params())
    with pytest.raises(ValueError, match="only after an eager step"):
        CapturedStep(optimizer)
    run_steps(optimizer, 1)
    captured = CapturedStep(optimizer)
    run_steps(optimizer, 1)
    assert captured.is_valid
    optimizer.load_state_dict(optimizer.state_dict())
    with pytest.raises(RuntimeError, match="capture again"):
        captured.prepare_replay()
