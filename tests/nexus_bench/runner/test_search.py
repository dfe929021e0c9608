"""The sampler, on loss functions whose optimum is known."""

import math

from hypothesis import given
from hypothesis import strategies as st

from nexus_bench.records.manifest import LR_PATH
from nexus_bench.records.search_range import SearchRange
from nexus_bench.runner.search.bracketing import find_best_index, is_best_at_edge
from nexus_bench.runner.search.sampler import propose_points
from nexus_bench.spec.search_space import SearchSpace


def run_search(loss, trials, choices=None):
    space = SearchSpace({LR_PATH: SearchRange(low=1e-9, high=1e3)}, choices or {}, {LR_PATH: 1e-3})
    history = []
    while points := propose_points(space, trials, history):
        history += [(point, loss(point)) for point in points]
    return history


def create_quadratic_loss(exponent):
    return lambda point: (math.log10(point[LR_PATH]) - exponent) ** 2


@given(st.floats(-4.4, -1.6), st.integers(8, 12))
def test_search_uses_all_trials_and_brackets_best_lr(exponent, trials):
    history = run_search(create_quadratic_loss(exponent), trials)
    assert len({point[LR_PATH] for point, _ in history}) == len(history) == trials
    assert not is_best_at_edge(history)
    assert abs(math.log10(history[find_best_index(history)][0][LR_PATH]) - exponent) < 0.13


def test_unreachable_best_lr_is_flagged_at_edge():
    history = run_search(create_quadratic_loss(2), trials=5)
    assert (history[find_best_index(history)][0][LR_PATH], is_best_at_edge(history)) == (
        0.032,
        True,
    )


def test_search_lowers_lr_while_all_trials_diverge():
    history = run_search(lambda point: math.inf if point[LR_PATH] > 5e-5 else 1.0, trials=5)
    assert history[find_best_index(history)][0][LR_PATH] == 3.2e-5
    assert find_best_index(run_search(lambda point: math.inf, trials=5)) is None


def test_other_hyperparameters_are_tried_at_best_point():
    def loss(point):
        return (
            create_quadratic_loss(-3)(point)
            + {None: 0, "bad": 1, "good": -1}[point.get("a")]
            - point.get("b", 0)
        )

    history = run_search(loss, trials=7, choices={"a": ["good", "bad"], "b": [1]})
    assert len(history) == 7
    assert history[find_best_index(history)][0] == {LR_PATH: 1e-3, "a": "good", "b": 1}


def test_warm_start_in_a_worse_basin_returns_to_the_defaults():
    def loss(point):
        return min(1 + abs(math.log10(point["warmup"] / 0.3)), 1.2 + point["warmup"])

    ranges = {LR_PATH: SearchRange(low=1e-9, high=1e3), "warmup": SearchRange(low=1e-6, high=1)}
    space = SearchSpace(ranges, {}, {LR_PATH: 1e-3, "warmup": 0.3})
    below = [({LR_PATH: 1e-2, "warmup": 1e-6}, 2.0), (space.start, 3.0)]
    history = []
    while points := propose_points(space, 5, history, [below]):
        history += [(point, loss(point)) for point in points]
    assert min(value for _, value in history[:-1]) > 1.2
    assert history[-1] == (
        {LR_PATH: history[find_best_index(history[:-1])][0][LR_PATH], "warmup": 0.3},
        1,
    )
