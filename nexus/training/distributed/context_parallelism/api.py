"""Applies context parallelism to a language model without changing its code.

The model still takes full sequences of tokens. A hook keeps only this rank's tokens and passes
their positions, so the model returns the logits of those tokens. Inside its blocks,
`scaled_dot_product_attention` is replaced by ring attention. That is correct only if no other
operation mixes tokens, which an equivalence check verifies.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nexus.training._utils.forward_wrapper import wrap_forward
from nexus.training._utils.mesh import CannotSplitError, Mesh, require_degree
from nexus.training._utils.module_tree import find_blocks
from nexus.training.distributed.context_parallelism.ring import ring_attention
from nexus.training.distributed.context_parallelism.sequence_sharding import (
    get_sequence_shard,
    get_shard_length,
)
from nexus.training.distributed.equivalence_check import (
    ModelSimulator,
    check_equivalence,
    list_output_tensors,
    outputs_match,
)
from nexus.training.distributed.model_checks import require_no_router_loss

_POSITION_ARGUMENTS = ("positions", "position_ids")
AttentionFunction = Callable[[Tensor, Tensor, Tensor, bool, float | None], Tensor]


@dataclass(frozen=True)
class ContextParallelConfig:
    """Options of context parallelism.

    Args:
        degree: The number of ranks that divide each sequence.
        per_token_loss: Declares that a custom loss is a mean of independent per-token terms, with
            no label shifting and no pooling over the sequence. The loss receives the full inputs,
            but only this rank's targets and logits. A custom loss is rejected without it.
    """

    degree: int
    per_token_loss: bool = False

    def __post_init__(self) -> None:
        require_degree("the context-parallel degree", self.degree)


def apply_context_parallel(model: nn.Module, mesh: Mesh) -> nn.Module:
    """Apply context parallelism in place, before checkpointing and sharding, and return the model.

    Args:
        model: A language model whose `forward` takes `positions` or `position_ids`.
        mesh: The mesh, whose `cp` is the context-parallel degree.

    Raises:
        CannotSplitError: If sharding the sequence would change the model's output.
    """
    plan_context_parallel(model, mesh)()
    return model


def plan_context_parallel(model: nn.Module, mesh: Mesh) -> Callable[[], None]:
    """Run the equivalence check, and return a function that parallelizes `model`."""
    require_no_router_loss(model, "context parallelism")
    signature = _ForwardSignature(model)
    simulate = partial(_simulate_context_parallel, signature)
    check_equivalence(model, mesh.device_type, "context parallelism", simulate)

    def apply() -> None:
        mesh.attach(model)
        hooks = _ContextParallelHooks(signature, mesh, _find_length_limit(model))
        model.register_forward_pre_hook(hooks.shard_inputs, with_kwargs=True)
        for block in _find_unique_blocks(model):
            wrap_forward(block, _AttentionOverride(hooks.compute_attention).run_forward)

    return apply


class _ForwardSignature:
    def __init__(self, model: nn.Module) -> None:
        # A PEFT model forwards its keyword arguments to its base model.
        base = getattr(model, "get_base_model", lambda: model)()
        self.argument_names = list(inspect.signature(base.forward).parameters)
        self.position_argument = next(
            (name for name in _POSITION_ARGUMENTS if name in self.argument_names), ""
        )
        if not self.position_argument:
            raise CannotSplitError(
                f"context parallelism cannot pass token positions to {type(model).__name__}. Give "
                "its forward() an argument `positions` or `position_ids`, of shape (1, tokens)"
            )

    def build_shard_inputs(
        self, full_tokens: Tensor, rank: int, rank_count: int
    ) -> tuple[Tensor, dict[str, Any]]:
        tokens = get_sequence_shard(full_tokens, rank, rank_count)
        positions = torch.arange(full_tokens.shape[1], device=full_tokens.device)[None]
        keywords: dict[str, Any] = {
            self.position_argument: get_sequence_shard(positions, rank, rank_count)
        }
        if "attention_mask" in self.argument_names:
            # Without a mask, Hugging Face treats a gap in the positions as a new document.
            keywords["attention_mask"] = torch.ones_like(tokens)
        if "use_cache" in self.argument_names:
            keywords["use_cache"] = False
        return tokens, keywords


class _ContextParallelHooks:
    def __init__(
        self, signature: _ForwardSignature, mesh: Mesh, length_limit: tuple[str, int] | None
    ) -> None:
        self._signature, self._mesh, self._length_limit = signature, mesh, length_limit
        self._group = mesh.context.get_group()
        self._is_padded = False

    def __reduce__(self) -> tuple[Any, ...]:
        # Omit the process group, which cannot be pickled.
        return type(self), (self._signature, self._mesh, self._length_limit)

    def shard_inputs(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        arguments = dict(zip(self._signature.argument_names, args, strict=False)) | kwargs
        full_tokens = arguments.pop(self._signature.argument_names[0], None)
        extra_tensors = [name for name, value in arguments.items() if isinstance(value, Tensor)]
        if extra_tensors or not isinstance(full_tokens, Tensor) or full_tokens.ndim != 2:
            raise CannotSplitError(
                "under context parallelism the model takes only tokens of shape (batch, length)"
                + (f", not {', '.join(extra_tensors)}" if extra_tensors else "")
                + ". Pad on the right, leave sequences unpacked, and shift labels beforehand."
            )
        length, rank_count = full_tokens.shape[1], self._mesh.cp
        if self._length_limit and length > self._length_limit[1]:
            feature, max_length = self._length_limit
            raise CannotSplitError(
                f"context parallelism takes at most {max_length} tokens on this model, not "
                f"{length}: beyond that its {feature} would act on each rank's tokens alone"
            )
        self._is_padded = get_shard_length(length, rank_count) * rank_count > length
        tokens, keywords = self._signature.build_shard_inputs(
            full_tokens, self._group.rank(), rank_count
        )
        return (tokens,), arguments | keywords

    def compute_attention(
        self, q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float | None
    ) -> Tensor:
        if self._is_padded and not is_causal:
            raise CannotSplitError(
                "non-causal attention would attend to the padding that context parallelism adds. "
                f"Use a sequence length that is a multiple of {2 * self._mesh.cp}"
            )
        return ring_attention(q, k, v, self._group, is_causal=is_causal, scale=scale)


class _AttentionOverride(TorchFunctionMode):
    """Redirects `scaled_dot_product_attention` to `attention_function`."""

    def __init__(self, attention_function: AttentionFunction) -> None:
        super().__init__()
        self._attention_function = attention_function

    def run_forward(
        self, _: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        with self:
            return forward(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = self._call_attention if func is F.scaled_dot_product_attention else func
        return call(*args, **(kwargs or {}))

    def _call_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if attn_mask is not None:
            raise CannotSplitError("ring attention takes no attn_mask; it is either causal or full")
        if dropout_p:
            raise CannotSplitError(
                f"ring attention supports no dropout, but dropout_p={dropout_p}. Set the model's "
                "attention dropout to 0"
            )
        return self._attention_function(query, key, value, is_causal, scale)


def _find_unique_blocks(model: nn.Module) -> list[nn.Module]:
    return list(dict.fromkeys(find_blocks(model))) or [model]


def _find_length_limit(model: nn.Module) -> tuple[str, int] | None:
    """Return the name and the threshold of the lowest length-dependent Hugging Face feature."""
    limits = {}
    for module in model.modules():
        config = getattr(module, "config", None)
        for name in ("sliding_window", "attention_chunk_size"):
            if limit := getattr(config, name, None):
                limits[name] = limit
        if (rope := getattr(module, "rope_type", None)) in ("dynamic", "longrope"):
            options = getattr(config, "rope_parameters", None) or {}
            limits[f"{rope} rotary scaling"] = options.get(
                "original_max_position_embeddings", module.original_max_seq_len
            )
    return min(limits.items(), key=lambda item: item[1], default=None)


@contextmanager
def _override_attention(model: nn.Module, attention_function: AttentionFunction) -> Iterator[None]:
    with ExitStack() as stack:
        for block in _find_unique_blocks(model):
            wrapper = wrap_forward(block, _AttentionOverride(attention_function).run_forward)
            stack.callback(wrapper.remove)
        yield


def _simulate_context_parallel(signature: _ForwardSignature, simulator: ModelSimulator) -> None:
    calls: list[list[Tensor]] = []

    def record_attention(
        q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float | None
    ) -> Tensor:
        out = F.scaled_dot_product_attention(
            q, k, v, is_causal=is_causal, scale=scale, enable_gqa=True
        )
        calls.append([get_sequence_shard(tensor, 0, 2, dim=2) for tensor in (q, k, v, out)])
        return out

    def check_attention(
        q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float | None
    ) -> Tensor:
        *expected, out = calls.pop(0)
        if not outputs_match([q, k, v], expected):
            raise CannotSplitError(
                "its attention inputs differ between a sequence shard and the full sequence, so "
                "it does not use the positions that it is given, or mixes tokens elsewhere too"
            )
        return out

    model = simulator.model
    with _override_attention(model, record_attention):
        full_outputs = list_output_tensors(simulator.run_forward(simulator.tokens))
    if not calls:
        raise CannotSplitError(
            "its blocks never call scaled_dot_product_attention "
            "(with Hugging Face, choose attn_implementation='sdpa')"
        )
    tokens, keywords = signature.build_shard_inputs(simulator.tokens, 0, 2)
    with _override_attention(model, check_attention):
        shard_outputs = list_output_tensors(simulator.run_forward(tokens, **keywords))
    is_per_token = all(tensor.shape[:2] == simulator.tokens.shape for tensor in full_outputs)
    if not is_per_token or not outputs_match(
        shard_outputs, [get_sequence_shard(tensor, 0, 2) for tensor in full_outputs]
    ):
        raise CannotSplitError("it mixes tokens outside attention, or has no output for each token")
