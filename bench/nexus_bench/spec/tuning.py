"""The `tune` key: the trial budget of each scale, and the hyperparameters to vary."""

import difflib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from nexus_bench.records.criteria import InputModel
from nexus_bench.records.manifest import LR_PATH
from nexus_bench.records.search_range import SearchRange
from nexus_bench.spec.search_space import (
    CLIP_PATH,
    Dimension,
    SearchSpace,
    create_log_range,
    get_value,
    read_dimension,
)
from nexus_bench.spec.settings import Settings
from nexus_bench.spec.validation import validate_item
from nexus_bench.spec.yaml_parser import YamlItem
from nexus_bench.techniques.component import Component
from nexus_bench.techniques.plugin import Plugin
from nexus_bench.techniques.plugin_types import LossPlugin, OptimizerPlugin

MIN_LR_TRIALS = 3  # the fewest that can bracket the best learning rate
MAX_TRIALS = 100
_LR_RANGE_FACTOR = 1e6  # by default, only the budget limits how far the learning rate moves
_TUNABLE_COMPONENTS = ("optimizer", "schedule", "step", "loss", "model")


class TuneInput(InputModel):
    trials: (
        Annotated[int, Field(ge=MIN_LR_TRIALS, le=MAX_TRIALS)]
        | Annotated[list[Annotated[int, Field(ge=1, le=MAX_TRIALS)]], Field(min_length=1)]
    ) = Field(5, description="Trials per search, or a list with one budget per scale.")
    space: dict[str, Any] | Literal["auto"] = Field(
        {}, description="auto, or by option a list, `{range: [low, high]}` or `{log: [low, high]}`."
    )


@dataclass(frozen=True)
class Tuning:
    trials: tuple[int, ...] = (5,)  # by scale, from the smallest
    space: dict[str, Dimension] = field(default_factory=dict)  # by path
    is_auto: bool = False
    items: dict[str, YamlItem] = field(default_factory=dict, compare=False)  # by path, for errors

    def get_trial_count(self, scale_index: int) -> int:
        return self.trials[min(scale_index, len(self.trials) - 1)]

    def get_space(self, settings: Settings) -> SearchSpace | None:
        """Return the options that the cell has and does not set, or None if it is not tuned."""
        optimizer = settings.optimizer
        takes_lr = not isinstance(optimizer, OptimizerPlugin) or optimizer.takes_lr
        if optimizer.lr is not None and not (self.is_auto and takes_lr):
            return None
        lr = get_value(settings, LR_PATH)
        lr_range = SearchRange(low=lr / _LR_RANGE_FACTOR, high=lr * _LR_RANGE_FACTOR)
        dimensions: dict[str, Dimension] = {LR_PATH: lr_range} | self.space
        for setting in _TUNABLE_COMPONENTS if self.is_auto else ():
            for option, bounds in getattr(settings, setting).get_search_bounds().items():
                dimensions[f"{setting}.{option}"] = create_log_range(option, *bounds)
        tunable = {path: d for path, d in dimensions.items() if _is_tunable(settings, path)}
        return SearchSpace.from_settings(settings, tunable) if tunable else None

    def check_space(self, cells: list[Settings]) -> None:
        """Raise InputError for a path of the search space that no tuned cell can vary.

        Args:
            cells: The cells' settings. Until a worker has read a plug-in's signature, the plug-in
                accepts every option, so call this again afterwards.
        """
        for path, item in self.items.items():
            _list_tunable_cells(path, item, cells)


def read_tuning(
    item: YamlItem, cells: list[Settings], explicit_settings: Collection[str] = ()
) -> Tuning | None:
    """Validate the `tune` key against `cells`. Return None if tuning is off.

    Args:
        item: The value of the key.
        cells: The settings of the matrix's cells.
        explicit_settings: The settings that the matrix gives for any cell.
    """
    text = str(item.value).lower()
    if text in ("none", "false", "off", "no", "0"):
        return None
    if text in ("true", "on", "yes"):
        return Tuning()
    if not isinstance(item.value, dict):
        item = YamlItem({"trials": item}, item.location)
    space_item = item.value.get("space", YamlItem({}, item.location))
    if space_item.value != "auto" and not isinstance(space_item.value, dict):
        raise space_item.create_error(
            f"space must be auto or a mapping of options, not {space_item.format_value()}."
        )
    tune = validate_item(TuneInput, item, "tune")
    trials = (tune.trials,) if isinstance(tune.trials, int) else tuple(tune.trials)
    items = _read_paths({} if tune.space == "auto" else space_item.value)
    if CLIP_PATH in items and CLIP_PATH in explicit_settings:
        raise items[CLIP_PATH].create_error("the matrix both sets and tunes clip. Remove one.")
    space = {path: _read_dimension(path, entry, cells) for path, entry in items.items()}
    tuning = Tuning(trials, space, tune.space == "auto", items)
    spaces = [(cell, found) for cell in cells if (found := tuning.get_space(cell))]
    if phase_item := items.get("schedule.warmup") or items.get("schedule.decay"):
        for cell, found in spaces:
            _check_phase_lengths(cell, found, phase_item)
    required = max((_count_required_trials(found) for _, found in spaces), default=0)
    if trials[0] < required:
        raise item.create_error(
            f"tune needs {required} trials for this space: {MIN_LR_TRIALS} for a range of "
            "learning rates, and one for each listed value that is not a default."
        )
    return tuning


def _read_paths(items_by_key: dict[str, YamlItem]) -> dict[str, YamlItem]:
    """Return the items by path. A key that names no setting is an option of the optimizer."""
    items: dict[str, YamlItem] = {}
    for key, item in items_by_key.items():
        setting, separator, _ = key.partition(".")
        is_path = key == CLIP_PATH or (separator and setting in Settings.model_fields)
        path = key if is_path else f"optimizer.{key}"
        for other in items:
            if f"{path}.".startswith(f"{other}.") or other.startswith(f"{path}."):
                raise item.create_error(f'space has both "{other}" and "{path}". Remove one.')
        items[path] = item
    return items


def _read_dimension(path: str, item: YamlItem, cells: list[Settings]) -> Dimension:
    """Read `item`, and validate it for every component that declares the option."""
    dimensions = [read_dimension(path, item, c) for c in _list_tunable_cells(path, item, cells)]
    return dimensions[-1]


def _count_required_trials(space: SearchSpace) -> int:
    return (MIN_LR_TRIALS if LR_PATH in space.ranges else 1) + len(space.list_untried_choices([]))


def _check_phase_lengths(settings: Settings, space: SearchSpace, item: YamlItem) -> None:
    """Reject a space whose schedule phases can together be longer than the run."""
    values = {path: [dimension.high] for path, dimension in space.ranges.items()} | space.choices
    paths = {option: f"schedule.{option}" for option in ("warmup", "decay")}
    longest = {option: max(values[path]) for option, path in paths.items() if path in values}
    try:
        settings.schedule.with_options(**longest)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise item.create_error(f"in this space, {cause}. Narrow it.") from None


def _is_tunable(settings: Settings, path: str) -> bool:
    if path == LR_PATH:
        return settings.optimizer.lr is None
    if path == CLIP_PATH:
        return settings.clip is not None  # a custom step and step_in_backward cannot clip
    setting, option, *index = path.split(".")
    component = getattr(settings, setting)
    if not component.can_tune(option) or option in component.get_explicit_options():
        return False
    if not index or (isinstance(component, Plugin) and not component.keywords):
        return True
    default = component.get_option(option)
    return isinstance(default, tuple) and index in ([str(i)] for i in range(len(default)))


def _list_tunable_cells(path: str, item: YamlItem, cells: list[Settings]) -> list[Settings]:
    """Return the cells that declare and can vary `path`, or else one that forwards it."""
    tuned_cells = [cell for cell in cells if cell.optimizer.lr is None]
    if not tuned_cells:
        raise item.create_error(f"{_describe_missing_option(path)} Every cell sets its lr.")
    declared: dict[str, dict[Any, Settings]] = defaultdict(dict)  # by path, then by component
    for cell in tuned_cells:
        for other in filter(partial(_is_tunable, cell), _list_declared_paths(cell)):
            declared[other].setdefault(getattr(cell, other.partition(".")[0]), cell)
    setting, _, option = path.partition(".")
    parent = f"{setting}.{option.partition('.')[0]}" if option else path
    if found := [cell for cell in declared.get(parent, {}).values() if _is_tunable(cell, path)]:
        return found
    # A plug-in's **kwargs may forward any option, but would also accept a misspelled one.
    for cell in tuned_cells if setting in _TUNABLE_COMPONENTS else ():
        if _is_tunable(cell, path) and not _is_misspelled(parent, cell, declared):
            return [cell]
    if reason := _explain_untunable_path(path, tuned_cells):
        raise item.create_error(f'"{path.removeprefix("optimizer.")}" cannot be tuned: {reason}.')
    hint = _suggest_path(path, sorted(declared.keys() - {LR_PATH}))
    raise item.create_error(f"{_describe_missing_option(path)} {hint}")


def _suggest_path(path: str, valid_paths: list[str]) -> str:
    """Compare only the options, because a shared prefix would make any two paths similar."""
    paths = {other.split(".", 1)[-1]: other for other in valid_paths}
    if nearest := difflib.get_close_matches(path.split(".", 1)[-1], paths, n=1):
        return f'Did you mean "{paths[nearest[0]]}"?'
    return f"Choose from: {', '.join(valid_paths)}."


def _describe_missing_option(path: str) -> str:
    name = path if path.count(".") > 1 else path.removeprefix("optimizer.")
    return f'no tuned cell has an unset option "{name}".'


def _explain_untunable_path(path: str, cells: list[Settings]) -> str | None:
    """Return why no search may vary `path`, or None if `cells` do not have it or set it."""
    setting, _, option = path.removeprefix("optimizer.").partition(".")
    if setting not in Settings.model_fields or setting == CLIP_PATH:
        return None
    if option:
        values = (getattr(cell, setting) for cell in cells)
        owners = [v for v in values if isinstance(v, Component) and v.has_option(option)]
        if not owners or (setting in _TUNABLE_COMPONENTS and owners[0].can_tune(option)):
            return None
        if isinstance(owners[0], LossPlugin):
            return "the loss scores itself, so its values do not compare. Give it `score: task`"
    return "it defines the workload or the technique. To compare its values, use `matrix`"


def _list_declared_paths(settings: Settings) -> Iterator[str]:
    yield CLIP_PATH
    for setting in _TUNABLE_COMPONENTS:
        component = getattr(settings, setting)
        keywords = sorted(component.keywords) if isinstance(component, Plugin) else ()
        yield from (f"{setting}.{option}" for option in (*component.get_options(), *keywords))


def _is_misspelled(path: str, settings: Settings, declared_paths: Iterable[str]) -> bool:
    """Return whether the option at `path` nearly equals a declared one, given the signature."""
    setting, option = path.split(".")
    component = getattr(settings, setting)
    options = [other.partition(".")[2] for other in declared_paths]
    has_signature = isinstance(component, Plugin) and bool(component.keywords)
    return has_signature and bool(difflib.get_close_matches(option, options, cutoff=0.9))
