"""Preprocesses each image once, into a memory-mapped cache entry that all runs share.

A timed step therefore measures the recipe and not a JPEG decoder, an unreadable file is found
before the first run, and memory does not grow with the number of images.
"""

import hashlib
import math
import os
import shutil
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, Final

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import Image

from nexus_bench.errors import InputError
from nexus_bench.techniques.data import DataSpec, FilesSpec
from nexus_bench.workloads.cache import get_or_create_entry
from nexus_bench.workloads.data.builtin_images import SHAPES, generate_shapes
from nexus_bench.workloads.data.class_names import choose_class_ids
from nexus_bench.workloads.data.types import (
    ArrayExamples,
    Batch,
    CorpusMetadata,
    Examples,
    InspectedCorpus,
    RowIndices,
    Split,
)
from nexus_bench.workloads.digests import compute_digest, hash_packages
from nexus_bench.workloads.file_digest import compute_file_digest
from nexus_bench.workloads.files.corpus import name_data_in_errors
from nexus_bench.workloads.images.decoding import check_header, decode_image
from nexus_bench.workloads.images.listing import list_image_splits
from nexus_bench.workloads.images.preprocessing import PixelCodec, Preprocessor

# A run keeps its validation images on the device. At 224 x 224, this many take 1.2 GB.
DEFAULT_VALIDATION_COUNT: Final = 2048
_MAX_THREAD_COUNT: Final = 16
_IMAGES_PER_CHUNK: Final = 16
# "source" identifies an image and its label, independently of the model.
_INDEX_DTYPE: Final = np.dtype([("source", "S20"), ("class_id", np.int64)])


@dataclass(frozen=True, eq=False)
class CachedImageExamples(ArrayExamples):
    sources: NDArray[Any]
    codec: PixelCodec

    def get_batch(self, rows: RowIndices, seed: int = 0) -> Batch:
        return self.codec.decode(self.inputs[rows]), self.targets[rows]

    def get_content(self, rows: RowIndices) -> Any:
        """Exclude preprocessing, so that the losses of two models on these images are ranked."""
        return self.sources[rows]


@dataclass(frozen=True, eq=False)
class CachedImageCorpus(InspectedCorpus):
    directory: Path
    train_count: int  # the validation images follow the training images
    codec: PixelCodec

    def load_examples(self, split: Split, seq_len: int) -> Examples:
        return self._load_rows(
            slice(self.train_count) if split == "train" else slice(self.train_count, None)
        )

    def split_for_tuning(self, seq_len: int) -> tuple[Examples, Examples]:
        """Validate on the last rows, which are a random sample, since they are in hash order."""
        limit = max(DEFAULT_VALIDATION_COUNT, len(self.load_examples("validation", seq_len)))
        start = self.train_count - min(limit, math.ceil(self.train_count / 10))
        return self._load_rows(slice(start)), self._load_rows(slice(start, self.train_count))

    def _load_rows(self, rows: slice) -> Examples:
        index = np.fromfile(self.directory / "index", _INDEX_DTYPE)[rows]
        pixels = np.memmap(self.directory / "pixels", mode="r").reshape(-1, *self.codec.shape)
        return CachedImageExamples(
            np.asarray(pixels[rows]), index["class_id"].copy(), index["source"], self.codec
        )


@dataclass(frozen=True)
class _ImageSource:
    """The images of both splits, with the training images first."""

    digests: list[str]
    labels: list[str]
    train_count: int
    read_image: Callable[[int], Image.Image]  # by row
    paths: Sequence[Path] = ()
    notes: tuple[str, ...] = ()


def load_image_corpus(
    data: DataSpec, preprocessor: Preprocessor, checkpoint_names: Sequence[str] = ()
) -> CachedImageCorpus:
    """Return the images of `data` as the inputs of one model.

    Args:
        data: A directory of class directories, or `shapes`.
        preprocessor: The model's preprocessing.
        checkpoint_names: The classes of the model's pretrained head, whose IDs are kept if the
            data has exactly these classes.
    """
    codec = PixelCodec.from_preprocessor(preprocessor)
    with name_data_in_errors(data.name):
        source = _open_directory(data) if isinstance(data, FilesSpec) else _open_shapes()
        labels = set(source.labels)
        class_names, class_ids = choose_class_ids(
            labels, checkpoint_names if len(checkpoint_names) == len(labels) else ()
        )
        index = np.array(
            [
                (compute_digest(digest, label), class_ids[label])
                for digest, label in zip(source.digests, source.labels, strict=True)
            ],
            _INDEX_DTYPE,
        )
        digest = compute_digest(
            hashlib.sha256(index.tobytes()).hexdigest(),
            source.train_count,
            preprocessor.config,
            PIL.__version__,
        )
        key = compute_digest(digest, hash_packages(__package__))

        def write_files(directory: Path) -> None:
            index.tofile(directory / "index")
            _write_pixels(source, preprocessor, codec, directory / "pixels")

        directory = get_or_create_entry(f"images/{key}", write_files)
    metadata = CorpusMetadata(
        digest, len(class_names), len(class_names) - 1, source.notes, class_names=class_names
    )
    return CachedImageCorpus(metadata, directory, source.train_count, codec)


def _open_directory(data: FilesSpec) -> _ImageSource:
    train, validation, notes = list_image_splits(data)
    limit = data.get_explicit_options().get("validation_tokens", DEFAULT_VALIDATION_COUNT)
    if len(validation) > limit:
        notes += (
            f"Evaluation scores {limit:,} of the {len(validation):,} validation images. "
            "The data option `validation_tokens` sets that number.",
        )
    digests, labels, paths = map(list, zip(*train, *validation[:limit], strict=True))

    def read_image(row: int) -> Image.Image:
        image = decode_image(paths[row])
        if compute_file_digest(paths[row]) != digests[row]:
            raise InputError(f"{paths[row]} changed while it was read. Run the command again.")
        return image

    return _ImageSource(digests, labels, len(train), read_image, paths, notes)


def _open_shapes() -> _ImageSource:
    shapes, names = generate_shapes(), list(SHAPES)
    pixels = np.concatenate([shapes.train.inputs, shapes.validation.inputs]).transpose(0, 2, 3, 1)
    return _ImageSource(
        [f"{shapes.digest} {row}" for row in range(len(pixels))],
        [names[class_id] for class_id in (*shapes.train.targets, *shapes.validation.targets)],
        len(shapes.train),
        lambda row: Image.fromarray(pixels[row]),
    )


def _write_pixels(
    source: _ImageSource, preprocessor: Preprocessor, codec: PixelCodec, path: Path
) -> None:
    image_count, image_bytes = len(source.digests), math.prod(codec.shape)
    if image_count * image_bytes > (free_bytes := shutil.disk_usage(path.parent).free):
        raise InputError(
            f"its {image_count:,} images need {image_count * image_bytes / 1e9:,.1f} GB at the "
            f"model's input size, and the cache has {free_bytes / 1e9:,.1f} GB free. "
            "Set NEXUS_BENCH_CACHE to a larger disk."
        )

    def write_image(row: int) -> None:
        pixels = codec.encode(preprocessor(source.read_image(row)))
        with path.open("r+b") as file:
            file.seek(row * image_bytes)
            file.write(pixels.tobytes())

    path.touch()
    with warnings.catch_warnings():  # of large images and malformed metadata, which are handled
        warnings.filterwarnings("ignore", module=r"PIL\.")
        for image_path in source.paths:
            check_header(image_path)
        # Pillow and NumPy release the GIL.
        with ThreadPool(min(_MAX_THREAD_COUNT, os.cpu_count() or 1)) as pool:
            for _ in pool.imap(write_image, range(image_count), _IMAGES_PER_CHUNK):
                pass  # unlike `map`, this raises the first error without finishing the rest
