"""Joint searches through the planner, with losses from a formula in place of training runs."""

import math
import random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nexus_bench.errors import InputError
from nexus_bench.records.manifest import LR_PATH
from nexus_bench.runner.search import state
from nexus_bench.runner.search.sampler import propose_points
from nexus_bench.spec.matrix import load_matrix
from nexus_bench.spec.search_space import create_log_range
from nexus_bench.spec.settings import Settings
from nexus_bench.spec.tuning import Tuning
from nexus_bench.techniques.optimizers import OPTIMIZERS
from nexus_bench.techniques.plugin_types import OptimizerPlugin


def compute_loss(settings):
    """Its minimum is 2, at lr 0.004, beta2 0.95, decay 0.7 and warm-up 0.25."""
    optimizer = settings.optimizer
    ratios = [
        (optimizer.lr / 0.004) ** 2,
        (1 - optimizer.betas[1]) / 0.05,
        optimizer.lr * optimizer.weight_decay / (0.004 * 0.7),
        settings.schedule.warmup / 0.25,
    ]
    return 2 + 0.2 * sum(math.log10(ratio) ** 2 for ratio in ratios)


class FormulaStore:
    context = SimpleNamespace(machine=SimpleNamespace(cores=1))

    def __init__(self, loss):
        self.loss, self.records = loss, {}

    def get_key(self, job):
        return str(job.settings.to_dict())

    def get_latest_record(self, job):
        return self.records.get(job)

    def run_job(self, job):
        convergence = SimpleNamespace(val_loss=self.loss(job.settings))
        self.records[job] = SimpleNamespace(status="ok", convergence=convergence)


@pytest.fixture
def load(tmp_path):
    def load_text(text):
        (tmp_path / "m.yaml").write_text(text)
        return load_matrix(tmp_path / "m.yaml", shown_as="m.yaml")

    return load_text


def run_searches(matrix, loss=compute_loss, batch=slice(None)):
    """Run the `batch` of each plan's ready jobs until none is left, and return the searches."""
    store = FormulaStore(loss)
    while True:
        searches = state.plan_searches(matrix.cells, matrix.tuning, store)
        if not (jobs := [job for search in searches for job in search.ready_jobs]):
            return searches
        for job in jobs[batch]:
            store.run_job(job)


def get_best_values(search):
    return search.entry.trials[search.entry.best].values


def test_auto_space_is_within_one_percent_of_five_times_larger_random_search(load):
    matrix = load("base: {optimizer: lion}\ntune: {trials: 16, space: auto}")
    (search,) = run_searches(matrix)
    settings = matrix.cells[0].settings
    bounds = settings.optimizer.search_bounds
    rng = random.Random(0)

    def sample(low, high):
        return low * (high / low) ** rng.random()

    random_losses = [
        compute_loss(
            settings.with_options(
                {
                    LR_PATH: sample(1e-4, 1e-2),
                    "optimizer.betas": [0.9, 1 - sample(*(1 - b for b in bounds["betas.1"]))],
                    "optimizer.weight_decay": sample(*bounds["weight_decay"]),
                    "schedule.warmup": sample(0.01, 0.5),
                }
            )
        )
        for _ in range(5 * 16)
    ]
    assert compute_loss(settings.with_options({LR_PATH: 0.004})) > 1.05 * min(random_losses)
    assert compute_loss(settings.with_options(search.best_values)) < 1.01 * min(random_losses)
    assert len({trial.key for trial in search.entry.trials}) == 16


def test_trials_do_not_depend_on_completion_order_or_process(load):
    matrix = load("tune: {trials: 18, space: {weight_decay: {log: [0.01, 1]}}}")
    (concurrent,) = run_searches(matrix)
    state._proposals.clear()
    (reversed_order,) = run_searches(matrix, batch=slice(-1, None))
    assert reversed_order.entry == concurrent.entry
    space = matrix.tuning.get_space(matrix.cells[0].settings)
    first, second = propose_points(space, 18, concurrent.histories[0][:16])
    assert first != second


def test_each_scale_has_its_budget_and_starts_at_best_point_below(load):
    matrix = load("matrix: {steps: [40, 10, 80, 20]}\ntune: {trials: [6, 3, 1], space: auto}")
    pending = state.plan_searches(matrix.cells, matrix.tuning, FormulaStore(compute_loss))
    assert [len(search.ready_jobs) for search in pending] == [0, 3, 0, 0]
    assert [len(search.later_jobs) for search in pending] == [1, 3, 1, 3]
    third, first, fourth, second = run_searches(matrix)
    assert [len(s.entry.trials) for s in (first, second, third, fourth)] == [6, 3, 1, 1]
    for below, above in [(first, second), (second, third), (third, fourth)]:
        assert above.entry.warm_start == below.entry.cells[0]
        assert above.entry.trials[0].values == get_best_values(below)


def test_shorter_run_of_a_claim_has_the_budget_of_its_rung(load):
    matrix = load(
        "ladder: [{tokens: 16384}, {tokens: 65536}]\nmatrix: {optimizer: [adamw, sophia]}\n"
        "claims: [sophia-convergence]\ntune: {trials: [4, 2], space: auto}"
    )
    steps = {cell.label: cell.settings.steps for cell in matrix.cells}
    searches = [s.entry for s in run_searches(matrix) if s.entry.cells[0].startswith("sophia")]
    actual = {steps[e.cells[0]]: (len(e.trials), steps.get(e.warm_start)) for e in searches}
    assert actual == {8: (4, None), 16: (4, None), 32: (2, 8), 64: (2, 16)}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("base: {tokens: 16384}\nmatrix: {batch_size: [4, 8, 16]}", [4, 4, 4]),
        ("matrix: {optimizer: [adamw, sophia]}\nclaims: [sophia-convergence]", [4, 4, 4]),
        (
            "matrix: {optimizer: [adamw, lion], steps: [10, 20, 40]}\n"
            "exclude: {optimizer: lion, steps: 20}",
            [4, 2, 1, 4, 1],
        ),
    ],
)
def test_cells_that_are_compared_have_equal_budgets(load, text, expected):
    searches = run_searches(load(f"{text}\ntune: {{trials: [4, 2, 1]}}"))
    assert [len(search.entry.trials) for search in searches] == expected


def test_clip_and_options_of_the_loss_are_searched(load):
    def loss(settings):
        ratios = settings.clip / 4, settings.loss.temperature / 0.3
        return compute_loss(settings) + sum(math.log10(ratio) ** 2 for ratio in ratios)

    space = "{clip: [0.25, 4], loss.temperature: {log: [0.03, 1]}}"
    matrix = load(f"base: {{loss: infonce}}\ntune: {{trials: 12, space: {space}}}")
    (search,) = run_searches(matrix, loss)
    assert search.best_values["clip"] == 4
    assert search.best_values["loss.temperature"] == pytest.approx(0.3, rel=0.5)


def test_lora_alpha_is_searched_only_in_cells_with_a_rank(load):
    models = (
        "[hf:gpt2, {name: hf:gpt2, lora_rank: 4}, {name: hf:gpt2, lora_rank: 8, lora_alpha: 8}]"
    )
    matrix = load(f"matrix: {{model: {models}}}\ntune: {{space: {{model.lora_alpha: [4, 32]}}}}")
    spaces = [matrix.tuning.get_space(cell.settings).choices for cell in matrix.cells]
    assert spaces == [{}, {"model.lora_alpha": [4, 32]}, {}]


def test_clip_that_the_matrix_sets_is_not_searched(load):
    with pytest.raises(InputError, match=r"m\.yaml:2: the matrix both sets and tunes clip"):
        load("matrix: {clip: [0.5, 1]}\ntune: {space: {clip: [2]}}")


def test_warm_start_that_diverges_lowers_lr(load):
    def loss(settings):
        diverges = settings.steps == 20 and settings.optimizer.lr > 2e-3
        return None if diverges else compute_loss(settings)

    _, larger = run_searches(load("matrix: {steps: [10, 20]}\ntune: {trials: 3}"), loss)
    assert [trial.values[LR_PATH] for trial in larger.entry.trials] == [9.5e-3, 3e-3, 9.5e-4]


def test_scale_without_loss_gives_next_one_a_full_search(load):
    matrix = load("matrix: {steps: [10, 20]}\ntune: {trials: [4, 1]}")
    _, larger = run_searches(matrix, lambda s: compute_loss(s) if s.steps == 20 else None)
    assert (len(larger.entry.trials), larger.entry.warm_start) == (4, None)


def test_set_options_stay_fixed_while_auto_tunes_the_others(load):
    matrix = load(
        "base:\n  optimizer: {name: prodigy, lr: 1, weight_decay: 0.2}\n"
        "  schedule: {name: wsd, decay: 0.8}\ntune: {trials: 5, space: auto}"
    )
    (search,) = run_searches(matrix)
    assert search.best_values.keys() == {"optimizer.betas", "schedule.warmup"}
    assert [trial.values[LR_PATH] for trial in search.entry.trials] == [1] * 5
    assert not search.entry.at_edge


def test_search_with_a_fixed_lr_is_not_trapped_at_a_short_warmup(load):
    def loss(settings):
        warmup = settings.schedule.warmup
        return min(2.1 + warmup, 2 + math.log10(warmup / 0.5) ** 2)

    matrix = load("base: {optimizer: {name: prodigy, lr: 1}}\ntune: {trials: 5, space: auto}")
    (search,) = run_searches(matrix, loss)
    assert search.best_values["schedule.warmup"] > 0.25


def test_optimum_outside_a_range_is_flagged(load):
    space = "{lr: {log: [1e-3, 1e-2]}, schedule.warmup: {range: [0.01, 0.1]}}"
    (search,) = run_searches(load(f"tune: {{trials: 10, space: {space}}}"))
    assert (search.entry.edges, search.entry.at_edge) == (["schedule.warmup"], False)
    assert all(1e-3 <= trial.values[LR_PATH] <= 1e-2 for trial in search.entry.trials)


def test_integer_option_gets_integers(load):
    space = "{hessian_interval: {log: [2, 50]}}"
    matrix = load(f"base: {{optimizer: sophia}}\ntune: {{trials: 7, space: {space}}}")
    (search,) = run_searches(matrix)
    values = {trial.values["optimizer.hessian_interval"] for trial in search.entry.trials}
    assert len(values) > 1
    assert {type(value) for value in values} == {int}


def test_finite_space_ends_when_exhausted(load):
    space = "{lr: [1e-3, 4e-3], betas.1: [0.99]}"
    (search,) = run_searches(load(f"tune: {{trials: 9, space: {space}}}"))
    assert len(search.entry.trials) == 4
    assert search.best_values == {LR_PATH: 4e-3, "optimizer.betas": [0.9, 0.95]}


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if ":" not in name])
def test_auto_space_starts_at_defaults_inside_its_ranges(name):
    settings = Settings(optimizer=OPTIMIZERS[name]())
    space = Tuning(is_auto=True).get_space(settings)
    assert len(space.ranges) == len(settings.optimizer.search_bounds) + 2
    assert space.start["optimizer.weight_decay"] == settings.optimizer.weight_decay
    assert not [path for path, r in space.ranges.items() if r.is_at_edge(space.start[path])]


def test_auto_space_of_plugin_surrounds_its_nonzero_defaults(tmp_path):
    defaults = ("betas", (0.9, 0.999)), ("weight_decay", 0.01), ("momentum", 0.0)
    plugin = OptimizerPlugin.create_subclass("torch.optim:AdamW", tmp_path)()
    assert plugin.with_attributes(keyword_defaults=defaults).get_search_bounds() == {
        "betas.0": (0.45, 0.98),
        "betas.1": (0.99, 0.9998),
        "weight_decay": (0.001, 0.1),
    }


@given(
    st.sampled_from(["lr", "betas.0"]), st.floats(0.01, 0.99), st.floats(1e-4, 1), st.floats(0, 1)
)
def test_range_round_trip_stays_inside_and_near(option, low, gap, fraction):
    dimension = create_log_range(option, low, low + gap * (0.9999 - low))
    coordinate = dimension.encode(low) + fraction * dimension.width
    value = dimension.decode(coordinate)
    assert dimension.low <= value <= dimension.high
    assert abs(dimension.encode(value) - coordinate) <= 0.05 * dimension.width


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("lr: {log: [1e-2, 1e-4]}", '"lr" is reversed'),
        ("weight_decay: {range: [0.1, 0.1]}", '"weight_decay" is empty'),
        ("weight_decay: []", '"weight_decay" is empty'),
        ("weight_decay: {range: []}", "needs two numbers"),
        ("weight_decay: {range: [0, .inf]}", "needs two numbers"),
        ("weight_decay: {range: [0, 1], log: [1, 2]}", "exactly one"),
        ("weight_decay: {rnage: [0, 1]}", 'Did you mean "range"'),
        ("weight_decay: {log: [0, 1]}", "needs a positive number"),
        ("betas.1: {range: [0.9, 1]}", "less than 1"),
        ("betas.2: [0.9]", 'option "optimizer.betas.2"'),
        ("betas: {range: [0.8, 0.9]}", "list of two"),
        ("betas: [[0.8, 0.9]]\n    betas.0: [0.7]", "Remove one"),
        ("rho: {log: [0.01, 1]}", 'no tuned cell has an unset option "rho"'),
        ("model.width: [32]", '"model.width" cannot be tuned'),
        ("batch_size: [32]", '"batch_size" cannot be tuned'),
        ("data.validation_tokens: [64]", "cannot be tuned"),
        ("loss.temperature: [1]", 'no tuned cell has an unset option "loss.temperature"'),
        ("clipp: [2]", 'Did you mean "clip"'),
        ("warmup: [0.2]", 'Did you mean "schedule.warmup"'),
        ("clip: {range: [0, 1]}", "greater than 0"),
        ("schedule.warmup: {range: [0.1, 0.9]}", "longer than the run"),
    ],
)
def test_invalid_space_is_error_with_its_line(load, entry, expected):
    with pytest.raises(InputError) as error:
        load(f"base: {{schedule: wsd}}\ntune:\n  space:\n    {entry}")
    assert str(error.value).startswith(f"m.yaml:{4 + entry.count(chr(10))}: ")
    assert expected in str(error.value)


@pytest.mark.parametrize(
    ("tune", "expected"),
    [
        ("{trials: []}", "at least 1 item"),
        ("{trials: [5, 0]}", "greater than or equal to 1"),
        ("{trials: [2, 5]}", "needs 3 trials"),
        ("{space: atuo}", "space must be auto or a mapping"),
    ],
)
def test_invalid_tune_is_error(load, tune, expected):
    with pytest.raises(InputError, match=f"m.yaml:1: .*{expected}"):
        load(f"tune: {tune}")
