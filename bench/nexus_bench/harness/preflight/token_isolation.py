"""Checks which tokens a text model's predictions depend on, whatever its current weights.

A convolution or a recurrence that crosses example boundaries has almost no effect at a small
initialization, and none behind a zero-initialized gate, but grows in training. The checks therefore
run with noise added to small weights, and require an exactly zero gradient across a boundary.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from nexus.training.loop import compute_logits

MAX_PROBE_LENGTH = 64
_TOLERANCE = 1e-3  # relative to the standard deviation of the logits


class DependencyProbe(nn.Module):
    """Runs `model` with perturbed weights, without modifying it or the global RNG state."""

    def __init__(self, model: nn.Module, vocab_size: int) -> None:
        super().__init__()
        self._model, self._vocab_size = model, vocab_size
        self._generator = torch.Generator().manual_seed(0)
        self._weights = {n: self._perturb(p.detach()) for n, p in model.named_parameters()}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        buffers = {name: buffer.clone() for name, buffer in self._model.named_buffers()}
        with torch.random.fork_rng(devices=[]):  # so each call draws the same dropout masks
            return functional_call(self._model, self._weights | buffers, args, kwargs)

    def is_causal(self) -> bool:
        """Return whether the logits of a prefix are independent of the tokens after it."""
        self.eval()
        prefix = self._draw_tokens(8)
        first, second = (
            self._compute_logits(torch.cat((prefix, self._draw_tokens(4)), 1)) for _ in range(2)
        )
        return _are_logits_close(first[:, :8], second[:, :8])

    def isolates_packed_examples(self, seq_len: int) -> bool:
        """Return whether an example in a packed row of `seq_len` tokens trains as it does alone."""
        row_length = max(8, min(seq_len, MAX_PROBE_LENGTH))
        start = row_length // 2 + 1  # of the second example; odd, so that no block size aligns
        example = self._draw_tokens(row_length - start)
        positions = torch.cat((torch.arange(start), torch.arange(row_length - start)))[None]

        def pack_after(neighbor: Tensor) -> dict[str, Tensor]:
            return {"input_ids": torch.cat((neighbor, example), 1), "position_ids": positions}

        row = pack_after(self._draw_tokens(start))
        self.eval()
        if self._has_gradient_before(row, start):
            return False
        if not _are_logits_close(
            self._compute_logits(row)[:, start:], self._compute_logits(example)
        ):
            return False
        # An expert's capacity has no gradient, and may apply only in training. Copies of the
        # example's first token use up the capacity of the experts that it is routed to.
        self.train()
        saturated_row = pack_after(example[:, :1].expand(1, start))
        return _are_logits_close(
            *(self._compute_logits(r)[:, start:] for r in (row, saturated_row))
        )

    def ignores_padding(self, padded: Any, trimmed: Any) -> bool:
        """Return whether an example has the same logits without its padding.

        Args:
            padded: The model's inputs for a short and a long example, in that order.
            trimmed: Its inputs for the short example alone.
        """
        self.eval()
        expected, actual = self._compute_logits(padded), self._compute_logits(trimmed)
        # After one short input, BigBird uses full attention for all later ones.
        is_stateless = _are_logits_close(self._compute_logits(padded), expected)
        return is_stateless and _are_logits_close(actual, expected[:1, : actual.shape[1]])

    def _has_gradient_before(self, row: dict[str, Tensor], start: int) -> bool:
        """Return whether the logits from index `start` depend on an earlier token's embedding."""
        offsets: list[Tensor] = []

        def add_offset(_: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
            if not (inputs and torch.equal(inputs[0], row["input_ids"])):
                return output
            offsets.append(torch.zeros_like(output, requires_grad=True))
            return output + offsets[-1]

        with ExitStack() as hooks, torch.enable_grad():
            for module in self._model.modules():
                if isinstance(module, nn.Embedding):
                    hooks.enter_context(module.register_forward_hook(add_offset))
            logits = compute_logits(self, row)[:, start:]
            direction = torch.randn(logits.shape, generator=self._generator).to(logits)
            if offsets:
                logits.backward(direction, inputs=offsets)
        return any(offset.grad is not None and offset.grad[:, :start].any() for offset in offsets)

    @torch.no_grad()
    def _compute_logits(self, inputs: Any) -> Tensor:
        return compute_logits(self, inputs).float()

    def _draw_tokens(self, count: int) -> Tensor:
        """Sample `count` tokens from the middle of the vocabulary, away from special tokens."""
        low, high = self._vocab_size // 4, self._vocab_size // 2
        return torch.randint(low, high + 1, (1, count), generator=self._generator)

    def _perturb(self, weight: Tensor) -> Tensor:
        """Add noise to a small or partly zero `weight`. Others are not copied, to save memory."""
        if not (weight.is_floating_point() and weight.numel()):
            return weight
        is_matrix = weight.ndim >= 2
        scale = weight.shape[-1] ** -0.5 if is_matrix else 0.1
        is_small = weight.norm() < (0.25 if is_matrix else 0.05) * scale * weight.numel() ** 0.5
        if not is_small and weight.count_nonzero() > 0.99 * weight.numel():
            return weight
        noise = torch.randn(weight.shape, generator=self._generator)
        return weight + scale * (noise if is_matrix else 1 + noise.abs()).to(weight)


def _are_logits_close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).abs().max() <= _TOLERANCE * expected.std())
