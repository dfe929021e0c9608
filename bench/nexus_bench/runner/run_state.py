"""The state of unfinished runs in an output directory: checkpoints, and journals of their inputs.

A run's state is deleted only once that run has a result, because another command may resume it.
"""

import itertools
import re
import shutil
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from nexus_bench.harness.input_tracking.journal import (
    Access,
    append_to_journal,
    exclude_outputs,
    read_journal,
)
from nexus_bench.harness.job import Job
from nexus_bench.records.ownership import KEY_PATTERN

_STATE_NAME = re.compile(rf"\.(checkpoints|inputs)-{KEY_PATTERN}(-\d+)?")


def attach_run_state(
    job: Job, directory: Path, key: str, named_inputs: set[Access], reuse_untracked: bool
) -> Job:
    """Return `job` with its checkpoint directory and, if it has plug-ins, its input journal.

    A checkpoint is resumed only if the inputs in its journal are unchanged.

    Args:
        job: The run that is about to start.
        directory: The output directory.
        key: The run's key.
        named_inputs: The inputs that its plug-ins name, in their current state.
        reuse_untracked: Whether to resume a run that had untracked inputs.
    """
    if not job.settings.plugins:
        return replace(job, checkpoint_directory=directory / f".checkpoints-{key}")
    for index in itertools.count():
        checkpoints = directory / f".checkpoints-{key}-{index}"
        journal = directory / f".inputs-{key}-{index}"
        if not checkpoints.exists():
            shutil.rmtree(journal, ignore_errors=True)
            break
        if is_resumable(read_journal(journal), named_inputs, reuse_untracked):
            break
    journal.mkdir(exist_ok=True)
    append_to_journal(journal, "runner", named_inputs)
    return replace(job, checkpoint_directory=checkpoints, input_journal=journal)


def is_resumable(journaled: set[Access], named_inputs: set[Access], reuse_untracked: bool) -> bool:
    """Return whether the `journaled` inputs are unchanged, and include `named_inputs`."""
    return exclude_outputs(journaled | named_inputs) <= journaled and all(
        access.is_current() and (reuse_untracked or access.kind != "untracked")
        for access in exclude_outputs(journaled)
    )


def delete_checkpoints(directory: Path, finished_keys: Container[str]) -> None:
    """Delete the checkpoints of the runs with `finished_keys`."""
    for path in list_checkpoint_directories(directory):
        if path.name.split("-")[1] in finished_keys:
            shutil.rmtree(path, ignore_errors=True)


def delete_unused_journals(directory: Path) -> None:
    """Delete the journals that belong to no checkpoint. No run may be in progress."""
    for path in directory.glob(".inputs-*"):
        checkpoints = path.with_name(path.name.replace("inputs", "checkpoints"))
        if _STATE_NAME.fullmatch(path.name) and not checkpoints.exists():
            shutil.rmtree(path, ignore_errors=True)


def list_checkpoint_directories(directory: Path) -> list[Path]:
    """Return the checkpoint directories of all unfinished runs."""
    return [path for path in directory.glob(".checkpoints-*") if _STATE_NAME.fullmatch(path.name)]
