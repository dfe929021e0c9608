"""Decodes an image file to upright 8-bit RGB, as an image viewer displays it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from nexus_bench.errors import InputError
from nexus_bench.workloads.files.text_reader import summarize_error

# Pillow cannot read HEIC. It is listed so that such photos are an error, and are not left out.
IMAGE_SUFFIXES: Final = frozenset(
    f".{suffix}"
    for suffix in (
        *("jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff"),
        *("pbm", "pgm", "ppm", "pnm", "jp2", "avif", "heic", "heif"),
    )
)
# Resizing the shorter side to the model's input size enlarges the longer one by the same factor.
MAX_ASPECT_RATIO: Final = 500

# The content selects the decoder. Pillow's other decoders include EPS, which runs Ghostscript.
_FORMATS: Final = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
# `ImageOps.exif_transpose` also serializes the metadata again, which fails for malformed tags.
_TRANSPOSE_BY_ORIENTATION: Final = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def check_header(path: Path) -> None:
    """Raise `InputError` if `path` is not an image or is too large, without decoding it."""
    with _open_image(path) as image:
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise ValueError(
                f"it has {image.width:,} x {image.height:,} pixels, and the limit on the aspect "
                f"ratio is {MAX_ASPECT_RATIO}"
            )


def decode_image(path: Path) -> Image.Image:
    """Return the first frame of `path`, with transparent pixels composited over white."""
    with _open_image(path) as image:
        image.load()  # this rotates a TIFF, and removes its orientation tag
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        rgb = _convert_to_rgb(image)
        method = _TRANSPOSE_BY_ORIENTATION.get(orientation)
        return rgb if method is None else rgb.transpose(method)


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    """Pillow refuses more than twice `Image.MAX_IMAGE_PIXELS`, or 179 million, from the header."""
    Image.init()
    try:
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            yield image
    except MemoryError:
        raise
    except UnidentifiedImageError:
        raise InputError(
            f"{path} is not an image in a supported format. "
            "Convert it to JPEG or PNG, or remove it."
        ) from None
    except Exception as error:  # the errors of Pillow's decoders share no base class
        raise InputError(
            f"{path} cannot be read: {summarize_error(error)}. Replace or remove it."
        ) from None


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):  # `convert` would clip the values at 255
        values, white = np.asarray(image, np.float32), 1 if image.mode == "F" else 2**16 - 1
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its pixel values are not between 0 and {white:,}")
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert("RGB")
