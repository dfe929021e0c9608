"""A Llama-style decoder: pre-norm RMSNorm, rotary positions, SwiGLU, no biases.

Like a user's model, it implements no training technique.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Rotation = tuple[Tensor, Tensor]  # the cosine and sine of each position's rotary angles


class Decoder(nn.Module):
    """A decoder-only transformer that maps token IDs to logits.

    Args:
        layers: The number of blocks.
        width: The hidden size.
        heads: The number of attention heads. It must divide `width`.
        vocab_size: The number of token IDs.
        tied: Whether the output layer shares the embedding's weight.
    """

    supports_bf16_residual = True  # positions and angles do not take the stream's dtype

    def __init__(self, layers: int, width: int, heads: int, vocab_size: int, tied: bool) -> None:
        super().__init__()
        self.head_width = width // heads
        self.embedding = nn.Embedding(vocab_size, width)
        self.blocks = nn.ModuleList(DecoderBlock(width, heads) for _ in range(layers))
        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.head = nn.Linear(width, vocab_size, bias=False)
        if tied:
            self.head.weight = self.embedding.weight
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                # As in GPT-2, so that the residual stream does not grow with depth.
                scale = math.sqrt(2 * layers) if name.endswith(("out.weight", "down.weight")) else 1
                nn.init.normal_(weight, std=0.02 / scale)

    def forward(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        """Return the logits, of shape (batch, length, vocab_size).

        Args:
            tokens: Token IDs, of shape (batch, length).
            positions: Position IDs, of shape (1, length), for a caller that holds a shard of each
                sequence. The default is 0 to length - 1.
        """
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        rotation = compute_rotation(positions, self.head_width)
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, rotation)
        logits: Tensor = self.head(self.norm(x))
        return logits


class DecoderBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(width, eps=1e-5)
        self.attention = Attention(width, heads)
        self.mlp_norm = nn.RMSNorm(width, eps=1e-5)
        self.mlp = SwiGLU(width)

    def forward(self, x: Tensor, rotation: Rotation) -> Tensor:
        x = x + self.attention(self.attention_norm(x), rotation)
        output: Tensor = x + self.mlp(self.mlp_norm(x))
        return output


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head_width = width // heads
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, rotation: Rotation) -> Tensor:
        query, key, value = (
            projection(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(
            apply_rotation(query, rotation), apply_rotation(key, rotation), value, is_causal=True
        )
        output: Tensor = self.out(attended.transpose(1, 2).flatten(2))
        return output


class SwiGLU(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        # With a ratio of 8/3, three matrices have as many parameters as the usual two with a ratio
        # of 4. Llama rounds up to a multiple of 256.
        multiple = 256 if width >= 768 else 32
        hidden_size = multiple * math.ceil(8 * width / 3 / multiple)
        self.gate = nn.Linear(width, hidden_size, bias=False)
        self.up = nn.Linear(width, hidden_size, bias=False)
        self.down = nn.Linear(hidden_size, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down(F.silu(self.gate(x)) * self.up(x))
        return output


def compute_rotation(positions: Tensor, head_width: int) -> Rotation:
    """Compute the angles in each pass: a buffer would be downcast, and broadcast by DDP."""
    frequencies = 10_000 ** -(torch.arange(0, head_width, 2, device=positions.device) / head_width)
    angles = positions[:, None, :, None] * frequencies  # the same for every head
    return angles.cos(), angles.sin()


def apply_rotation(x: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = (part.to(x.dtype) for part in rotation)
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)
