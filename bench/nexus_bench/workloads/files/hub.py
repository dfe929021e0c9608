"""Downloads the data files of a Hugging Face dataset repository. Its code is never fetched."""

import shutil
from fnmatch import fnmatch
from pathlib import Path

from nexus_bench.errors import InputError
from nexus_bench.workloads.files.formats import FORMAT_BY_SUFFIX, is_table
from nexus_bench.workloads.files.text_reader import (
    COMPRESSION_SUFFIXES,
    import_data_extra,
    summarize_error,
)


def download_dataset_files(hub_id: str, revision: str | None, patterns: list[str]) -> Path:
    """Download files into the hub's cache, unless they are there already.

    Args:
        hub_id: The repository, as OWNER/NAME.
        revision: A branch, tag or commit. None is the main branch.
        patterns: Glob patterns, relative to the repository.

    Returns:
        The directory of the snapshot, whose name is the commit.
    """
    hub = import_data_extra("huggingface_hub", "a dataset from the hub")
    try:
        directory = hub.snapshot_download(
            hub_id, repo_type="dataset", revision=revision, allow_patterns=_to_fnmatch(patterns)
        )
    except Exception as error:  # the hub's errors and its HTTP client's share no base class
        raise InputError(
            f"it cannot be downloaded: {summarize_error(error)}. Check the ID, log in with "
            "`hf auth login`, or name a local copy of the repository."
        ) from None
    return Path(directory)


def check_disk_space(hub_id: str, snapshot_directory: Path, patterns: list[str]) -> None:
    """Refuse a download that would fill the disk: a default config may have terabytes."""
    hub = import_data_extra("huggingface_hub", "a dataset from the hub")
    try:
        entries = list(
            hub.HfApi().list_repo_tree(
                hub_id, repo_type="dataset", revision=snapshot_directory.name, recursive=True
            )
        )
    except Exception:  # the hub is unreachable, so only files in the cache can be used
        return
    patterns = _to_fnmatch(patterns)
    missing_bytes = sum(
        getattr(entry, "size", 0)  # a directory has none
        for entry in entries
        if any(fnmatch(entry.path, pattern) for pattern in patterns)
        and not (snapshot_directory / entry.path).exists()
    )
    free_bytes = shutil.disk_usage(next(filter(Path.exists, snapshot_directory.parents))).free
    if missing_bytes > free_bytes:
        raise InputError(
            f"it needs {missing_bytes / 1e9:,.1f} GB, and the hub's cache has "
            f"{free_bytes / 1e9:,.1f} GB free. Set `config` or `split` to a smaller part, "
            "or HF_HUB_CACHE to a larger disk."
        )


def get_table_patterns(directory_name: str) -> list[str]:
    """Return patterns for every table below a directory of the repository."""
    return [
        Path(directory_name, f"*{suffix}{compression}").as_posix()
        for suffix, file_format in FORMAT_BY_SUFFIX.items()
        for compression in ("", *COMPRESSION_SUFFIXES)
        if is_table(file_format)
    ]


def _to_fnmatch(patterns: list[str]) -> list[str]:
    """Convert glob patterns to the hub's fnmatch syntax, in which `*` spans directories."""
    return [pattern.replace("**/", "*") for pattern in patterns]
