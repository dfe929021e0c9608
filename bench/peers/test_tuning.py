"""Joint tuning, compared with a random search of five times as many trials."""

import json
import math
import statistics
import subprocess
import sys

import numpy as np
import optuna
import pytest

from nexus_bench.records.io import read_manifest
from nexus_bench.records.manifest import LR_PATH
from nexus_bench.records.search_range import SearchRange
from nexus_bench.runner.search.sampler import propose_points
from nexus_bench.spec.settings import Settings
from nexus_bench.spec.tuning import Tuning
from nexus_bench.techniques.optimizers import OPTIMIZERS
from tests.support.cli import read_csv

TRIAL_COUNT = 14
RANDOM_FACTOR = 5
REPEAT_COUNT = 10
TOLERANCE = 0.01
PEER = "5x as many random trials"
OPTUNA_SAMPLERS = optuna.samplers.TPESampler, optuna.samplers.GPSampler


def create_regression(space, rng):
    """Train AdamW on an ill-conditioned regression with noisy gradients."""
    curvature = np.arange(1, 41) ** -rng.uniform(0.7, 1.3)
    size = 20 * space.start[LR_PATH] * 10 ** rng.uniform(-0.5, 0.7)
    target, noise = rng.normal(size=40), rng.uniform(0.5, 2)

    def compute_loss(point, seed):
        lr, beta1, beta2, decay, warmup = point.values()
        noises = noise * np.sqrt(curvature) * np.random.default_rng(seed).normal(size=(120, 40))
        weights, first, second = np.zeros((3, 40))
        for step, sample in enumerate(noises, 1):
            error = weights / size - target
            if curvature @ error**2 > 4 * (curvature @ target**2):
                return math.inf
            gradient = curvature * error + sample * (0.3 + 1 / step)
            first = beta1 * first + (1 - beta1) * gradient
            second = beta2 * second + (1 - beta2) * gradient**2
            rate = lr * min(step / (120 * warmup), 0.55 + 0.45 * math.cos(math.pi * step / 120))
            update = first / (1 - beta1**step) / np.sqrt(second / (1 - beta2**step))
            weights -= rate * (update + decay * weights)
        return 1 + curvature @ (weights / size - target) ** 2 / 2

    return compute_loss


def create_valley(space, rng):
    """Couple the learning rate to the decay and the momentum, below a limit that warm-up raises."""
    offsets = rng.uniform(-0.9, 0.9, len(space.ranges))
    weights = rng.uniform(0.02, 0.08, len(space.ranges))

    def compute_loss(point, seed):
        shifts = [r.encode(point[p]) - r.encode(space.start[p]) for p, r in space.ranges.items()]
        lr, momentum, *others, decay, warmup = shifts - offsets
        if (margin := 0.6 + 0.4 * warmup - 0.3 * momentum - lr) < 0:
            return math.inf
        terms = np.array([2 * lr + 0.5 * momentum, momentum, *others, lr + decay, warmup - lr / 2])
        noise = np.random.default_rng(seed).normal(0, 0.003) * (1 + 3 * math.exp(-5 * margin))
        return 3 * (1 + weights @ np.log1p(terms**2) + noise)

    return compute_loss


def limit_lr_range(space):
    """Give the peers three decades of learning rates. The joint search has no such hint."""
    lr = space.start[LR_PATH]
    return space.ranges | {LR_PATH: SearchRange(low=lr / 10**1.5, high=lr * 10**1.5)}


def sample_point(ranges, rng):
    return {p: r.decode(rng.uniform(r.encode(r.low), r.encode(r.high))) for p, r in ranges.items()}


def search_jointly(space, evaluate):
    history = []
    while points := propose_points(space, TRIAL_COUNT, history):
        history += [(point, evaluate(point)) for point in points]
    return history


def search_with_optuna(space, evaluate, sampler_class, seed):
    ranges, history = limit_lr_range(space), []
    study = optuna.create_study(sampler=sampler_class(seed=seed, n_startup_trials=4))
    study.enqueue_trial({path: r.encode(space.start[path]) for path, r in ranges.items()})
    for _ in range(TRIAL_COUNT):
        trial = study.ask()
        point = {
            path: r.decode(trial.suggest_float(path, r.encode(r.low), r.encode(r.high)))
            for path, r in ranges.items()
        }
        history.append((point, evaluate(point)))
        study.tell(trial, history[-1][1])
    return history


def compare_searches(space, create_problem, seed):
    """Return the losses of the joint search, Optuna and the defaults, over random search's."""
    rng = np.random.default_rng(seed)
    compute_loss = create_problem(space, rng)

    def evaluate(point):
        return compute_loss(point, rng.integers(100, 2**31))

    def score(history):
        best, _ = min(history, key=lambda trial: trial[1])
        return statistics.fmean(compute_loss(best, fresh_seed) for fresh_seed in range(8))

    points = [sample_point(limit_lr_range(space), rng) for _ in range(RANDOM_FACTOR * TRIAL_COUNT)]
    reference = score([(point, evaluate(point)) for point in points])
    histories = [search_jointly(space, evaluate)]
    histories += [search_with_optuna(space, evaluate, s, seed) for s in OPTUNA_SAMPLERS]
    return [score(history) / reference for history in (*histories, [(space.start, 0)])]


@pytest.mark.parametrize(
    ("optimizer", "create_problem"),
    [("adamw", create_regression), ("soap", create_valley), ("muon", create_valley)],
)
def test_surrogates(compare, optimizer, create_problem):
    """Each repeat is a new problem. The selected points are scored on fresh noise."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    space = Tuning(is_auto=True).get_space(Settings(optimizer=OPTIMIZERS[optimizer]()))
    ratios = np.array([compare_searches(space, create_problem, s) for s in range(REPEAT_COUNT)])
    misses, *_, default_misses = (ratios > 1 + TOLERANCE).sum(0).tolist()
    assert default_misses > REPEAT_COUNT / 2, "the problems are too easy to tell searches apart"
    size = f"{TRIAL_COUNT} trials in {optimizer}'s space, {create_problem.__name__[7:]} surrogate"
    compare(f"Searches more than 1% worse than {PEER}", size, misses, unit="of 10", at_most=1)
    ours, tpe, gp_sampler, _ = np.median(ratios, axis=0).tolist()
    what = f"Median loss relative to {PEER}"
    options = {"package": "optuna", "unit": "x", "at_most": 1}
    compare(what, size, ours, tpe, "TPE", **options)
    cause = "both maximize the expected improvement under a Gaussian process, and are about level"
    compare(what, size, ours, gp_sampler, "GPSampler", **options, cause=cause, tolerated=1.005)


def run_matrix(directory, **keys):
    base = {"model": "gpt-tiny", "steps": 60, "eval_interval": 60, "device": "cpu"}
    path = directory.with_suffix(".yaml")
    path.write_text(json.dumps({"base": base, "measure": "convergence"} | keys))
    command = [sys.executable, "-m", "nexus_bench", "run", path, "--out", directory]
    subprocess.run(command, check=True, capture_output=True)
    return [float(row["val_loss"] or "inf") for row in read_csv(directory / "results.csv")]


def compare_plugin_searches(compare, tmp_path, optimizer, **known_miss):
    """Both selected points are scored on three seeds that neither search used."""
    name, trial_count, seeds = f"torch.optim:{optimizer}", 12, [1, 2, 3]
    tune = {"trials": trial_count, "space": "auto"}
    ours = run_matrix(tmp_path / "joint", matrix={"optimizer": name}, tune=tune, seeds=seeds)

    (search,) = read_manifest(tmp_path / "joint").searches
    ranges = search.ranges | {LR_PATH: SearchRange(low=1e-4, high=1e-1)}
    rng = np.random.default_rng(0)
    points = (sample_point(ranges, rng).values() for _ in range(RANDOM_FACTOR * trial_count))
    cells = [
        {"optimizer": {"name": name, "lr": lr, "betas": betas}, "schedule": {"warmup": warmup}}
        for lr, *betas, warmup in points
    ]
    losses = run_matrix(tmp_path / "random", matrix=cells[0], include=cells[1:], seeds=1)
    assert len(losses) == len(cells)
    theirs = run_matrix(tmp_path / "best", matrix=cells[np.argmin(losses)], seeds=seeds)

    what, size = "Validation loss after tuning", f"{optimizer} on gpt-tiny, {trial_count} trials"
    means = map(statistics.fmean, (ours, theirs))
    compare(what, size, *means, PEER, unit="nats", at_most=1 + TOLERANCE, **known_miss)


def test_adamax_plugin(compare, tmp_path):
    """Its optimum was known when the sampler was designed, so this case is not held out."""
    compare_plugin_searches(compare, tmp_path, "Adamax")


def test_radam_plugin(compare, tmp_path):
    """Held out: no run of RAdam informed the sampler's constants or the ranges of `auto`."""
    cause = (
        "seven of its 12 trials bracket a learning rate of 100 times the default, and the best "
        "random points have almost no warm-up, while the search tries a long one first"
    )
    compare_plugin_searches(compare, tmp_path, "RAdam", cause=cause, tolerated=1.06)
