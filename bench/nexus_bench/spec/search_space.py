"""The hyperparameters that one search varies, addressed by paths such as "optimizer.betas.0"."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from nexus_bench.records.manifest import LR_PATH
from nexus_bench.records.search_range import SearchRange
from nexus_bench.spec.component_lookup import get_matrix_name
from nexus_bench.spec.settings import Settings
from nexus_bench.spec.sweeps import parse_component, parse_scalar
from nexus_bench.spec.yaml_parser import YamlItem
from nexus_bench.techniques.models import PretrainedSpec
from nexus_bench.techniques.plugin import Plugin, make_hashable

Dimension = SearchRange | list[Any]

CLIP_PATH = "clip"  # the one hyperparameter that is a setting, and not a component's option

_DECAY_RATES = ("betas", "momentum")  # their effect depends on log(1 - value)
_MAX_MAGNITUDE = 1e100


@dataclass(frozen=True)
class SearchSpace:
    ranges: dict[str, SearchRange]
    choices: dict[str, list[Any]]
    start: dict[str, Any]  # the first point; it omits a choice whose default is unknown

    @classmethod
    def from_settings(cls, settings: Settings, dimensions: Mapping[str, Dimension]) -> Self:
        """Return the space that starts at the defaults in `settings`, which join the choices."""
        ranges, choices, start = {}, {}, {}
        for path, dimension in dimensions.items():
            default = get_value(settings, path)
            if isinstance(dimension, SearchRange):
                middle = (dimension.encode(dimension.low) + dimension.encode(dimension.high)) / 2
                is_inside = default is not None and dimension.clamp(default) == default
                ranges[path] = dimension
                start[path] = default if is_inside else dimension.decode(middle)
            elif path == LR_PATH:  # listed learning rates are the only candidates
                choices[path], start[path] = dimension, dimension[0]
            elif default is None:
                choices[path] = dimension
            else:
                choices[path] = [default, *(value for value in dimension if value != default)]
                start[path] = default
        return cls(ranges, choices, start)

    @property
    def paths(self) -> list[str]:
        return [*self.ranges, *self.choices]

    def list_untried_choices(self, points: Sequence[dict[str, Any]]) -> list[tuple[str, Any]]:
        """Return each listed (path, value) that neither the start nor any of `points` has."""
        return [
            (path, value)
            for path, values in self.choices.items()
            for value in values
            if not any(path in point and point[path] == value for point in (self.start, *points))
        ]


def get_value(settings: Settings, path: str) -> Any:
    """Return the value at `path` in `settings`, or None if it is unknown."""
    if path == LR_PATH:
        return settings.resolve_optimizer().lr
    if path == CLIP_PATH:
        return settings.clip
    setting, option, *index = path.split(".")
    value = getattr(settings, setting).get_option(option)
    return value[int(index[0])] if index and value is not None else value


def merge_elements(settings: Settings, point: Mapping[str, Any]) -> dict[str, Any]:
    """Return `point` for `Settings.with_options`: with a whole list in place of its elements."""
    options: dict[str, Any] = {}
    for path, value in point.items():
        if path.count(".") == 2:
            parent, _, index = path.rpartition(".")
            options.setdefault(parent, list(get_value(settings, parent)))[int(index)] = value
        else:
            options[path] = value
    return options


def create_log_range(option: str, low: float, high: float) -> SearchRange:
    """Return a log range of `option`, or of its complement if it is a decay rate."""
    is_decay_rate = option.partition(".")[0] in _DECAY_RATES and high < 1
    return SearchRange(low=low, high=high, scale="log_complement" if is_decay_rate else "log")


def read_dimension(path: str, item: YamlItem, settings: Settings) -> Dimension:
    """Read a list, `{range: [low, high]}` or `{log: [low, high]}` of `path` in `settings`."""
    description = f'the space of "{path.removeprefix("optimizer.")}"'
    if not isinstance(item.value, dict):
        values = [_parse_value(path, element, settings) for element in item.as_list()]
        if not values:
            raise item.create_error(f"{description} is empty.")
        return list({make_hashable(value): value for value in values}.values())
    if len(item.require_keys(description, ("range", "log"))) != 1:
        raise item.create_error(f"{description} needs exactly one of `range` and `log`.")
    ((kind, ends),) = item.value.items()
    if len(ends.as_list()) != 2 or not all(map(_is_number, ends.as_list())):
        raise ends.create_error(f"{description} needs two numbers: `{{{kind}: [low, high]}}`.")
    low, high = (_parse_value(path, end, settings) for end in ends.as_list())
    if low >= high:
        raise ends.create_error(
            f"{description} is {'reversed' if low > high else 'empty'}: [{low}, {high}]. "
            "Give the lower end first, and a higher one second."
        )
    if kind == "log" and low <= 0:
        raise ends.create_error(f"{description} starts at {low}. `log` needs a positive number.")
    dimension = SearchRange(low=low, high=high, scale="linear")
    if kind == "log":
        dimension = create_log_range(path.partition(".")[2], low, high)
    # A plug-in's option has no type, and [0, 1] usually means a fraction.
    is_plugin = isinstance(getattr(settings, path.partition(".")[0]), Plugin)
    is_fraction = is_plugin and (low, high) == (0, 1)
    is_integer = isinstance(low, int) and isinstance(high, int) and not is_fraction
    return dimension.model_copy(update={"is_integer": is_integer})


def _is_number(item: YamlItem) -> bool:
    return type(item.value) in (int, float) and abs(item.value) < _MAX_MAGNITUDE


def _parse_value(path: str, item: YamlItem, settings: Settings) -> Any:
    """Return `item` as the option at `path` would store it, or raise InputError."""
    if path == CLIP_PATH:
        return parse_scalar(path, item)
    setting, option, *index = path.split(".")
    component = getattr(settings, setting)
    default = component.get_option(option)
    if index and default is None:  # of a plug-in, which validates its own options
        return item.to_python()
    if index:
        elements = [YamlItem(element, item.location) for element in default]
        elements[int(index[0])] = item
        item = YamlItem(elements, item.location)
    given = {"name": YamlItem(get_matrix_name(component), item.location), option: item}
    if isinstance(component, PretrainedSpec):  # lora_alpha is valid only with a rank
        given["lora_rank"] = YamlItem(component.lora_rank, item.location)
    if setting == "schedule" and option in ("warmup", "decay") and component.has_option("decay"):
        # The caller checks the sum of the phases, with the cell's own lengths.
        given["decay" if option == "warmup" else "warmup"] = YamlItem(0, item.location)
    value = parse_component(setting, YamlItem(given, item.location)).value.get_option(option)
    return value[int(index[0])] if index else value
