"""Finds the operations on CPU tensors that would make the host wait for a GPU."""

import traceback
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor

from nexus._torch import OperatorMode
from nexus.training._utils.host_copy import HostCopy

aten = torch.ops.aten
_SELF = Path(__file__)
_ROOT = _SELF.parents[2]
_WAITING_OPERATORS = {aten._linalg_eigh.default, aten._linalg_check_errors.default}
_DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def waits_for_device(op, args):
    """Return whether the CUDA kernel of `op` makes the host wait."""
    if op in (aten.index.Tensor, aten.index_put_.default, aten.index_put.default):
        return any(index.dtype == torch.bool for index in args[1] if index is not None)
    return op in _WAITING_OPERATORS or bool(_DATA_DEPENDENT_TAGS & set(op.tags))


class _WaitRecorder(OperatorMode):
    def __init__(self):
        super().__init__()
        self.locations = []

    def record_caller(self):
        paths = [Path(frame.filename) for frame in traceback.extract_stack()]
        plumbing = ("_torch.py", "host_copy.py")
        own = [p for p in paths if p.is_relative_to(_ROOT) and "site-packages" not in p.parts]
        self.locations.append([p.name for p in own if p.name not in plumbing and p != _SELF][-1])

    def dispatch_operator(self, op, args, kwargs):
        if waits_for_device(op, args):
            self.record_caller()
        return op(*args, **kwargs)


@contextmanager
def record_host_waits():
    """Yield a list that receives the file name of each wait.

    Reading a `HostCopy` counts only if the copy was also started inside this context.
    """
    recorder, new_copies = _WaitRecorder(), []
    start_copy, tolist, numpy = HostCopy.__init__, Tensor.tolist, Tensor.numpy

    def start_tracked_copy(copy, tensor):
        start_copy(copy, tensor.clone())
        new_copies.append(copy)

    def read_copy(copy):
        if copy in new_copies:
            recorder.record_caller()
        return tolist(copy._values)

    def track(method):  # these methods reach no dispatch mode
        return lambda tensor: (recorder.record_caller(), method(tensor))[1]

    def track_upload(factory):
        """The literal "cpu" means the host, and a `torch.device` stands for the GPU."""

        def create(values, **options):
            if isinstance(options.get("device"), torch.device) and not isinstance(values, Tensor):
                recorder.record_caller()  # a copy from pageable memory waits
            return factory(values, **options)

        return create

    factories = {name: track_upload(getattr(torch, name)) for name in ("tensor", "as_tensor")}
    with (
        patch.multiple(torch, **factories),
        patch.multiple(HostCopy, __init__=start_tracked_copy, tolist=read_copy),
        patch.multiple(Tensor, tolist=track(tolist), numpy=track(numpy), create=True),
        recorder,
    ):
        yield recorder.locations


def defer_health_checks():
    """Return a context in which `HealthMonitor` treats the CPU as it treats a GPU."""
    return patch("nexus.training.monitoring.health.is_asynchronous", lambda _: True)
