"""Replaces the model in a directory only once all files of the new one are on disk.

A loader starts from `model.safetensors` or from the index of the shards. That entry file is removed
first and added last, so even a killed export never leaves a loadable mixture of two models.
"""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from nexus.training.checkpoint.storage import sync_directory

WEIGHTS_FILE = "model.safetensors"
_ENTRY_FILES = (Path(WEIGHTS_FILE), Path(f"{WEIGHTS_FILE}.index.json"))
_SHARD_NAME = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


def check_output_directory(directory: Path) -> None:
    """Raise `ValueError` if a model that is written to `directory` would not load as written."""
    if directory.exists() and not directory.is_dir():
        raise ValueError("it is a file. Pass the path of a directory")
    if (directory / "adapter_config.json").exists():
        raise ValueError(
            "it contains adapter_config.json, and from_pretrained would apply that adapter to the "
            "exported weights. Choose another directory"
        )


@contextmanager
def stage_files(directory: Path) -> Iterator[Path]:
    """Yield an empty directory, and move its files into `directory` if the block succeeds."""
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=directory) as temporary:
        staging_directory = Path(temporary, "new")
        staging_directory.mkdir()
        yield staging_directory
        _commit_files(staging_directory, directory, Path(temporary, "previous"))


def _commit_files(staging_directory: Path, directory: Path, backup_directory: Path) -> None:
    staged = [path for path in staging_directory.rglob("*") if path.is_file()]
    for path in staged:
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    new_files = [path.relative_to(staging_directory) for path in staged]
    old_shards = [Path(p.name) for p in directory.iterdir() if _SHARD_NAME.fullmatch(p.name)]
    old_files = dict.fromkeys([*_ENTRY_FILES, *old_shards, *new_files])

    with ExitStack() as rollback:

        def move_file(source: Path, destination: Path) -> None:
            destination.parent.mkdir(parents=True, exist_ok=True)
            source.replace(destination)
            rollback.callback(destination.replace, source)

        for name in old_files:
            if (directory / name).is_file():
                move_file(directory / name, backup_directory / name)
        for name in sorted(new_files, key=_ENTRY_FILES.__contains__):
            move_file(staging_directory / name, directory / name)
        sync_directory(directory)
        rollback.pop_all()
