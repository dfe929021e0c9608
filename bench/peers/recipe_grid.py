"""The peers of the recipe search: an exhaustive grid, and Optuna's TPE replayed on that grid.

The grid is optimizer x learning rate x schedule x checkpointing x accumulation. The last two do not
change the updates, so each algorithm is trained once and each execution is timed once. A cell's
cost is then that of its training runs, with the steps at the cell's own step time, and an execution
is probed once for all its cells. Optuna replays this table, and is given the target loss for free.
Every cost is a sum of the runs' durations.

The search also varies the warm-up, the other hyperparameters and the state format, so its answer
can be better than every cell.
"""

import itertools
import math
from dataclasses import dataclass

import optuna

from nexus_bench.analysis.time_to_target import interpolate_crossing
from nexus_bench.harness.job import Job
from nexus_bench.optimize.evaluator import get_trial_loss
from nexus_bench.runner.jobs import resolve_job_settings

LR_FACTORS = (0.1, 0.32, 1, 3.2, 10)
LENGTHS = (1, 0.7, 0.5, 0.35, 0.25, 0.18, 0.125)
GRID_SEED = 50


@dataclass(frozen=True)
class GridCell:
    settings: object
    probe_s: float  # the memory probe and, if it fits, the timed run
    step_s: float = math.inf  # infinite if it is over the budget
    runs: tuple = ()  # (record, seconds), from the full length down to the first that misses
    steps_to_target: float = math.inf

    @property
    def time_to_target(self):
        return self.steps_to_target * self.step_s

    @property
    def training_s(self):
        return sum(seconds for _, seconds in self.runs)

    @property
    def final_loss(self):
        return get_trial_loss(self.runs[0][0] if self.runs else None)


def get_execution_key(key):
    """Return the indices of the optimizer, checkpointing and accumulation in a cell's `key`."""
    return key[0], *key[3:]


def compute_grid_seconds(grid):
    probes = {get_execution_key(key): cell.probe_s for key, cell in grid.items()}
    return math.fsum([*probes.values(), *(cell.training_s for cell in grid.values())])


def train_recipes(evaluator, recipes, seed):
    cores = evaluator.executor.machine.cores
    resolved = (resolve_job_settings(settings, "convergence", cores) for settings in recipes)
    return evaluator.run_jobs(Job("convergence", settings, seed) for settings in resolved)


def measure_executions(space, evaluator, budget, optimizer):
    """Return the untrained cells of `optimizer`, by their index in the last two dimensions."""
    recipes = {
        (j, k): settings
        for j, policy in enumerate(space.list_variants(optimizer, "checkpointing"))
        for k, settings in enumerate(space.list_variants(policy, "accumulation"))
    }
    executions = {}
    for key, settings in recipes.items():
        executions[key] = GridCell(settings, evaluator.run_memory_probe(settings).wall_s)
        if evaluator.measure_peak(settings) <= budget:
            probe_s = executions[key].probe_s + evaluator.run_timed_probes([settings])[0].wall_s
            executions[key] = GridCell(settings, probe_s, evaluator.time_steps([settings])[0])
    return executions


def measure_grid(space, evaluator, budget, baseline, lr_factors):
    """Return the cells by their index in each of the five dimensions."""
    target = get_trial_loss(*train_recipes(evaluator, [baseline], GRID_SEED))
    grid, start = {}, space.listed[0]
    for i, optimizer in enumerate(space.list_variants(start, "optimizer")):
        executions = measure_executions(space, evaluator, budget, optimizer)
        fastest = min(executions.values(), key=lambda cell: cell.step_s)
        lr = optimizer.resolve_optimizer().lr
        schedules = space.list_variants(fastest.settings, "schedule")
        if optimizer.schedule != start.schedule:  # the optimizer has a default of its own
            schedules[0] = fastest.settings
        algorithms = {
            (m, n): schedule.with_options({"optimizer.lr": float(f"{lr * factor:.2g}")})
            for m, factor in enumerate(lr_factors)
            for n, schedule in enumerate(schedules)
        }
        trainable = algorithms.values() if math.isfinite(fastest.step_s) else ()
        results = train_to_target(evaluator, trainable, target)
        for ((m, n), settings), ((j, k), cell) in itertools.product(
            algorithms.items(), executions.items()
        ):
            records, steps = results.get(settings, ([], math.inf))
            tuned = cell.settings.replace(optimizer=settings.optimizer, schedule=settings.schedule)
            extra_step_s = cell.step_s - fastest.step_s  # startup and evaluation are not scaled
            runs = tuple(
                (record, record.wall_s + record.settings["steps"] * extra_step_s)
                for record in records
                if math.isfinite(extra_step_s)
            )
            grid[i, m, n, j, k] = GridCell(tuned, cell.probe_s, cell.step_s, runs, steps)
    return grid, target


def train_to_target(evaluator, recipes, target):
    """Shorten each run until it misses `target`. Return its records and the steps that reach it."""
    records = {settings: [] for settings in recipes}
    active = list(records)
    for length in LENGTHS:
        shortened = [s.with_steps(max(1, round(length * s.steps))) for s in active]
        if length < 1:  # as in the search's trials; only the pruner needs a validation curve
            shortened = [s.replace(eval_interval=s.steps) for s in shortened]
        finished = train_recipes(evaluator, shortened, GRID_SEED)
        for settings, record in zip(active, finished, strict=True):
            records[settings].append(record)
        active = [s for s in active if get_trial_loss(records[s][-1]) <= target]

    def find_steps(runs):
        losses = {record.settings["steps"]: min(get_trial_loss(record), 1e9) for record in runs}
        crossing = interpolate_crossing(losses, target)
        return math.inf if crossing.outcome == "not reached" else crossing.steps

    return {settings: (runs, find_steps(runs)) for settings, runs in records.items()}


def list_leaders(grid, count):
    """Return the fastest execution of each of the `count` best algorithms.

    Those that miss the target are ranked last, by their final loss.
    """
    by_algorithm = {}
    for key in sorted(
        grid, key=lambda key: (grid[key].time_to_target, grid[key].final_loss, grid[key].step_s)
    ):
        by_algorithm.setdefault(key[:3], grid[key])
    return [cell for cell in by_algorithm.values() if cell.runs][:count]


def replay_optuna(grid, target, goal_s, seed):
    """Return the seconds that TPE with median pruning spends until a cell reaches `goal_s`."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sizes = [max(indices) + 1 for indices in zip(*grid, strict=True)]
    study = optuna.create_study(
        sampler=optuna.samplers.TPESampler(seed=seed), pruner=optuna.pruners.MedianPruner()
    )
    miss_s = max(
        (c.time_to_target for c in grid.values() if c.time_to_target < math.inf), default=1
    )
    # By cell and by execution. A cell that is proposed again costs only what was pruned before.
    training_costs, probe_costs = {}, {}
    for _ in range(min(len(grid), 400)):
        trial = study.ask()
        key = tuple(
            trial.suggest_int(name, 0, size - 1)
            if name in ("lr", "accumulation")
            else trial.suggest_categorical(name, range(size))
            for name, size in zip(
                ("optimizer", "lr", "schedule", "checkpointing", "accumulation"), sizes, strict=True
            )
        )
        cell, cost_s, is_pruned = grid[key], grid[key].training_s, False
        full_run, run_s = cell.runs[0] if cell.runs else (None, 0)
        for point in full_run.convergence.curve[1:-1] if full_run and full_run.convergence else ():
            trial.report(point.val_loss or math.inf, point.step)
            if is_pruned := trial.should_prune():
                cost_s = run_s * point.step / cell.settings.steps
                break
        training_costs[key] = max(cost_s, training_costs.get(key, 0))
        probe_costs[get_execution_key(key)] = cell.probe_s
        if is_pruned:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        elif math.isfinite(cell.time_to_target) and cell.time_to_target <= goal_s:
            break
        else:  # among the cells that miss the target, a lower loss is better
            penalty_s = miss_s * (1 + min(cell.final_loss / target, 10))
            study.tell(trial, min(cell.time_to_target, penalty_s))
    return math.fsum([*probe_costs.values(), *training_costs.values()])
