"""A model's image preprocessing, and the 8-bit form in which its results are stored.

Preprocessing resizes and crops an 8-bit image, and then maps each channel's values affinely. The
results for a black and a white image determine that map, whichever library implements it. Its
inverse gives 8-bit pixels again, which take a quarter of the space and lose nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from nexus_bench.errors import InputError
from nexus_bench.workloads.data.builtin_images import IMAGE_SIZE, normalize_pixels


@dataclass(frozen=True)
class Preprocessor:
    """Turns an image into a model's input.

    Args:
        transform: Maps a PIL image to an array or tensor of shape (channels, height, width).
        channel_count: 3 if `transform` takes RGB images, or 1 for grayscale.
        config: JSON values that determine `transform`, including package versions.
    """

    transform: Callable[[Image.Image], Any]
    channel_count: int
    config: Any

    def __post_init__(self) -> None:
        if self.channel_count not in (1, 3):
            raise InputError(
                f"the model takes {self.channel_count} channels, and image files give 1 or 3. "
                "Load the images in a data plug-in."
            )

    def __call__(self, image: Image.Image) -> NDArray[np.float32]:
        image = image.convert("L") if self.channel_count == 1 else image
        return np.asarray(self.transform(image), np.float32)


@dataclass(frozen=True, eq=False)
class PixelCodec:
    """Converts between a model's input of `shape` and 8-bit pixels."""

    shape: tuple[int, ...]
    scale: NDArray[np.float32]
    offset: NDArray[np.float32]

    @classmethod
    def from_preprocessor(cls, preprocessor: Preprocessor) -> Self:
        black = preprocessor(Image.new("RGB", (320, 240), "black"))
        white = preprocessor(Image.new("RGB", (240, 320), "white"))
        if black.shape != white.shape or black.ndim != 3:
            raise InputError(
                "the model's image processor does not give all images one size, so they do not "
                "stack into a batch. Load the images in a data plug-in."
            )
        _, height, width = black.shape
        # The border may be padding.
        low, high = (values[:, height // 2, width // 2, None, None] for values in (black, white))
        return cls(black.shape, (high - low) / np.float32(255), low.copy())

    def encode(self, values: NDArray[np.float32]) -> NDArray[np.uint8]:
        return np.rint((values - self.offset) / self.scale).clip(0, 255).astype(np.uint8)

    def decode(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        values = np.multiply(pixels, self.scale, dtype=np.float32)
        values += self.offset
        return values


def create_builtin_preprocessor(channel_count: int) -> Preprocessor:
    """Return the preprocessing of `resnet-tiny`: a center crop, sized and scaled as `shapes` is."""

    def transform_image(image: Image.Image) -> NDArray[np.float32]:
        pixels = np.atleast_3d(np.asarray(ImageOps.fit(image, (IMAGE_SIZE, IMAGE_SIZE))))
        return normalize_pixels(pixels.transpose(2, 0, 1))

    return Preprocessor(transform_image, channel_count, [channel_count, IMAGE_SIZE])
