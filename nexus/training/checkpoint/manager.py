"""Manages a directory of checkpoints: atomic saves, resumption and retention.

A checkpoint is written under a temporary name, fsynced, and then renamed. Older ones are deleted
only afterwards, so the disk needs space for one more than are kept.

A diverged run keeps saving, which would leave only useless checkpoints. Each checkpoint therefore
records its training loss and whether its weights are finite, and the best and the last finite one
are never deleted.
"""

import math
import re
import secrets
import shutil
import statistics
import warnings
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from nexus.training._utils.dtensor import get_local_tensor
from nexus.training._utils.process_group import all_gather_objects, get_rank
from nexus.training.checkpoint.errors import propagate_rank_errors
from nexus.training.checkpoint.io import load_checkpoint, write_checkpoint
from nexus.training.checkpoint.serialization import format_names
from nexus.training.checkpoint.stateful import ModuleAdapter
from nexus.training.checkpoint.storage import read_manifest, sync_directory
from nexus.training.checkpoint.training_state import TrainingState
from nexus.training.optimizers import checks

# Checkpoints are ordered by a serial number, because a rollback can decrease the step.
_CHECKPOINT_NAME = re.compile(r"(\d{6,})-step-\d+(-best)?")
_TEMPORARY_NAME = re.compile(r"\.unfinished-[0-9a-f]{16}")


class _CheckpointHealth(NamedTuple):
    finite: bool  # whether the trainable weights and the loss are finite
    loss: float | None


class Checkpoints:
    """Saves and resumes a `TrainingState` in a directory of checkpoints.

    It keeps the last `keep` checkpoints, `best` and `last_finite`. All ranks must make the same
    calls. Every failure raises the same `CheckpointError` on all ranks.

    Args:
        directory: The checkpoint directory, on a file system that all ranks share.
        state: The state to save and restore.
        keep: The number of most recent checkpoints to keep.
        higher_is_better: Whether a higher metric in `save` is a better one.
    """

    def __init__(
        self,
        directory: Path | str,
        state: TrainingState,
        keep: int = 3,
        *,
        higher_is_better: bool = False,
    ) -> None:
        checks.check_arguments("Checkpoints", checks.integer_at_least(1), keep=keep)
        self.directory, self.state, self.keep = Path(directory).expanduser(), state, keep
        self._metric_sign = -1 if higher_is_better else 1
        self._serial_number = 0  # of the newest checkpoint that this run wrote or resumed from
        self._health: dict[Path, _CheckpointHealth] = {}
        self._metrics: dict[Path, float] = {}

    def paths(self) -> list[Path]:
        """Return the paths of all complete checkpoints, oldest first."""
        entries = self.directory.iterdir() if self.directory.exists() else ()
        return sorted(
            (path for path in entries if _CHECKPOINT_NAME.fullmatch(path.name)),
            key=_parse_serial_number,
        )

    @property
    def latest(self) -> Path | None:
        """The most recently saved checkpoint, or None."""
        return next(reversed(self.paths()), None)

    @property
    def last_finite(self) -> Path | None:
        """The newest checkpoint whose trainable weights and loss are finite, or None."""
        return next(
            (path for path in reversed(self.paths()) if self._read_health(path).finite), None
        )

    @property
    def best(self) -> Path | None:
        """The checkpoint with the best metric or, without metrics, the lowest training loss."""
        newest_first = self.paths()[::-1]
        if by_metric := [path for path in newest_first if path.name.endswith("-best")]:
            return by_metric[0]
        health = {path: self._read_health(path) for path in newest_first}
        losses = {path: h.loss for path, h in health.items() if h.finite and h.loss is not None}
        return min(losses, key=losses.__getitem__, default=None)

    def resume(self) -> bool:
        """Load the latest checkpoint, and return True. Return False if there is none."""
        with propagate_rank_errors(f"cannot resume from {self.directory}"):
            latest = self.latest
        latest = all_gather_objects(latest)[0]
        if latest is not None:
            self.load(latest)
        return latest is not None

    def load(self, path: Path | str) -> None:
        """Load a checkpoint into the state.

        After loading one from this directory, the run may continue to save here.

        Args:
            path: The directory of one checkpoint, of this run or another.
        """
        load_checkpoint(self.state, path)
        paths = self.paths()
        loaded = Path(path).expanduser().resolve()
        if loaded.parent == self.directory.resolve() or loaded in map(Path.resolve, paths):
            self._serial_number = max(map(_parse_serial_number, paths), default=0)
        self.state.best = self._read_best_metric()

    def save(self, metric: float | None = None) -> Path:
        """Write a checkpoint, delete the expired ones, and return the path of the new one.

        Args:
            metric: The value that selects `best`, such as the validation loss. Rank 0's is used.
        """
        context = f"cannot save step {self.state.step} in {self.directory}"
        with propagate_rank_errors(context):
            best_metric = self._read_best_metric() if get_rank() == 0 else None
        metric = math.nan if metric is None else float(metric)
        local_values = _create_temporary_name(), metric, best_metric
        temporary_name, metric, previous_best = all_gather_objects(local_values)[0]
        temporary_path, self.state.best = self.directory / temporary_name, previous_best
        health, diverged_names = self._check_live_health()
        is_best = not diverged_names and self._is_best(metric)
        name = f"{self._serial_number + 1:06}-step-{self.state.step}{'-best' * is_best}"
        path = self.directory / name
        try:
            with propagate_rank_errors(context):
                if get_rank() == 0:
                    self._prepare_directory(temporary_path)
            self.state.best = metric if is_best else previous_best
            write_checkpoint(
                self.state, temporary_path, context, finite=health.finite, loss=health.loss
            )
            with propagate_rank_errors(context):
                if get_rank() == 0:
                    temporary_path.rename(path)
                    sync_directory(self.directory)
        except BaseException:
            self.state.best = previous_best
            if get_rank() == 0:
                shutil.rmtree(temporary_path, ignore_errors=True)
            raise
        self._serial_number += 1
        self._health[path] = health
        with propagate_rank_errors(f"saved {path}, but cannot delete older checkpoints"):
            if get_rank() == 0:
                self._delete_old_checkpoints()
        if diverged_names:
            warnings.warn(
                f"the run has diverged: {path} holds weights that are not finite, in "
                f"{format_names(diverged_names)}. The last finite checkpoint, if any, is kept as "
                "`last_finite`.",
                stacklevel=2,
            )
        return path

    def _check_live_health(self) -> tuple[_CheckpointHealth, list[str]]:
        """Return the health of the state on all ranks, and the names of non-finite weights."""
        modules = (c for c in self.state.components.values() if isinstance(c, ModuleAdapter))
        local_names = [
            name for module in modules for name, p in module.named_parameters() if _has_diverged(p)
        ]
        latest = self.state.loss.item() if isinstance(self.state.loss, Tensor) else self.state.loss
        local_loss = None if latest is None else float(latest)
        names, losses = zip(*all_gather_objects((local_names, local_loss)), strict=True)
        diverged_names = list(dict.fromkeys(name for rank_names in names for name in rank_names))
        loss = None if None in losses else statistics.mean(losses)
        if loss is not None and not math.isfinite(loss):
            return _CheckpointHealth(False, None), diverged_names
        return _CheckpointHealth(not diverged_names, loss), diverged_names

    def _read_health(self, path: Path) -> _CheckpointHealth:
        if path not in self._health:
            try:
                manifest = read_manifest(path)
            except (OSError, ValueError):
                return _CheckpointHealth(False, None)
            self._health[path] = _CheckpointHealth(
                manifest.get("finite", True), manifest.get("loss")
            )
        return self._health[path]

    def _read_best_metric(self) -> float | None:
        """Read this directory's best metric. A loaded one may be stale or from another run."""
        best = next((path for path in self.paths()[::-1] if path.name.endswith("-best")), None)
        if best is not None and best not in self._metrics:
            try:
                self._metrics[best] = read_manifest(best)["best"]
            except (OSError, ValueError):
                return None
        return None if best is None else self._metrics[best]

    def _is_best(self, metric: float) -> bool:
        best = self.state.best
        return math.isfinite(metric) and (best is None or self._metric_sign * (metric - best) < 0)

    def _prepare_directory(self, temporary_path: Path) -> None:
        if (latest := self.latest) and _parse_serial_number(latest) > self._serial_number:
            raise FileExistsError(
                f"it holds {latest.name}, which this run did not write, and which retention would "
                "eventually delete. Call resume() first, or choose another directory"
            )
        self.directory.mkdir(parents=True, exist_ok=True)
        for path in self.directory.iterdir():
            if _TEMPORARY_NAME.fullmatch(path.name):  # left by a run that was killed
                _remove_checkpoint(path)
        temporary_path.mkdir()

    def _delete_old_checkpoints(self) -> None:
        protected = self.best, self.last_finite
        for path in self.paths()[: -self.keep]:
            if path not in protected:
                # Rename first, so that a partly deleted checkpoint is never listed.
                _remove_checkpoint(path.rename(self.directory / _create_temporary_name()))


def _has_diverged(weight: Tensor) -> bool:
    """Return whether a trainable `weight` has NaN or +inf. Masks legitimately contain -inf."""
    values = get_local_tensor(weight.detach())
    is_trainable = weight.requires_grad and values.is_floating_point() and values.numel() > 0
    return is_trainable and not values.amax().item() < math.inf


def _remove_checkpoint(path: Path) -> None:
    """Delete a checkpoint. For a symlink, delete only the link."""
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path)


def _parse_serial_number(path: Path) -> int:
    return int(path.name.partition("-")[0])


def _create_temporary_name() -> str:
    return f".unfinished-{secrets.token_hex(8)}"
