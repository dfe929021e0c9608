"""Checkpoints a convergence run at wall-clock intervals, so that a short run never saves."""

import math
import shutil
import time

from nexus.training import CheckpointError, Checkpoints, HealthFinding, TrainingState
from nexus.training._utils.process_group import all_gather_objects, get_rank
from nexus_bench.harness.job import Job
from nexus_bench.spec.settings import Settings
from nexus_bench.techniques.plugin import Plugin

MAX_SAVE_TIME_FRACTION = (
    0.02  # if saves are slow, the interval grows to keep them within this fraction of the run
)


class PeriodicSaver:
    def __init__(self, job: Job, state: TrainingState) -> None:
        self.findings: list[HealthFinding] = []
        self._state, self._interval_s = state, job.settings.save_interval
        self._checkpoints = (
            Checkpoints(job.checkpoint_directory, state, keep=1)
            if job.checkpoint_directory
            else None
        )
        if _may_hide_state(job.settings):
            self._interval_s = math.inf
        self._interval_start, self._interval_start_step, self._next_check_step = (
            time.monotonic(),
            0,
            0,
        )

    def resume(self) -> int | None:
        """Load the job's checkpoint and return its step, or None if there is no valid one."""
        if self._checkpoints is None:
            return None
        try:
            has_resumed = self._checkpoints.resume()
        except CheckpointError as error:
            # Restarting from step 0 gives the same result.
            print(f"{error} The run starts again.")
            has_resumed = False
            if get_rank() == 0:
                shutil.rmtree(self._checkpoints.directory)
        self._restart_interval()
        return self._state.step if has_resumed else None

    def save_if_due(self) -> None:
        """Save if the interval has elapsed on rank 0, which is polled a few times per interval."""
        step = self._state.step
        if self._checkpoints is None or step < self._next_check_step:
            return
        elapsed_s = all_gather_objects(time.monotonic() - self._interval_start)[0]
        if elapsed_s < self._interval_s:
            # At most double the step count, because the first steps predict the step time poorly.
            growth = min(2, self._interval_s / max(elapsed_s, 1e-9))
            self._next_check_step = self._interval_start_step + int(
                (step - self._interval_start_step) * growth
            )
            return
        try:
            self.save()
        except CheckpointError as error:
            cause = str(error).replace(str(self._checkpoints.directory), "its checkpoint directory")
            self.findings = [
                HealthFinding("checkpoint", f"The run continued without checkpoints: {cause}")
            ]
            self._checkpoints = None

    def save(self) -> None:
        if self._checkpoints is None:
            raise RuntimeError("the run has no writable checkpoint directory")
        started = time.monotonic()
        self._checkpoints.save()
        save_s = all_gather_objects(time.monotonic() - started)[0]
        self._interval_s = max(self._interval_s, save_s / MAX_SAVE_TIME_FRACTION)
        self._restart_interval()

    def _restart_interval(self) -> None:
        self._interval_start, self._interval_start_step = time.monotonic(), self._state.step


def _may_hide_state(settings: Settings) -> bool:
    """Return whether a plug-in may keep state that a checkpoint would miss."""
    optimizer = settings.optimizer
    if isinstance(optimizer, Plugin) and not optimizer.name.startswith(("torch.optim:", "nexus.")):
        return True
    return isinstance(settings.step, Plugin) or isinstance(settings.loss, Plugin)
