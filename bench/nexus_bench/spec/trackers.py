"""The registry of experiment trackers, which are the values of the matrix key `export`.

To add one, write a class with the interface `report.trackers.runs.RunWriter`, and list it in
`TRACKERS`. Its name is also that of its extra, and of the package that it imports.
"""

from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from typing import Final, NamedTuple

from nexus_bench.errors import InputError
from nexus_bench.spec.validation import match_name
from nexus_bench.spec.yaml_parser import YamlItem


class TrackerSpec(NamedTuple):
    target: str  # the writer's class
    environment: Mapping[str, str] = {}  # defaults that its client must see when it is imported


TRACKERS: Final = {
    "tensorboard": TrackerSpec("nexus_bench.report.trackers.tensorboard:TensorBoardWriter"),
    "mlflow": TrackerSpec(
        "nexus_bench.report.trackers.mlflow:MlflowWriter",
        # With the default of 7 retries, the export's timeout would hide the cause of a failure.
        {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2"},
    ),
    "wandb": TrackerSpec(
        "nexus_bench.report.trackers.wandb:WandbWriter", {"WANDB_ERROR_REPORTING": "false"}
    ),
}


def read_trackers(item: YamlItem) -> tuple[str, ...]:
    """Return the distinct keys of `TRACKERS` that `item`, a name or a list, matches."""
    return tuple(dict.fromkeys(match_name(entry, "tracker", TRACKERS) for entry in item.as_list()))


def require_tracker_extras(names: Iterable[str]) -> None:
    """Raise `InputError` unless the client of each of `names` is installed. Imports none."""
    # A directory of logs that is named `wandb` is found as a namespace package, with no origin.
    if missing := [name for name in names if not ((spec := find_spec(name)) and spec.origin)]:
        raise InputError(
            f"export to {' and '.join(missing)} needs an extra: "
            f'pip install ".[{",".join(missing)}]" in a clone'
        )
