"""Proposes the next trials of a joint search from its space and the losses so far.

1. A search starts at the best point of the scale below. Without one, it starts at the defaults and
   brackets the learning rate, which has the largest effect.
2. Each further trial maximizes the expected improvement, among candidates near the best trials.
   After a warm start, one returns to the defaults, because a short run can favor a different basin.
3. The last trials take the listed values that no trial has had.

The proposals are a pure function of the arguments, so a search resumes from its stored losses.
"""

from collections.abc import Sequence

import numpy as np

from nexus_bench.records.manifest import LR_PATH
from nexus_bench.runner.search.acquisition import compute_expected_improvement
from nexus_bench.runner.search.bracketing import (
    SearchPoint,
    TrialHistory,
    find_best_index,
    is_best_at_edge,
    propose_lrs,
)
from nexus_bench.spec.search_space import SearchSpace

_WARMUP_PATH = "schedule.warmup"
_CANDIDATE_COUNT = 384
_LR_TRIAL_COUNT = 5  # for bisection, if the other dimensions are all lists
_RESTART_INDEX = 4  # the trial that returns to the defaults after a warm start
_TRIALS_PER_BATCH_SLOT = 8  # a batch has one trial for every so many finished ones
_LR_LENGTH_SCALE = 0.6  # the decades over which the loss changes
_LENGTH_SCALE = 1.5  # the same for any other option
_STEP_RADIUS = 0.6  # the typical limit of a candidate's step, in length scales
_PRIOR_SLOPE = 0.3  # in standard deviations of the loss per length scale


def propose_points(
    space: SearchSpace,
    trial_count: int,
    history: TrialHistory,
    smaller_scales: Sequence[TrialHistory] = (),
) -> list[SearchPoint]:
    """Return the points that can be evaluated now, concurrently, or none if the search is over.

    Args:
        space: The dimensions, and the default point.
        trial_count: The budget of this search.
        history: Its finished trials, in the order in which they were proposed.
        smaller_scales: The finished searches of the same space, from the smallest scale.
    """
    remaining = trial_count - len(history)
    scales = [
        *(trials for trials in smaller_scales if find_best_index(trials) is not None),
        history,
    ]
    if remaining <= 0:
        return []
    if len(scales) > 1 and not history:
        return [_get_best_point(scales[-2])]
    untried = space.list_untried_choices([point for trials in scales for point, _ in trials])
    if history and remaining <= len(untried):
        path, value = untried[0]
        return [_get_best_point(history) | {path: value}]
    if len(scales) > 1 and len(history) == _RESTART_INDEX:
        best_lr = {path: lr for path, lr in _get_best_point(history).items() if path == LR_PATH}
        if all(point != space.start | best_lr for point, _ in history):
            return [space.start | best_lr]
    is_lr_unknown = len(scales) == 1 or find_best_index(history) is None
    if is_lr_unknown and (opening := _propose_opening(space, history)):
        return opening[: max(1, remaining - len(untried))]

    batch_size = min(remaining - len(untried), max(1, len(history) // _TRIALS_PER_BATCH_SLOT))
    median_loss = sorted(loss for _, loss in history)[len(history) // 2]
    points: list[SearchPoint] = []
    for _ in range(batch_size):
        # Assuming a mediocre loss for the pending points moves the next one away from them.
        pending = [(point, median_loss) for point in points]
        points += _maximize_improvement(space, [*scales[:-1], [*history, *pending]])
    return points


def list_edge_paths(
    space: SearchSpace, history: TrialHistory, smaller_scales: Sequence[TrialHistory] = ()
) -> list[str]:
    """Return the paths whose optimum may lie outside what was searched.

    The best value of such a path is at an end of its range. For the learning rate, it may also be
    the lowest or highest that was tried at any scale.
    """
    best = _get_best_point(history)
    edges = {path for path, dimension in space.ranges.items() if dimension.is_at_edge(best[path])}
    if LR_PATH in space.paths:
        lrs = [point[LR_PATH] for trials in (*smaller_scales, history) for point, _ in trials]
        edges |= {LR_PATH} if best[LR_PATH] in (min(lrs), max(lrs)) else set()
    return [path for path in space.paths if path in edges]


def _get_best_point(history: TrialHistory) -> SearchPoint:
    return history[find_best_index(history) or 0][0]


def _propose_opening(space: SearchSpace, history: TrialHistory) -> list[SearchPoint]:
    """Return the first point at the next learning rates, or none once the best is bracketed."""
    if (lr_range := space.ranges.get(LR_PATH)) is None:
        return [] if history else [space.start]
    start = history[0][0] if history else space.start
    if any(point != start | {LR_PATH: point[LR_PATH]} for point, _ in history):
        return []
    is_bracketed = find_best_index(history) is not None and not is_best_at_edge(history)
    has_next_phase = len(space.ranges) > 1 or (space.choices and len(history) >= _LR_TRIAL_COUNT)
    if is_bracketed and has_next_phase:
        return []
    tried = {point[LR_PATH] for point, _ in history}
    lrs = dict.fromkeys(map(lr_range.clamp, propose_lrs(start[LR_PATH], history)))
    return [start | {LR_PATH: lr} for lr in lrs if lr not in tried]


def _maximize_improvement(space: SearchSpace, scales: list[TrialHistory]) -> list[SearchPoint]:
    """Return the best new point for the last of `scales`, or none if the space is exhausted."""
    history, scale = scales[-1], len(scales) - 1
    rng = np.random.default_rng([scale, len(history)])
    ranked = [point for point, _ in sorted(history, key=lambda trial: trial[1])]
    centers = [ranked[0], ranked[0], *ranked[:2]]
    perturbed = (
        _perturb_point(space, centers[index % len(centers)], rng)
        for index in range(_CANDIDATE_COUNT)
    )
    candidates = [point for point in perturbed if point not in ranked]
    if not candidates:
        return []
    inputs = np.array(
        [_encode_point(space, p, index) for index, trials in enumerate(scales) for p, _ in trials]
    )
    losses = np.array([loss for trials in scales for _, loss in trials])
    encoded = np.array([_encode_point(space, point, scale) for point in candidates])
    slopes = np.zeros(inputs.shape[1])
    slopes[: len(space.ranges)] = [_get_prior_slope(space, path) for path in space.ranges]
    scores = compute_expected_improvement(inputs, losses, encoded, slopes)
    return [candidates[int(scores.argmax())]]


def _get_prior_slope(space: SearchSpace, path: str) -> float:
    """Return the expected slope of the loss along `path`, which decides the direction tried first.

    A warm-up that is too short or a decay rate that is too high destabilizes a run, while the
    opposite error costs little.
    """
    if path == _WARMUP_PATH:
        return -_PRIOR_SLOPE
    return _PRIOR_SLOPE if space.ranges[path].scale == "log_complement" else 0


def _get_length_scale(space: SearchSpace, path: str) -> float:
    return min(space.ranges[path].width, _LR_LENGTH_SCALE if path == LR_PATH else _LENGTH_SCALE)


def _perturb_point(
    space: SearchSpace, center: SearchPoint, rng: np.random.Generator
) -> SearchPoint:
    """Return `center` with a random subset of its values changed."""
    point, radius = dict(center), _STEP_RADIUS * rng.uniform(0.3, 1.5)
    for path, dimension in space.ranges.items():
        if rng.random() < 0.8:
            step = radius * rng.uniform(-1, 1) * _get_length_scale(space, path)
            point[path] = dimension.decode(dimension.encode(center[path]) + step)
    for path, values in space.choices.items():
        if rng.random() < 0.3:
            point[path] = values[rng.integers(len(values))]
    return point


def _encode_point(space: SearchSpace, point: SearchPoint, scale: int) -> list[float]:
    """Return the coordinates of `point`, with choices one-hot encoded, and then `scale`."""
    return [
        *(
            dimension.encode(point[path]) / _get_length_scale(space, path)
            for path, dimension in space.ranges.items()
        ),
        *(
            0.7 * (path in point and point[path] == value)
            for path, values in space.choices.items()
            for value in values
        ),
        scale,
    ]
