"""A training step that replays CUDA graphs, for models that are bound by kernel launches.

One graph holds the forward and backward passes of all micro-batches, and the gradient norm. Another
holds clipping and the update, if the optimizer can be captured. The hooks between them and the
scheduler after them run in Python, as in any step. Each batch signature has its own graphs, and all
of them share one memory pool and one set of gradients.
"""

import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, cast

from torch import Tensor, UntypedStorage, nn
from torch.cuda import CUDAGraph
from torch.optim import Optimizer

from nexus._torch import (
    foreach_copy,
    has_global_step_hooks,
    has_step_hooks,
    iter_inner_tensors,
    list_module_tensors,
    tree_flatten,
    tree_unflatten,
)
from nexus.training.loop.forward_backward import Batches
from nexus.training.loop.graph_capture import CaptureStream, build_capture_error, require_repeatable
from nexus.training.loop.step import TrainingStep
from nexus.training.optimizers.base import RuleOptimizer
from nexus.training.optimizers.capture import CapturedStep

WARM_UP_STEPS = 3  # per signature, for lazy initialization, compilation and autotuning
MAX_SIGNATURES = 16


class _PassesGraph(NamedTuple):
    graph: CUDAGraph
    inputs: list[Tensor]
    loss: Tensor
    grad_norm: Tensor | None
    parameters: list[Tensor]  # those that receive a gradient
    storages: set[UntypedStorage]  # keeps a cache alive that the model replaces for another shape


@dataclass
class _Signature:
    """The graphs for the batches of one structure, shape and dtype."""

    eager_step_count: int = 0
    replay_count: int = 0
    passes: _PassesGraph | None = None
    optimizer_step: CapturedStep | None = None
    update: CUDAGraph | None = None


@dataclass
class _GraphCache:
    """Everything that becomes invalid when `fingerprint` changes."""

    fingerprint: list[object]
    signatures: dict[Hashable, _Signature] = field(default_factory=dict)
    gradients: dict[Tensor, Tensor] = field(default_factory=dict)
    first_graph: CUDAGraph | None = None  # owns the memory pool


class GraphedStep(TrainingStep):
    """A `TrainingStep` that captures itself after `WARM_UP_STEPS` ordinary steps.

    Args:
        model: The model, on one GPU.
        optimizer: The optimizer of the model's parameters.
        **options: The keyword arguments of `TrainingStep`.

    Attributes:
        graph_code_path: Which parts of the latest step were replayed.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer, **options: Any) -> None:
        super().__init__(model, optimizer, **options)
        self.graph_code_path = "nothing"
        self._stream = CaptureStream(self.device)
        self._cache = _GraphCache([])
        self._replayed: _Signature | None = None  # that of the current step, if it has a graph

    @property
    def is_warming_up(self) -> bool:
        """Whether a batch shape that has occurred may still need a capture."""
        signatures = self._cache.signatures.values()
        # The first replay captures the passes, and the second captures the update.
        return not signatures or any(signature.replay_count < 2 for signature in signatures)

    def _run_passes(self, local_batches: Batches) -> tuple[Tensor, Tensor | None]:
        self._replayed, self.graph_code_path = None, "nothing"
        if (fingerprint := self._compute_fingerprint()) != self._cache.fingerprint:
            self._cache = _GraphCache(fingerprint)
        batches = [_unwrap_mapping(batch) for batch in local_batches]
        leaves, structure = tree_flatten(batches)
        signature = self._find_signature((str(structure), *map(self._describe_leaf, leaves)))
        if signature.eager_step_count < WARM_UP_STEPS:
            # A copy can have other strides, which must not cause a compilation during the capture.
            copies = tree_unflatten(_clone_tensors(leaves), structure)
            return self._run_eager_passes(signature, copies)
        passes = signature.passes = signature.passes or self._capture_passes(leaves, structure)

        foreach_copy(passes.inputs, [leaf for leaf in leaves if isinstance(leaf, Tensor)])
        passes.graph.replay()
        signature.replay_count += 1
        for param in passes.parameters:
            param.grad = self._cache.gradients[param]
        self._replayed, self.graph_code_path = signature, "forward and backward"
        # The results are copied, because the caller may keep them past the next replay.
        norm = self._compute_grad_norm() if passes.grad_norm is None else passes.grad_norm.clone()
        return passes.loss.clone(), norm

    def _update_weights(self, loss: Tensor, norm: Tensor | None, local_batches: Batches) -> None:
        update, signature = super()._update_weights, self._replayed
        if signature is None or signature.passes is None or not self._can_capture_update():
            update(loss, norm, local_batches)
            return
        if not (signature.optimizer_step and signature.optimizer_step.is_valid):
            update(loss, norm, local_batches)  # allocates the state that the capture will address
            signature.optimizer_step = CapturedStep(cast(RuleOptimizer, self.optimizer))
            signature.update = None
            return
        if signature.update is None:
            record_update = partial(update, loss, signature.passes.grad_norm, local_batches)
            with signature.optimizer_step.recording():
                signature.update, _ = self._stream.capture(record_update, self._cache.first_graph)
        signature.optimizer_step.prepare_replay()
        signature.update.replay()
        self.graph_code_path = "whole step"

    def _can_capture_update(self) -> bool:
        """Return False if Python decides on the update, observes it, or replaced a gradient."""
        gradients = self._cache.gradients
        return (
            getattr(self.optimizer, "is_capturable", False)
            and not self.scaler.is_enabled()
            and not (has_step_hooks(self.optimizer) or has_global_step_hooks())
            and all(p.grad is gradients.get(p) for p in self._list_parameters())
        )

    def _run_eager_passes(
        self, signature: _Signature, local_batches: Batches
    ) -> tuple[Tensor, Tensor | None]:
        with self._stream.activate():
            result = super()._run_passes(local_batches)
        signature.eager_step_count += 1
        # Lazy initialization may allocate buffers in the first steps, but not in the last.
        before, self._cache.fingerprint = self._cache.fingerprint, self._compute_fingerprint()
        if before != self._cache.fingerprint and self._cache.first_graph:
            self._cache = _GraphCache(self._cache.fingerprint)
        elif before != self._cache.fingerprint and signature.eager_step_count == WARM_UP_STEPS:
            signature.eager_step_count -= 1
            self._clear_gradients()
            raise build_capture_error(
                "the forward pass replaces a parameter or a buffer", "Update it in place"
            )
        return result

    def _capture_passes(self, leaves: list[Any], structure: Any) -> _PassesGraph:
        cache, parameters = self._cache, self._list_parameters()
        static_leaves = _clone_tensors(leaves)
        batches = tree_unflatten(static_leaves, structure)

        def run_passes() -> tuple[Tensor, Tensor | None]:
            self._clear_gradients()  # so that a replay overwrites the gradients
            loss = self._compute_gradients(batches, self.objective.loss)
            # Unscaling changes the scaler's state on the host, so with one the norm comes later.
            return loss, None if self.scaler.is_enabled() else self._compute_grad_norm()

        def record_passes() -> tuple[Tensor, Tensor | None, dict[Tensor, Tensor]]:
            loss, norm = run_passes()
            gradients = {param: param.grad for param in parameters if param.grad is not None}
            if shared := [param for param in gradients if param in cache.gradients]:
                foreach_copy([cache.gradients[p] for p in shared], [gradients[p] for p in shared])
            return loss, norm, gradients

        try:
            check = partial(require_repeatable, run_passes, self.device)
            storages = self._stream.capture(check, cache.first_graph)[1]
            self._clear_gradients()  # they would keep the discarded graph's memory reserved
            graph, (loss, norm, gradients) = self._stream.capture(record_passes, cache.first_graph)
        finally:
            self._clear_gradients()  # no kernel has written them
        cache.first_graph, cache.gradients = cache.first_graph or graph, gradients | cache.gradients
        inputs = [leaf for leaf in static_leaves if isinstance(leaf, Tensor)]
        return _PassesGraph(graph, inputs, loss, norm, list(gradients), storages)

    def _clear_gradients(self) -> None:
        self.model.zero_grad()
        self.optimizer.zero_grad()

    def _find_signature(self, key: Hashable) -> _Signature:
        signatures = self._cache.signatures
        if key in signatures or len(signatures) < MAX_SIGNATURES:
            return signatures.setdefault(key, _Signature())
        warnings.warn(
            f"cuda_graph=True keeps graphs for {MAX_SIGNATURES} batch shapes, and batches of other "
            "shapes run without one. Pad the batches to fewer shapes.",
            stacklevel=4,
        )
        return _Signature()

    def _describe_leaf(self, leaf: object) -> Hashable:
        if leaf is None or isinstance(leaf, bool | int | float | str):
            return type(leaf).__name__, leaf
        if isinstance(leaf, Tensor) and leaf.device == self.device and not leaf.requires_grad:
            return leaf.shape, leaf.dtype
        description = f"an object of type {type(leaf).__name__}"
        if isinstance(leaf, Tensor):
            description = f"a tensor on {leaf.device} with requires_grad={leaf.requires_grad}"
        raise build_capture_error(
            f"a batch holds {description}",
            f"Pass tuples, lists or dicts of tensors on {self.device} that need no gradient",
        )

    def _compute_fingerprint(self) -> list[object]:
        """List what the graphs have fixed and a training loop may change between steps."""
        fingerprint = [self.objective, self.precision, self.switches, self.scaler]
        fingerprint += [self.max_grad_norm, *map(id, self._list_parameters())]
        for module in self.model.modules():
            fingerprint.append(module.training)
            for tensor in list_module_tensors(module):
                fingerprint.append(tensor.requires_grad)
                fingerprint += [inner.data_ptr() for inner in iter_inner_tensors(tensor)]
        return fingerprint


def _clone_tensors(leaves: list[Any]) -> list[Any]:
    return [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]


def _unwrap_mapping(batch: Any) -> Any:
    """Convert a mapping such as transformers' `BatchEncoding`, which torch cannot flatten."""
    return dict(batch) if isinstance(batch, Mapping) else batch
