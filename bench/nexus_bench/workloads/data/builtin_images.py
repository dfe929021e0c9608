"""The built-in image dataset: ten shapes with random position, size, color and pixel noise.

Only integer arithmetic is used, so every machine generates the same pixels. A tenth of the labels
are resampled uniformly, which gives the loss a known positive minimum and keeps loss ratios
meaningful.
"""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nexus_bench.workloads.data.types import (
    ArrayExamples,
    Batch,
    Corpus,
    Examples,
    RowIndices,
    Split,
)

Array = NDArray[Any]

IMAGE_SIZE = 32
NOISE_AMPLITUDE = 24  # plus or minus, out of 255
LABEL_NOISE = 0.1

# Whether the pixel at offset (x, y) from the center is in the shape, given |x|, |y| <= r.
SHAPES: dict[str, Callable[[Array, Array, Array], Array]] = {
    "disc": lambda x, y, r: x * x + y * y <= r * r,
    "ring": lambda x, y, r: abs(x * x + y * y - (r - 1) ** 2) <= 2 * r,
    "square": lambda x, y, r: abs(x) <= r,
    "frame": lambda x, y, r: np.maximum(abs(x), abs(y)) >= r - 1,
    "diamond": lambda x, y, r: abs(x) + abs(y) <= r,
    "triangle": lambda x, y, r: 2 * abs(x) <= y + r,
    "plus": lambda x, y, r: np.minimum(abs(x), abs(y)) <= 1,
    "cross": lambda x, y, r: abs(abs(x) - abs(y)) <= 1,
    "rows": lambda x, y, r: y % 4 < 2,
    "columns": lambda x, y, r: x % 4 < 2,
}

_WRONG_LABEL_PROBABILITY = LABEL_NOISE / len(SHAPES)
BEST_ACCURACY = 1 - LABEL_NOISE + _WRONG_LABEL_PROBABILITY
SHAPES_ENTROPY = -BEST_ACCURACY * math.log(BEST_ACCURACY) - (1 - BEST_ACCURACY) * math.log(
    _WRONG_LABEL_PROBABILITY
)


def normalize_pixels(pixels: Array) -> NDArray[np.float32]:
    """Scale 8-bit `pixels` to approximately zero mean and unit variance."""
    return (pixels.astype(np.float32) - np.float32(128)) / np.float32(64)


class ImageExamples(ArrayExamples):
    """Images stored as uint8, and normalized when read."""

    def get_batch(self, rows: RowIndices, seed: int = 0) -> Batch:
        return normalize_pixels(self.inputs[rows]), self.targets[rows]


@dataclass(frozen=True, eq=False)
class ImageCorpus(Corpus):
    train: ImageExamples
    validation: ImageExamples

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for split in (self.train, self.validation):
            digest.update(split.inputs.tobytes() + split.targets.astype(np.uint8).tobytes())
        return digest.hexdigest()[:16]

    @property
    def vocab_size(self) -> int:
        return len(SHAPES)

    def load_examples(self, split: Split, seq_len: int) -> Examples:
        return self.train if split == "train" else self.validation


@cache
def generate_shapes() -> ImageCorpus:
    rng = np.random.RandomState(0)  # NumPy keeps this generator's stream stable
    return ImageCorpus(train=_generate_images(8192, rng), validation=_generate_images(1024, rng))


def _generate_images(count: int, rng: np.random.RandomState) -> ImageExamples:
    def sample_integers(low: Any, high: Any, *shape: int) -> Array:
        return rng.randint(low, high, (count, *shape), dtype=np.int16)

    labels, radius = sample_integers(0, len(SHAPES)), sample_integers(5, 11, 1, 1)
    coordinates = np.arange(IMAGE_SIZE, dtype=np.int16)
    x, y = (
        axis - sample_integers(radius, IMAGE_SIZE - radius, 1, 1)
        for axis in (coordinates, coordinates[:, None])
    )
    inside = (abs(x) <= radius) & (abs(y) <= radius)
    for label, contains in enumerate(SHAPES.values()):
        rows = labels == label
        inside[rows] &= contains(x[rows], y[rows], radius[rows])

    color_range = 256 - 2 * NOISE_AMPLITUDE
    background = sample_integers(0, color_range, 3, 1, 1)
    contrast = sample_integers(color_range // 4, 3 * color_range // 4, 3, 1, 1)
    foreground = (background + contrast) % color_range
    pixels = np.where(inside[:, None], foreground.astype(np.uint8), background.astype(np.uint8))
    pixels += rng.randint(0, 2 * NOISE_AMPLITUDE + 1, pixels.shape, dtype=np.uint8)
    is_resampled = rng.random_sample(count) < LABEL_NOISE
    labels = np.where(is_resampled, sample_integers(0, len(SHAPES)), labels)
    return ImageExamples(pixels, labels.astype(np.int64))
