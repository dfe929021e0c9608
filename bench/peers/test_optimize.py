"""`nexus-bench optimize`, compared with the exhaustive grid and the Optuna replay of recipe_grid.

`-m slow` runs the tiny form, whose figures mean nothing.
"""

import itertools
import json
import math
import pydoc_data.topics
import runpy
import statistics
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from rich.console import Console

from nexus.training import apply_recipe
from nexus_bench.analysis.intervals import Estimate
from nexus_bench.analysis.metrics import estimate_metric_ratio
from nexus_bench.analysis.study import load_study
from nexus_bench.harness.workload import Workload
from nexus_bench.optimize.algorithm import Candidate, Selection
from nexus_bench.optimize.confirmation import Confirmation
from nexus_bench.optimize.evaluator import Evaluator
from nexus_bench.optimize.search import optimize_recipe
from nexus_bench.optimize.space import RecipeSpace
from nexus_bench.records.io import lock_directory, read_records
from nexus_bench.runner.executors.local import LocalExecutor
from nexus_bench.runner.machine import detect_machine
from nexus_bench.runner.planning.preflight import check_plugins
from nexus_bench.runner.provenance import RunContext
from nexus_bench.runner.store import RecordStore
from nexus_bench.spec.matrix import create_matrix, load_matrix
from peers.conftest import ComparisonRecorder
from peers.recipe_grid import (
    LR_FACTORS,
    GridCell,
    compute_grid_seconds,
    list_leaders,
    measure_grid,
    replay_optuna,
)
from tests.support.cli import run_cli
from tests.support.data_samples import save_tiny_model
from tests.support.docs import execute_page

# A gated convolutional language model, on which no default was chosen.
PLUGIN = """
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self, width, dilation):
        super().__init__()
        self.norm, self.out = nn.LayerNorm(width), nn.Linear(width, width)
        self.padding = 3 * dilation
        self.conv = nn.Conv1d(width, 2 * width, 4, dilation=dilation)

    def forward(self, x):
        padded = nn.functional.pad(self.norm(x).mT, (self.padding, 0))
        return x + self.out(nn.functional.glu(self.conv(padded).mT))

def model(vocab_size, width=48):
    blocks = nn.Sequential(*(Block(width, dilation) for dilation in (1, 2, 4)))
    return nn.Sequential(nn.Embedding(vocab_size, width), blocks, nn.Linear(width, vocab_size))
"""
WORKLOADS = {
    "decoder": {"model": "gpt-tiny", "data": "python-stdlib"},
    "plug-in": {"model": "gated.py:model", "data": "topics.txt"},
    # With a downloaded model, even distilgpt2, the grid would take hours on a CPU.
    "fine-tune": {
        "model": {"name": "hf:./llama", "lora_rank": 8},
        "data": "topics.txt",
        "batch_size": 8,
    },
}
FRESH_SEEDS = (100, 101, 102, 103, 104)
OPTUNA_SEEDS = range(15)
TOLERANCE = 1.05
MAX_ATTEMPTS = 6  # of a confirmation whose timed rounds were contended
KNOWN_MISS = {
    "cause": "About half of the search confirms its answer on fresh seeds. Optuna confirms "
    "nothing, is given the target loss, and stops at a worse recipe, since its space has no better",
    "tolerated": 1.0,
}
OTHER_COMMANDS = ("nexus-bench run", "nexus-bench estimate")


@pytest.fixture(autouse=True)
def _enter_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("gated.py").write_text(PLUGIN)
    Path("topics.txt").write_text("\n\n".join(dict.fromkeys(pydoc_data.topics.topics.values())))


def to_overrides(settings):
    return [f"{name}={json.dumps(value)}" for name, value in settings.items()]


def pretrain_llama(steps, batch_size):
    """Save a small Llama that has been trained on Python code, for fine-tuning on prose."""
    save_tiny_model(Path("random"), hidden_size=64, intermediate_size=192)
    base = {"model": "hf:./random", "optimizer": {"name": "muon", "lr": 0.01}}
    base |= {"steps": steps, "batch_size": batch_size, "data": {"validation_tokens": 512}}
    matrix = {"base": base, "measure": "convergence", "seeds": 1, "save_model": True}
    Path("pretrain.yaml").write_text(json.dumps(matrix))
    assert run_cli("run", "pretrain.yaml", "--out", "pretrained").exit_code == 0
    next(Path("pretrained/models").iterdir()).rename("llama")


def run_search(overrides, budget=None):
    """Return a confirmed answer. The runs that a resumed search repeats count as its cost."""
    for _ in range(MAX_ATTEMPTS):
        answer = optimize_recipe(
            overrides=overrides, budget=budget, output_directory=Path("search")
        )
        if answer.is_confirmed:
            return answer
    pytest.fail(f"the search confirmed no recipe in {MAX_ATTEMPTS} attempts")


def confirm_recipes(confirmation, baseline, recipes):
    """Return the results of `baseline` and of each of `recipes`, by their settings."""
    finalists = [Candidate(settings, is_tied=True) for settings in dict.fromkeys(recipes)]
    for _ in range(MAX_ATTEMPTS):
        *_, (matrix, decision) = confirmation.run(Selection(Candidate(baseline), finalists))
        if decision:
            cells = confirmation.publish(matrix).cells
            return {c.settings: results for c, results in zip(matrix.cells, cells, strict=True)}
        confirmation.evaluator.store.renew_invocation_id()
    pytest.fail(f"the timed rounds on fresh seeds were contended in {MAX_ATTEMPTS} attempts")


def check_recipe_module(workload, answer):
    """Train recipe.py in a plain loop, and compare its loss with the search's record of seed 0."""
    module = runpy.run_path("search/recipe.py")
    cell = next(c for c in load_study([Path("search")]).cells if c.label == answer.label)
    steps = module["steps"]
    assert steps == answer.steps
    record = next(
        r for r in cell.results if r.convergence and (r.seed, r.settings["steps"]) == (0, steps)
    )
    torch.set_num_threads(record.settings["threads"])  # which changes the rounding
    data = Workload.of(**workload, accumulation=module["accumulation"])
    step = apply_recipe(data.model(), module["recipe"], data.device, data.objective)
    for _ in range(steps):
        step(*next(data.batches))
    assert data.score(step) == pytest.approx(record.convergence.val_loss, rel=1e-3)


def compare_search(name, workload, compare, limits=(), lr_factors=LR_FACTORS, seeds=FRESH_SEEDS):
    """Run the search and its peers, with a budget halfway between the plain and smallest peaks.

    Each comparison is passed to `compare` once it is known, and before any assertion on the answer.

    Returns:
        The answer, and its ratio to the baseline on `seeds`.
    """
    workload = {"steps": 200, "batch_size": 16, "seq_len": 64, "precision": "fp32", **workload}
    if name == "fine-tune":
        pretrain_llama(2 * workload["steps"], workload["batch_size"])
    overrides = [*to_overrides(workload), *limits]
    machine = detect_machine()
    matrix = check_plugins(create_matrix(overrides, "grid"), machine).matrix
    space = RecipeSpace(matrix, machine)
    with lock_directory(Path("grid")):
        store = RecordStore(Path("grid"), RunContext(machine, "grid", None))
        evaluator = Evaluator(store, LocalExecutor(machine), Console(stderr=True))
        plain, *_, smallest = map(evaluator.measure_peak, space.list_accumulations(space.listed[0]))
        budget = (plain + smallest) // 2
        assert budget < plain
        answer = run_search(overrides, budget)
        search_s = sum(r.wall_s for r in itertools.chain(*read_records(Path("search")).values()))
        best = check_plugins(load_matrix(Path("search/best.yaml")), machine).matrix
        baseline, winner = best.cells[0].settings, best.cells[-1].settings

        grid, target = measure_grid(space, evaluator, budget, baseline, lr_factors)
        size = f"{name}, a grid of {len(grid):,} cells"
        grid_s = compute_grid_seconds(grid)
        compare("A recipe search", size, search_s, grid_s, "the grid", at_most=0.1)

        # The grid's best cell is lucky on its seed, so its top three are measured again.
        leaders = list_leaders(grid, 3)
        template = replace(matrix, cells=[replace(matrix.cells[0], seeds=seeds)])
        confirmation = Confirmation(template, evaluator, "time_to_target", budget)
        results = confirm_recipes(confirmation, baseline, [winner, *(c.settings for c in leaders)])
    ratios = {
        settings: estimate_metric_ratio(cell, results[baseline], "seconds_to_target")
        for settings, cell in results.items()
    }
    fresh = ratios[winner]
    assert isinstance(fresh, Estimate), fresh.reason
    converged = [cell for cell in leaders if isinstance(ratios[cell.settings], Estimate)]
    best_cell = min(converged, key=lambda cell: ratios[cell.settings].value)
    grid_ratio = ratios[best_cell.settings].value
    what, peer = "The recommended recipe's time to target", "the grid's best"
    compare(what, size, fresh.value, grid_ratio, peer, unit="x baseline", at_most=TOLERANCE)

    goal_s = max(TOLERANCE, fresh.value / grid_ratio) * best_cell.time_to_target
    optuna_s = statistics.median(replay_optuna(grid, target, goal_s, s) for s in OPTUNA_SEEDS)
    peer = "TPE with pruning, until it is as close"
    target_options = {"package": "optuna", "at_most": 0.5, **KNOWN_MISS}
    compare("A recipe search", size, search_s, optuna_s, peer, **target_options)

    assert 0 < optuna_s <= grid_s
    assert results[winner].memory.peak_bytes <= budget
    check_recipe_module(workload, answer)
    return answer, fresh


@pytest.mark.parametrize("name", WORKLOADS)
def test_search(compare, store_results, name):
    def compare_and_store(*arguments, **options):
        compare(*arguments, **options)
        store_results(compare.comparisons)

    answer, fresh = compare_search(name, WORKLOADS[name], compare_and_store)
    # The reported ratio holds if its interval overlaps the one on fresh seeds.
    low, high = fresh.interval
    assert low <= (answer.high or math.inf)
    assert (answer.low or 0) <= high


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKLOADS)
def test_search_in_tiny_form(monkeypatch, name):
    # No time is compared here, so the machine need not be idle.
    monkeypatch.setattr("nexus_bench.analysis.contention.describe_cpu_contention", lambda _: "")
    workload = WORKLOADS[name] | {"steps": 8, "batch_size": 2, "seq_len": 128, "threads": 1}
    # Such a short run evaluates after every step, which would take most of its time.
    workload["data"] = {"name": workload["data"], "validation_tokens": 512}
    if name != "fine-tune":
        workload["model"] = {"name": workload["model"], "width": 16}
    limits = [
        "optimizer=[adamw, muon]",
        "checkpointing=none",
        "state_bits=32",
        "step_in_backward=false",
        "tune=off",
        "seeds=1",
        "rounds=1",
    ]
    recorder = ComparisonRecorder()  # not the fixture, which would store and check the figures
    compare_search(name, workload, recorder, limits, lr_factors=(1,), seeds=(100,))
    assert len(recorder.comparisons) == 3


@pytest.mark.slow
def test_peers_probe_each_execution_once():
    """Three learning rates share one execution, and none reaches the target."""
    grid = {}
    for index, loss in enumerate([3.0, 2.0, 4.0]):
        record = SimpleNamespace(convergence=SimpleNamespace(val_loss=loss, curve=[]))
        grid[0, index, 0, 0, 0] = GridCell(None, probe_s=100, step_s=1, runs=((record, 10),))
    assert compute_grid_seconds(grid) == 130
    assert replay_optuna(grid, target=1, goal_s=math.inf, seed=0) in (120, 130)
    assert [cell.final_loss for cell in list_leaders(grid, 2)] == [2, 3]


def test_pretraining_at_the_largest_cpu_scale(compare):
    """The last rung of the built-in matrix `ladder`."""
    data = {"name": "python-stdlib", "validation_tokens": 65536}
    workload = {"model": "gpt-tiny", "data": data, "tokens": "8192k", "batch_size": 64}
    overrides = to_overrides(workload | {"device": "cpu", "eval_interval": 250})
    answer = run_search(overrides)
    what = f"Time to tuned AdamW's loss, with {answer.label}"
    compare(what, "gpt-tiny on 8.2M tokens", answer.ratio, unit="x baseline", at_most=0.5)


def test_tutorial(compare):
    start = time.perf_counter()
    execute_page(
        "tutorial.md", is_skipped=lambda text: text.startswith(("pip", "base:", *OTHER_COMMANDS))
    )
    elapsed_s = time.perf_counter() - start
    answer = json.loads(Path("results/optimize/recommendation.json").read_text())
    assert (answer["is_confirmed"], answer["stopped_by"]) == (True, None)
    compare("The tutorial's search", "a model and a text file", elapsed_s, at_most=600)
