"""A CPU double of a CUDA graph, which records operators and replays them on the same storages.

Like a real graph, it runs no Python on replay, keeps every constant, and leaves no result behind
after its capture.
"""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch import Tensor

from nexus._torch import OperatorMode, get_mutated_arguments, has_python_dispatch, tree_flatten
from tests.support.host_reads import waits_for_device

aten = torch.ops.aten


def _list_tensors(tree):
    return [leaf for leaf in tree_flatten(tree)[0] if isinstance(leaf, Tensor)]


def _get_bytes(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _freeze_layouts(tree):
    """Alias each tensor, because a later operator may change its shape in place."""
    return torch.utils._pytree.tree_map_only(Tensor, Tensor.detach, tree)


class SimulatedGraph(OperatorMode):
    def __init__(self):
        super().__init__()
        self._calls, self._backups, self._host_tensors = [], {}, {}

    def dispatch_operator(self, op, args, kwargs):
        inputs = _list_tensors((args, kwargs))
        if any(map(has_python_dispatch, inputs)):
            return NotImplemented  # the subclass runs operators on its inner tensors
        if any(tensor.is_meta for tensor in inputs) or str(kwargs.get("device")) == "meta":
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:
            self._host_tensors[args[0].untyped_storage().data_ptr()] = args[0]
        if op is aten.copy_.default and args[1].untyped_storage().data_ptr() in self._host_tensors:
            return op(*args, **kwargs)  # host code that stages Python numbers, which runs at once
        if waits_for_device(op, args):
            raise RuntimeError(f"{op} is not permitted when the stream is capturing")
        # BatchNorm's schema does not declare that it updates its running statistics.
        is_norm = op is aten.native_batch_norm.default
        written = inputs if is_norm else _list_tensors(get_mutated_arguments(op, args, kwargs))
        for values in map(_get_bytes, written):
            self._backups.setdefault(values.data_ptr(), (values, values.clone()))
        arguments, result = _freeze_layouts((args, kwargs)), op(*args, **kwargs)
        addresses = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        outputs = dict(enumerate(_list_tensors(_freeze_layouts(result))))
        new = {i: t for i, t in outputs.items() if t.untyped_storage().data_ptr() not in addresses}
        if new or (written and torch.Tag.inplace_view not in op.tags):
            self._calls.append((op, *arguments, new))
        return result

    def undo_capture(self):
        for values, backup in self._backups.values():
            values.copy_(backup)
        for *_, outputs in self._calls:
            for output in outputs.values():
                _get_bytes(output).fill_(255)  # NaN

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, outputs in self._calls:
            results = _list_tensors(op(*args, **kwargs))
            for index, output in outputs.items():
                output.copy_(results[index])


@contextmanager
def _report_capture():
    """Select the paths that transformers and the fused loss take during a capture."""
    with (
        patch("torch.cuda.is_current_stream_capturing", lambda: True),
        patch("nexus.training.losses._linear_logits.can_read_counts", lambda _: False),
    ):
        yield


class SimulatedStream:
    def __init__(self, device):
        self.activate = nullcontext

    def capture(self, function, share_with=None):
        graph = SimulatedGraph()
        try:
            with torch.random.fork_rng([]), _report_capture(), graph:
                return graph, function()
        finally:
            graph.undo_capture()


@contextmanager
def simulate_cuda_graphs():
    """Make `Recipe(cuda_graph=True)` work on a CPU."""
    with (
        patch("nexus.training.loop.graphed_step.CaptureStream", SimulatedStream),
        patch("nexus.training.recipe.is_asynchronous", lambda _: True),
    ):
        yield
