"""A data plug-in with a realistic loading cost: each image is decoded, cropped and resized."""

import io
import random

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nexus_bench.workloads.data.builtin_images import generate_shapes
from nexus_bench.workloads.data.types import Split

_OUTPUT_SIZE = 32


class Jpegs:
    """The `shapes` dataset, upscaled and stored as JPEG files in memory.

    Args:
        split: "train" or "validation".
        count: The number of images.
        size: The width and height of each stored image, in pixels.
    """

    def __init__(self, split: Split, count: int = 256, size: int = 256) -> None:
        images = getattr(generate_shapes(), split)
        self._files = [_encode_jpeg(pixels, size) for pixels in images.inputs[:count]]
        self._labels = images.targets[:count].tolist()

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, row: int) -> tuple[NDArray[np.floating], int]:
        image = Image.open(io.BytesIO(self._files[row]))
        left, top, right, bottom = (random.uniform(0, image.width / 16) for _ in range(4))
        box = left, top, image.width - right, image.height - bottom
        pixels = np.asarray(image.resize((_OUTPUT_SIZE, _OUTPUT_SIZE), box=box), dtype=np.float32)
        return (pixels.transpose(2, 0, 1) - 128) / 64, self._labels[row]


def _encode_jpeg(pixels: NDArray[np.uint8], size: int) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels.transpose(1, 2, 0)).resize((size, size)).save(file, "JPEG", quality=90)
    return file.getvalue()
