"""Compares each tensor that a recomputation saves with the one that the forward pass saved.

Both passes compute their fingerprints in one batch when they end, so the saved-tensor hooks run no
operator. A block's first passes, and one in every `CHECKSUM_INTERVAL` later, compare checksums of
all elements. The others compare samples.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import sqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from nexus._torch import call_without_modes, get_version_counter, get_view_base
from nexus.training.gradient_methods.recompute.fingerprints import (
    TensorLayout,
    compute_checksum,
    compute_finite_checksum,
    compute_relative_error,
    get_layout,
    get_value_tensors,
    sample_elements,
)
from nexus.training.gradient_methods.recompute.mismatch import (
    describe_mismatch,
    is_capturing,
    is_host,
    report_mismatch,
)
from nexus.training.gradient_methods.storage import iter_tensors

INITIAL_PASS_COUNT = 3  # these wait for a GPU's result, so that a mismatch is a Python exception
CHECKSUM_INTERVAL = 100
HOST_TOLERANCE = 1e-5
MIN_DEVICE_TOLERANCE = 1e-3  # a TF32 matmul amplifies a last-bit difference to about this

# These use atomic additions on a GPU, so their result depends on the order of the threads.
ACCUMULATING_FUNCTIONS = (
    *(
        function
        for name in ("index_add", "index_put", "index_reduce", "scatter_add", "scatter_reduce")
        for function in (getattr(torch, name), getattr(Tensor, name), getattr(Tensor, f"{name}_"))
    ),
    torch.conv_transpose1d,
    torch.conv_transpose2d,
    torch.conv_transpose3d,
)
_ACCUMULATING_NAMES = frozenset(function.__name__ for function in ACCUMULATING_FUNCTIONS)
# These turn a rounding difference into a different index.
_SELECTING_FUNCTIONS = frozenset({"topk", "sort", "argsort", "argmax", "argmin", "multinomial"})
# Without a function mode, a frozen `nn.MultiheadAttention` runs a fused kernel instead of this.
_MODE_DEPENDENT_FUNCTION = "multi_head_attention_forward"
OBSERVED_FUNCTIONS = _ACCUMULATING_NAMES | _SELECTING_FUNCTIONS | {_MODE_DEPENDENT_FUNCTION}
# These save workspaces that are partly uninitialized, or statistics that training does not read.
_WORKSPACE_FUNCTIONS = frozenset(
    {"batch_norm", "instance_norm", "embedding_bag", "ctc_loss", "rrelu", "rrelu_"}
    | {"lstm", "gru", "rnn_tanh", "rnn_relu"}
)
# These save a mean, which is only rounding error if the input is already centered.
_CENTRING_FUNCTIONS = frozenset({"layer_norm", "group_norm"})
# On a GPU, these save an uninitialized total weight for spatial inputs with reduction="none".
_NLL_FUNCTIONS = frozenset({"cross_entropy", "nll_loss"})
# These save tensors in which -inf is an ordinary value.
_LOG_DOMAIN_FUNCTIONS = frozenset(
    {"log_softmax", "logsumexp", "logaddexp", "logcumsumexp", "cross_entropy", "nll_loss", "amax"}
)


@dataclass
class VerificationSchedule:
    """Counts the verified recomputations of one block, which determine how the next is verified."""

    pass_count: int = 0

    @property
    def is_initial(self) -> bool:
        return self.pass_count < INITIAL_PASS_COUNT and not is_capturing()

    @property
    def needs_checksums(self) -> bool:
        return self.is_initial or not (self.pass_count % CHECKSUM_INTERVAL or is_capturing())


# The saved tensor's index, the index among its value tensors, and how that one was read.
_Source = tuple[int, int, TensorLayout, Callable[[Tensor, TensorLayout], Tensor]]


class _FingerprintBatch(NamedTuple):
    """The concatenated fingerprints of tensors with the same device, dtype and tolerance."""

    dtype: torch.dtype
    sources: tuple[_Source, ...]
    sizes: list[int]
    values: Tensor


class RecomputeVerifier:
    """Holds the fingerprints of one checkpointed call. `name` identifies the call in errors."""

    def __init__(self, name: str, schedule: VerificationSchedule) -> None:
        self.name, self._schedule = name, schedule
        self.function: tuple[str, Any] = "", ()  # the running torch function, and its arguments
        self.is_reproducible = True  # False after atomic additions on a GPU
        # Compiled code, which saves tensors outside any torch function, has a guard on the modes.
        self.depends_on_function_mode = False
        self._has_accumulated = self._has_diverged = False
        self._pending: list[tuple[int, Tensor, int, str, bool]] = []
        self._aliases: list[tuple[int, int]] = []  # a saved tensor, and an earlier identical view
        # By device, and by whether they follow an accumulation.
        self._batches: dict[tuple[torch.device, bool], list[_FingerprintBatch]] = defaultdict(list)

    def observe_function(self, name: str, args: Any) -> None:
        """Record that the forward pass ran `name`, one of `OBSERVED_FUNCTIONS`, on `args`."""
        if name in _ACCUMULATING_NAMES:
            self.observe_accumulation(args)
        elif name == _MODE_DEPENDENT_FUNCTION:
            self.depends_on_function_mode = True
        elif not self.is_reproducible:
            self._has_diverged = True

    def observe_accumulation(self, args: Any) -> None:
        """Record that one of `ACCUMULATING_FUNCTIONS` ran on `args`."""
        if (
            args
            and args[0].is_floating_point()
            and not torch.are_deterministic_algorithms_enabled()
        ):
            self._has_accumulated = True
            if not is_host(args[0].device):
                self.is_reproducible = False

    def record(self, index: int, tensor: Tensor) -> None:
        """Hold the forward pass's saved tensor number `index` until `fingerprint_pending`."""
        name, args = self.function
        if not name:
            self.depends_on_function_mode = True
        if not self._has_diverged and (
            tensor.requires_grad or self._is_defined(tensor, name, args)
        ):
            version = get_version_counter(tensor)
            self._pending.append((index, tensor, version, name, self._has_accumulated))

    def fingerprint_pending(self) -> None:
        """Replace the recorded tensors with their fingerprints."""
        if self._pending:
            call_without_modes(self._fingerprint_pending)

    def discard_pending(self) -> None:
        """Release the recorded tensors, which form a reference cycle through their graph."""
        self._pending = []

    def verify(self, recomputed: Sequence[Tensor]) -> None:
        """Report an error if a tensor in `recomputed` differs by more than rounding explains."""
        call_without_modes(self._verify_with_aliases, recomputed)
        self._schedule.pass_count += 1

    def _fingerprint_pending(self) -> None:
        groups, needs_checksums = defaultdict(list), self._schedule.needs_checksums
        pending, self._pending = self._pending, []
        by_address: dict[int, tuple[int, Tensor]] = {}
        for index, tensor, version, name, after_accumulation in pending:
            if get_version_counter(tensor) != version:  # plain autograd rejects such a tensor
                continue
            for part_index, part in enumerate(get_value_tensors(tensor)):
                is_log = name in _LOG_DOMAIN_FUNCTIONS
                if part is tensor and not (is_log or part.is_quantized):
                    first_index, first = by_address.setdefault(part.data_ptr(), (index, part))
                    if first_index != index and _is_same_view(part, first):
                        self._aliases.append((index, first_index))
                        continue
                dtype, layout = part.dtype, get_layout(part.shape, part.stride())
                # Rounding can flip a single quantized element, which only a checksum averages out.
                if needs_checksums or after_accumulation or dtype.is_complex or part.is_quantized:
                    read = compute_finite_checksum if is_log else compute_checksum
                else:
                    read = sample_elements
                source = index, part_index, layout, read
                groups[part.device, after_accumulation, dtype].append((source, read(part, layout)))
        for (device, after_accumulation, dtype), group in groups.items():
            sources, fingerprints = zip(*group, strict=True)
            sizes = list(map(Tensor.numel, fingerprints))
            batch = _FingerprintBatch(dtype, sources, sizes, torch.cat(fingerprints))
            self._batches[device, after_accumulation].append(batch)

    def _verify_with_aliases(self, recomputed: Sequence[Tensor]) -> None:
        self._verify(recomputed)
        for index, first_index in self._aliases:
            if not _is_same_view(recomputed[index], recomputed[first_index]):
                substituted = list(recomputed)
                substituted[first_index] = recomputed[index]
                self._verify(substituted)

    def _verify(self, recomputed: Sequence[Tensor]) -> None:
        for (device, after_accumulation), batches in self._batches.items():
            expected = [batch.values for batch in batches]
            actual = [self._fingerprint_recomputed(batch, recomputed) for batch in batches]
            if not (is_host(device) and all(map(torch.equal, expected, actual))):
                sizes = [size for batch in batches for size in batch.sizes]
                error = compute_relative_error(expected, actual, sizes)
                tolerance = self._get_tolerance(device, after_accumulation)
                report_mismatch(self.name, error, tolerance, may_wait=self._schedule.is_initial)

    def _fingerprint_recomputed(
        self, batch: _FingerprintBatch, recomputed: Sequence[Tensor]
    ) -> Tensor:
        fingerprints = []
        for index, part_index, layout, read in batch.sources:
            if part_index >= len(parts := get_value_tensors(recomputed[index])):
                difference = "saved a tensor of another size"
                raise CheckpointError(describe_mismatch(self.name, difference))
            part = parts[part_index]
            if part.shape != layout.shape or part.dtype is not batch.dtype:
                difference = (
                    f"saved {part.shape} of {part.dtype}, not {layout.shape} of {batch.dtype}"
                )
                raise CheckpointError(describe_mismatch(self.name, difference))
            fingerprints.append(read(part, layout))
        return torch.cat(fingerprints)

    def _get_tolerance(self, device: torch.device, after_accumulation: bool) -> float:
        dtypes = (batch.dtype for batches in self._batches.values() for batch in batches)
        floats = [dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1]
        eps = max((torch.finfo(dtype).eps for dtype in floats), default=0.0)
        tolerance = HOST_TOLERANCE if is_host(device) else max(MIN_DEVICE_TOLERANCE, 4 * eps)
        return max(tolerance, sqrt(eps)) if after_accumulation else tolerance

    def _is_defined(self, tensor: Tensor, name: str, args: Any) -> bool:
        """Whether a saved tensor without a gradient must have the same values in both passes."""
        if name in _WORKSPACE_FUNCTIONS or (self._has_accumulated and name in _CENTRING_FUNCTIONS):
            inputs = (
                arg for arg in iter_tensors(args) if arg.ndim > 1 or not arg.is_floating_point()
            )
            return any(get_view_base(tensor) is get_view_base(arg) for arg in inputs)
        if tensor.dtype.is_floating_point:
            return tensor.ndim > 0 or name not in _NLL_FUNCTIONS
        # Fused attention saves an RNG seed that is uninitialized without dropout. It may also run
        # outside any torch function: in compiled code or in a custom `autograd.Function`.
        may_be_attention = not name or "attention" in name or "attn" in name
        is_seed = may_be_attention and tensor.dtype.itemsize == 8 and tensor.numel() < 3
        return self.is_reproducible and not is_seed


def _is_same_view(tensor: Tensor, other: Tensor) -> bool:
    return tensor is other or (tensor.dtype is other.dtype and tensor.is_set_to(other))
