"""Checks on a few tokens that parallelizing a language model does not change its output.

A model's code can mix tokens, heads or layers in ways that its module tree does not show.
Parallelizing such a model still trains, but incorrectly. So each kind of parallelism simulates its
ranks in one process and compares the result with the unmodified model. The check uses seeded random
weights: zeros in the real weights could hide a mismatch, a model on the meta device has no weights,
and every rank must reach the same result.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from nexus._torch import is_fake, tree_flatten
from nexus.training._utils.forward_wrapper import wrap_forward
from nexus.training._utils.mesh import CannotSplitError, mesh_of
from nexus.training.mixed_precision.linear import LowPrecisionLinear

_TOKEN_COUNT = 8
_TOLERANCE = 0.01  # above TF32's error, and far below that of an incorrect split
_OFFSET_COUNT = 1024


class ModelSimulator:
    """Runs a model with random weights that are views of one buffer, sized for the largest."""

    def __init__(self, model: nn.Module, device: str) -> None:
        embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
        if not embeddings:
            raise CannotSplitError(
                f"{type(model).__name__} has no nn.Embedding, so it is not a model of tokens"
            )
        generator = torch.Generator(device).manual_seed(0)
        size = max(parameter.numel() for parameter in model.parameters()) + _OFFSET_COUNT
        vectors = torch.randn(size, generator=generator, device=device, dtype=torch.float32)
        matrices = vectors * embeddings[0].embedding_dim ** -0.5
        self.model, self.state = model, {}
        embedding_weights = {embedding.weight for embedding in embeddings}
        for index, (name, tensor) in enumerate([*model.named_parameters(), *model.named_buffers()]):
            buffer = matrices if tensor.ndim > 1 and tensor not in embedding_weights else vectors
            if tensor.is_floating_point() and isinstance(tensor, nn.Parameter):
                tensor = buffer[index % _OFFSET_COUNT :][: tensor.numel()].view(tensor.shape)
            elif tensor.is_meta:
                tensor = torch.ones_like(tensor, device=device)
            self.state[name] = tensor.to(
                device, torch.float32 if tensor.is_floating_point() else None
            )
        vocab_size = embeddings[0].num_embeddings
        self.tokens = torch.randint(
            vocab_size, (1, _TOKEN_COUNT), generator=generator, device=device
        )

    def run_forward(
        self, tokens: Tensor, overrides: Mapping[str, Tensor] | None = None, **kwargs: Any
    ) -> Any:
        return functional_call(self.model, {**self.state, **(overrides or {})}, (tokens,), kwargs)


def check_equivalence(
    model: nn.Module, device: str, technique: str, simulate: Callable[[ModelSimulator], None]
) -> None:
    """Raise `CannotSplitError` if `simulate` raises. Skip a model of fake tensors."""
    if mesh_of(model) is not None:
        raise ValueError(
            f"{technique} must be checked on an unparallelized model, and this one is already "
            "parallelized. Use apply_recipe, which combines parallelisms in the right order."
        )
    if any(map(is_fake, model.parameters())):
        return
    try:
        with (
            _use_unquantized_eval_mode(model),
            torch.no_grad(),
            torch.autocast(device, enabled=False),
        ):
            simulate(ModelSimulator(model, device))
    except Exception as error:
        raise CannotSplitError(
            f"{technique} cannot split this {type(model).__name__}. The equivalence check on "
            f"{_TOKEN_COUNT} tokens failed: {error}"
        ) from error


def list_output_tensors(output: Any) -> list[Tensor]:
    logits = [getattr(output, "logits", None)] if not isinstance(output, Mapping) else []
    return [leaf for leaf in (*logits, *tree_flatten(output)[0]) if isinstance(leaf, Tensor)]


def outputs_match(actual: list[Tensor], expected: list[Tensor]) -> bool:
    return [tensor.shape for tensor in actual] == [tensor.shape for tensor in expected] and all(
        (a.float() - b.float()).norm() <= _TOLERANCE * b.float().norm()
        for a, b in zip(actual, expected, strict=True)
    )


def _run_unquantized_linear(layer: nn.Linear, _: object, x: Tensor) -> Tensor:
    return nn.Linear.forward(layer, x)


@contextmanager
def _use_unquantized_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    # A shard has different quantization scales, and that rounding must not fail the check.
    wrappers = [
        wrap_forward(module, _run_unquantized_linear)
        for module in modes
        if isinstance(module, LowPrecisionLinear)
    ]
    model.eval()
    try:
        yield
    finally:
        for wrapper in wrappers:
            wrapper.remove()
        for module, training in modes.items():
            module.training = training
