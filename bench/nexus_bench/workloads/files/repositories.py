"""Reads the splits that a dataset directory declares: by `save_to_disk`, or in a dataset card."""

import json
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from nexus_bench.errors import InputError, format_suggestion
from nexus_bench.workloads.files.text_reader import summarize_error

CARD_NAME = "README.md"
_FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---", re.DOTALL)


class _CardModel(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)


class _SplitFiles(_CardModel):
    split: str
    path: str | list[str]


class CardConfig(_CardModel):
    """An entry of `configs` in a dataset card."""

    config_name: str
    default: bool = False
    data_dir: str = ""
    data_files: str | list[str] | list[_SplitFiles] = []

    def get_patterns(self) -> dict[str, list[str]]:
        """Return each split's glob patterns, relative to the repository. May be empty."""
        patterns: dict[str, list[str]] = {}
        for entry in _to_list(self.data_files):
            files = _SplitFiles(split="train", path=entry) if isinstance(entry, str) else entry
            for path in (Path(self.data_dir, path) for path in _to_list(files.path)):
                if path.is_absolute() or ".." in path.parts:
                    raise InputError(f'{CARD_NAME} names "{path}", which is outside the dataset.')
                patterns.setdefault(files.split, []).append(path.as_posix())
        return patterns


class _Card(_CardModel):
    configs: list[CardConfig] | None = None


def read_card_config(directory: Path, config_name: str | None) -> CardConfig | None:
    """Return the named or default config of a dataset card, or None if there is none."""
    configs = {config.config_name: config for config in _read_card_configs(directory / CARD_NAME)}
    if config_name is not None:
        if config_name not in configs:
            hint = (
                format_suggestion(config_name, configs) if configs else f"No {CARD_NAME} lists any."
            )
            raise InputError(f'it has no config "{config_name}". {hint}')
        return configs[config_name]
    defaults = [config for name, config in configs.items() if config.default or name == "default"]
    if len(configs) > 1 and len(defaults) != 1:
        raise InputError(f"it has several configs. Set `config` to one of: {', '.join(configs)}.")
    return next(iter(defaults or configs.values()), None)


def read_saved_splits(directory: Path) -> dict[str, list[Path]]:
    """Return each split's shards if `save_to_disk` wrote `directory`, and otherwise nothing."""
    try:
        if (path := directory / "dataset_dict.json").is_file():
            names = json.loads(path.read_bytes())["splits"]
            return {name: _read_shard_paths(directory / name) for name in names}
        if (directory / "state.json").is_file() and (directory / "dataset_info.json").is_file():
            return {"train": _read_shard_paths(directory)}
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"the JSON files in {directory.name} are not as `save_to_disk` writes them. "
            "Save the dataset again."
        ) from None
    return {}


def _read_shard_paths(directory: Path) -> list[Path]:
    state = json.loads((directory / "state.json").read_bytes())
    return [directory / entry["filename"] for entry in state["_data_files"]]


def _read_card_configs(path: Path) -> list[CardConfig]:
    if not path.is_file():
        return []
    match = _FRONT_MATTER.match(path.read_text("utf-8-sig", errors="replace"))
    if not (match and re.search("^configs:", match[1], re.MULTILINE)):
        return []
    try:
        return _Card.model_validate(YAML(typ="safe").load(match[1])).configs or []
    except (YAMLError, ValidationError) as error:
        cause = summarize_error(error)
        raise InputError(f"`configs` in {CARD_NAME} cannot be read: {cause}") from None


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
