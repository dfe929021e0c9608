"""The results of plug-in validation that a worker returns to the runner. Does not import torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class CodeDependencies:
    """The digests of the user's modules, and of the installed packages that they import."""

    files: dict[Path, str]
    packages: dict[str, str]


@dataclass(frozen=True)
class PluginInspection:
    dependencies: CodeDependencies
    # Each plug-in's class attributes, by setting.
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)
