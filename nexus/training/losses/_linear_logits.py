"""Computes a linear head and a per-token loss together, one chunk of tokens at a time.

With a large vocabulary the logits are the largest tensor of a step. Here each chunk's logits are
overwritten with their gradient, which is multiplied into the gradients of the head's inputs and
weights at once. That takes the same three matmuls as a forward and a backward pass, and none for
tokens that are not scored. The backward pass only scales the results.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from nexus._torch import is_fake, is_in_dispatch_mode
from nexus.training._utils.device_profile import get_device_profile
from nexus.training.losses._torch import is_graph_retained

RowIndex = slice | Tensor
# Receives a chunk of the linear layer's output, its tokens' index and mask, and a gradient scale
# (None if no gradient is needed). It overwrites the chunk with the scaled gradient, zero in masked
# rows, and returns one row of loss terms per token.
ChunkLoss = Callable[[Tensor, RowIndex, Tensor | None, float | None], Tensor]

# The loss scale is unknown in the forward pass, and most probabilities would underflow in fp16.
_FP16_GRADIENT_SCALE = 2.0**10
_ROW_MULTIPLE = 128  # the tile height of a GPU matmul


class LogitTransform(NamedTuple):
    """Maps a linear layer's output z to logits: `scale * z`, or `cap * tanh(scale * z)`."""

    scale: float = 1.0
    cap: float | None = None

    @property
    def is_scaled(self) -> bool:
        return isinstance(self.scale, Tensor) or self.scale != 1  # a kernel passes 0-d tensors

    @property
    def max_slope(self) -> float:
        return self.scale * (1.0 if self.cap is None else self.cap)

    def multiply(self, factor: float) -> "LogitTransform":
        if self.cap is None:
            return self._replace(scale=self.scale * factor)
        return self._replace(cap=self.cap * factor)

    def apply(self, outputs: Tensor) -> Tensor:
        scaled = outputs * self.scale if self.is_scaled else outputs
        return scaled if self.cap is None else scaled.tanh() * self.cap

    def scale_gradient_(self, grad: Tensor, logits: Tensor) -> Tensor:
        """Multiply `grad` in place by the slope at `logits`, relative to `max_slope`."""
        return grad if self.cap is None else grad.mul_(1 - (logits / self.cap).square())


@dataclass(frozen=True)
class LinearLogits:
    """The expression `transform(bias + sum(input @ weight.T))`. An adapter adds a term."""

    inputs: tuple[Tensor, ...]  # each of shape (tokens, width)
    weights: tuple[Tensor, ...]  # each of shape (classes, width)
    bias: Tensor | None
    matmul_dtype: torch.dtype
    transform: LogitTransform

    @classmethod
    def from_linear(cls, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Self:
        """Describe `F.linear(hidden, weight, bias)` under the current autocast state."""
        dtype, device_type = hidden.dtype, hidden.device.type
        if torch.is_autocast_enabled(device_type) and dtype != torch.float64:
            dtype = torch.get_autocast_dtype(device_type)
        rows = hidden.reshape(hidden.shape[:-1].numel(), hidden.shape[-1])
        return cls((rows,), (weight,), bias, dtype, LogitTransform())

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return (*self.inputs, *self.weights, *(() if self.bias is None else (self.bias,)))

    def with_operands(self, operands: Sequence[Tensor], term_count: int | None = None) -> Self:
        count = term_count or len(self.inputs)
        inputs, weights = tuple(operands[:count]), tuple(operands[count : 2 * count])
        bias = operands[-1] if len(operands) > 2 * count else None
        return replace(self, inputs=inputs, weights=weights, bias=bias)

    def select_rows(self, index: RowIndex) -> Self:
        return replace(self, inputs=tuple(rows[index] for rows in self.inputs))

    def cast_operands(self) -> Self:
        return self.with_operands([operand.to(self.matmul_dtype) for operand in self.operands])

    def compute_linear_output(self) -> Tensor:
        head = self.cast_operands()
        with torch.autocast(head.inputs[0].device.type, enabled=False):
            output = F.linear(head.inputs[0], head.weights[0], head.bias)
            for rows, weight in zip(head.inputs[1:], head.weights[1:], strict=True):
                output.add_(F.linear(rows, weight))
        return output

    def compute(self) -> Tensor:
        """Return the logits of all tokens, with ordinary autograd."""
        return self.transform.apply(self.compute_linear_output())

    def split_rows(self, row_count: int) -> Iterator[slice]:
        """Divide `row_count` tokens into one or more chunks of about equal size."""
        weight = self.weights[0]
        limit = max(1, get_device_profile(weight.device).head_chunk_numel // len(weight))
        multiple = _ROW_MULTIPLE if limit >= 8 * _ROW_MULTIPLE else 1
        chunk_count = max(1, math.ceil(row_count / (limit // multiple * multiple)))
        size = max(1, math.ceil(row_count / chunk_count / multiple)) * multiple
        return (slice(start, start + size) for start in range(0, max(1, row_count), size))

    def bind(self, function: Callable[["LinearLogits"], Tensor]) -> Callable[..., Tensor]:
        """Return `function` as a function of the operands, without keeping them alive."""
        empty, count = replace(self, inputs=(), weights=(), bias=None), len(self.inputs)
        return lambda *operands: function(empty.with_operands(operands, count))


class HeadGradients(NamedTuple):
    """The gradient of each operand of a `LinearLogits`, up to the common factor `scale`."""

    tensors: list[Tensor | None]
    scale: Tensor


def can_read_counts(tensor: Tensor) -> bool:
    """Return False where shapes must not depend on values: fake tensors, CUDA graph capture."""
    return not (is_fake(tensor) or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))


def compute_mean_terms(
    head: LinearLogits, loss_mask: Tensor, max_scored: int | None, chunk_loss: ChunkLoss
) -> tuple[Tensor, HeadGradients]:
    """Return the mean of each loss term over the scored tokens, and the gradients.

    Args:
        head: The logits.
        loss_mask: Whether each token is scored.
        max_scored: An upper bound on the number of scored tokens. None reads the exact number,
            which waits for the device.
        chunk_loss: Computes the loss terms and the gradient of one chunk.
    """
    needs_grad = [torch.is_grad_enabled() and operand.requires_grad for operand in head.operands]
    scored_count, row_count = loss_mask.sum(), len(loss_mask)
    is_exact = max_scored is None and can_read_counts(loss_mask)
    if is_exact:
        max_scored = int(scored_count)
    selected = None
    if max_scored is not None and max_scored < row_count:
        selected, row_count = loss_mask.argsort(descending=True, stable=True), max_scored
    gradient_scale = _FP16_GRADIENT_SCALE if head.matmul_dtype == torch.float16 else 1.0

    with torch.no_grad(), torch.autocast(loss_mask.device.type, enabled=False):
        # The weights are cast once, and the inputs chunk by chunk.
        head = replace(head.select_rows(slice(0)).cast_operands(), inputs=head.inputs)
        accumulator, chunk_terms = _GradientAccumulator(head, needs_grad), []
        for rows in head.split_rows(row_count):
            index = rows if selected is None else selected[:row_count][rows]
            chunk, mask = head.select_rows(index).cast_operands(), loss_mask[index, None]
            logits = chunk.compute_linear_output()
            terms = chunk_loss(
                logits, index, None if is_exact else mask, gradient_scale * any(needs_grad) or None
            )
            chunk_terms.append(terms.where(mask, 0))
            accumulator.add_chunk(chunk, index, grad=logits)
            del logits  # or two chunks would be alive at once
        sums = torch.cat(chunk_terms).sum(0)
        token_weight = scored_count.clamp(min=1).to(sums.dtype).reciprocal()
        scale = token_weight * (head.transform.max_slope / gradient_scale)
        return sums * token_weight, HeadGradients(accumulator.gradients, scale)


class _GradientAccumulator:
    """Sums the operands' gradients over the chunks. Weight gradients are summed in fp32."""

    def __init__(self, head: LinearLogits, needs_grad: list[bool]) -> None:
        self._needs_grad = needs_grad
        self._sum_dtype = torch.promote_types(head.matmul_dtype, torch.float32)
        dtype = self._sum_dtype if head.matmul_dtype == torch.float16 else head.matmul_dtype
        self.gradients: list[Tensor | None] = [None] * len(needs_grad)
        for position, rows in enumerate(head.inputs):
            if needs_grad[position]:
                self.gradients[position] = rows.new_zeros(rows.shape, dtype=dtype)

    def add_chunk(self, chunk: LinearLogits, index: RowIndex, grad: Tensor) -> None:
        gradients, term_count = self.gradients, len(chunk.inputs)
        for term, (rows, weight) in enumerate(zip(chunk.inputs, chunk.weights, strict=True)):
            if (input_grad := gradients[term]) is not None:
                is_upcast = input_grad.dtype != grad.dtype
                input_grad[index] = _add_matmul(None, grad, weight) if is_upcast else grad @ weight
            if self._needs_grad[position := term_count + term]:
                gradients[position] = _add_matmul(gradients[position], grad.T, rows)
        if chunk.bias is not None and self._needs_grad[-1]:
            total = grad.sum(0, dtype=self._sum_dtype)
            gradients[-1] = total if gradients[-1] is None else gradients[-1].add_(total)


def _add_matmul(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Return `total + left @ right` in at least fp32, in place unless `total` is None."""
    options: dict[str, Any] = {}
    if left.dtype.itemsize == 2 and _has_fp32_output_matmul(left):
        options["out_dtype"] = torch.float32
    elif left.dtype == torch.float16:  # the scaled sum over a chunk could overflow
        left, right = left.float(), right.float()
    elif left.dtype == torch.bfloat16:
        return (left @ right).float() if total is None else total.add_(left @ right)
    if total is None:
        return torch.mm(left, right, **options)
    return torch.addmm(total, left, right, **options, out=total)


def _has_fp32_output_matmul(operand: Tensor) -> bool:
    # torch's FLOP formulas, which dispatch modes call, take no `out_dtype`.
    if not operand.is_cuda or is_in_dispatch_mode():
        return False
    return operand.dtype == torch.float16 or torch.cuda.get_device_capability(operand.device)[0] > 7


class HeadNode(torch.autograd.Function):
    """Makes a result a function of a head's operands in the autograd graph.

    The backward pass scales `gradients`. Without them, or for a second derivative, it
    differentiates `recompute(*operands)`. `parents` get no gradient, but their hooks run: FSDP2 and
    DDP start their backward passes from hooks on the model's output.
    """

    @staticmethod
    def forward(
        ctx: Any,
        create_result: Callable[[], Tensor],
        recompute: Callable[..., Tensor] | None,
        gradients: HeadGradients | None,
        parent_count: int,
        *parents_and_operands: Tensor,
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*parents_and_operands[parent_count:])
        # As saved tensors, the gradients would be offloaded and counted as activations.
        ctx.recompute, ctx.gradients = recompute, gradients
        ctx.dtypes = [operand.dtype for operand in parents_and_operands[parent_count:]]
        return create_result()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return (None,) * len(ctx.needs_input_grad)
        if ctx.gradients is None or torch.is_grad_enabled():
            grads = _differentiate(ctx.recompute, ctx.saved_tensors, grad_output)
        else:
            grads, scale = ctx.gradients
            scale, is_retained = scale * grad_output, is_graph_retained()
            ctx.gradients = ctx.gradients if is_retained else None
            grads = [
                None if grad is None else _scale_gradient(grad, scale, dtype, not is_retained)
                for grad, dtype in zip(grads, ctx.dtypes, strict=True)
            ]
        return *(None,) * (len(ctx.needs_input_grad) - len(grads)), *grads


def _scale_gradient(grad: Tensor, scale: Tensor, dtype: torch.dtype, in_place: bool) -> Tensor:
    if in_place and grad.dtype == dtype:
        return grad.mul_(scale)
    # A 0-d factor would not promote the product to its own dtype.
    return torch.mul(grad, scale[None], out=torch.empty_like(grad, dtype=dtype))


def _differentiate(
    function: Callable[..., Tensor] | None, operands: Sequence[Tensor], grad_output: Tensor
) -> list[Tensor | None]:
    if function is None:
        raise RuntimeError("this loss has no second derivative: use create_graph=False")
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # The inputs may depend on the weights, which are tied. Aliases give partial derivatives.
        aliases = [operand.view_as(operand) for operand in operands]
        result = function(*aliases)
    trainable = [alias for alias in aliases if alias.requires_grad]
    grads = iter(torch.autograd.grad(result, trainable, grad_output, create_graph=create_graph))
    return [next(grads) if alias.requires_grad else None for alias in aliases]


def attach_gradients(
    loss: Tensor,
    head: LinearLogits,
    gradients: HeadGradients,
    parents: Sequence[Tensor],
    recompute: Callable[[LinearLogits], Tensor] | None = None,
) -> Tensor:
    """Return `loss` as a function of the operands of `head`. `HeadNode` explains the rest."""
    function = recompute and head.bind(recompute)
    return cast(
        Tensor,
        HeadNode.apply(loss.clone, function, gradients, len(parents), *parents, *head.operands),
    )
