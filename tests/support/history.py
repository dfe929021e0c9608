"""A repository whose commits change a training step, and simulated histories."""

import subprocess
from collections import defaultdict

import numpy as np

from nexus_bench.analysis.history.changes import analyze_series
from nexus_bench.analysis.history.schedule import select_next_commit
from nexus_bench.analysis.history.series import Point, Series
from nexus_bench.analysis.multiple_testing import winsorize_ratios, winsorize_times
from nexus_bench.records.criteria import GateThresholds
from tests.support.cli import read_csv, start_cli

TRAINING_SCRIPT = """\
import time

import torch
import torch.nn.functional as F
from torch import nn

from costs import BUFFER_SIZE, SLOWDOWN


class Model(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Linear(16, width), nn.Linear(width, width), nn.Linear(width, 4))
        self.register_buffer("statistics", torch.zeros(BUFFER_SIZE))


def dataset(split):
    points = torch.randn(512, 16, generator=torch.Generator().manual_seed(len(split)))
    return torch.utils.data.TensorDataset(points, points[:, :4].argmax(1))


def train_step(model, optimizer, batch):
    start = time.perf_counter()
    optimizer.zero_grad()
    loss = F.cross_entropy(model(batch[0]), batch[1])
    loss.backward()
    optimizer.step()
    end = start + SLOWDOWN * (time.perf_counter() - start)
    while time.perf_counter() < end:
        pass
    return loss.item()
"""


def format_matrix(options, width=8, batch_size=8):
    return f"""\
base:
  task: classify
  model: {{name: train.py:Model, width: {width}}}
  data: train.py:dataset
  step: train.py:train_step
  optimizer: torch.optim:SGD
  batch_size: {batch_size}
  steps: 4
  device: cpu
{options}
"""


def format_costs(buffer_size=0, slowdown=1.0):
    return f"BUFFER_SIZE = {buffer_size}\nSLOWDOWN = {slowdown}\n"


class GitRepository:
    def __init__(self, directory):
        self.directory = directory
        directory.mkdir(exist_ok=True)
        self.run_git("init", "--initial-branch=main")

    def run_git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        command = ["git", *identity, *map(str, arguments)]
        return subprocess.check_output(command, cwd=self.directory, text=True).strip()

    def commit(self, subject, files=None):
        """Write the text of `files` by name, commit them and return the hash."""
        for name, text in (files or {}).items():
            (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
            (self.directory / name).write_text(text)
            self.run_git("add", name)
        self.run_git("commit", "--allow-empty", "--allow-empty-message", "-qm", subject)
        return self.run_git("rev-parse", "HEAD")

    def run_history(self, revisions, *options, out="out", **process_options):
        """Return the exit code, the output and the CSV rows of a new process."""
        arguments = "history", "m.yaml", revisions, f"--out={out}", *options
        command = start_cli(*arguments, cwd=self.directory, **process_options)
        output = command.communicate()[0]
        table = self.directory / out / "history.csv"
        return command.returncode, output, read_csv(table) if table.exists() else []


def simulate_history(
    rng, slowdowns, noise, bisect=False, cell_count=1, loss_noise=0.0, is_lockstep=False
):
    """Return the trends and the measured positions of a history with these true `slowdowns`.

    A timed run has Student's t noise with 3 degrees of freedom and the scale `noise`. One in 20 is
    also 10 to 60% slower, and each commit has its own persistent offset. The machine's speed is a
    random walk. Every commit trains again, and its loss has t noise with the scale `loss_noise`.
    With `is_lockstep`, the ratios are winsorized in place of the times.
    """
    offsets = 0.25 * noise * rng.standard_normal((len(slowdowns), cell_count))
    seed_losses = 2 * np.exp(0.02 * rng.standard_normal((cell_count, 3)))
    times, losses, attempts = defaultdict(dict), {}, defaultdict(int)

    def measure_commit(position):
        attempts[position] += 1
        for cell in range(cell_count):
            logs = noise * rng.standard_t(3, (2, 5)) + np.cumsum(rng.normal(0, noise / 2, 5))
            logs += (rng.random((2, 5)) < 0.05) * np.log(rng.uniform(1.1, 1.6, (2, 5)))
            logs[0] += np.log(slowdowns[position]) + offsets[position, cell]
            sides = [dict(enumerate(side)) for side in np.exp(logs).tolist()]
            own, paired = sides if is_lockstep else winsorize_times(*sides)
            ratios = {(attempts[position], k): own[k] / paired[k] for k in own}
            times[cell, position] |= winsorize_ratios(ratios) if is_lockstep else ratios
            noisy = seed_losses[cell] * np.exp(loss_noise * rng.standard_t(3, 3))
            losses.setdefault((cell, position), dict(enumerate(noisy.tolist())))

    for position in (0, len(slowdowns) - 1) if bisect else range(len(slowdowns)):
        measure_commit(position)
    while True:
        series = [
            Series(str(cell), metric, [Point(p, samples[cell, p]) for p in sorted(attempts)])
            for cell in range(cell_count)
            for metric, samples in (("step_s", times), ("val_loss", losses))
        ]
        trends = analyze_series(series, GateThresholds())
        unmeasured = [p for p in range(len(slowdowns)) if p not in attempts]
        position = select_next_commit(trends, dict(attempts), unmeasured, GateThresholds())
        if position is None:
            return trends, sorted(attempts)
        measure_commit(position)
