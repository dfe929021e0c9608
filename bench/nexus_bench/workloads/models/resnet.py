"""A ResNet for small images (He et al. 2015, arXiv 1512.03385).

It has three stages, each with twice the channels and half the resolution of the previous one.
"""

import math
from collections.abc import Callable
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

STAGE_COUNT = 3
GROUP_COUNT = 4

NormFactory = Callable[[int], nn.Module]
NORMS: dict[str, NormFactory] = {
    "batch": nn.BatchNorm2d,
    "group": lambda width: nn.GroupNorm(math.gcd(GROUP_COUNT, width), width),
}


class ResNet(nn.Module):
    def __init__(self, classes: int, blocks: int, width: int, channels: int, norm: str) -> None:
        super().__init__()
        self.stem = NormedConvolution(channels, width, 3, 1, NORMS[norm])
        widths = [width] + [width * 2**stage for stage in range(STAGE_COUNT) for _ in range(blocks)]
        self.blocks = nn.ModuleList(ResidualBlock(*pair, NORMS[norm]) for pair in pairwise(widths))
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, images: Tensor) -> Tensor:
        x = F.relu(self.stem(images))
        for block in self.blocks:
            x = block(x)
        logits: Tensor = self.head(x.mean((2, 3)))
        return logits


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, norm: NormFactory) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.first = NormedConvolution(in_channels, out_channels, 3, stride, norm)
        self.second = NormedConvolution(out_channels, out_channels, 3, 1, norm)
        self.shortcut = (
            NormedConvolution(in_channels, out_channels, 1, stride, norm)
            if stride > 1
            else nn.Identity()
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


class NormedConvolution(nn.Module):
    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, stride: int, norm: NormFactory
    ) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False
        )
        self.norm = norm(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.norm(self.convolution(x))
        return output
