"""Data sources: built-in corpora, files and plug-ins."""

import glob
import os
import re
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from nexus_bench.errors import format_suggestion
from nexus_bench.techniques.columns import Columns
from nexus_bench.techniques.component import (
    Component,
    ExternalComponent,
    create_registry,
    resolve_path,
    sanitize_for_report,
)
from nexus_bench.techniques.models import HuggingFaceSpec
from nexus_bench.techniques.plugin import Plugin
from nexus_bench.techniques.tasks import TASKS, ExampleKind

PLAIN_TEMPLATE = "plain"
BYTES = "bytes"


class DataSpec(Component):
    targets: ClassVar[dict[ExampleKind, str]]  # the corpus of each kind of example
    is_builtin_text: ClassVar[bool] = False  # if so, a model's own tokenizer encodes it

    validation_tokens: PositiveInt = 32768  # scored at each evaluation

    def supports_task(self, task: str) -> bool:
        return TASKS[task].example_kind in self.targets

    def load_corpus(self, task: str) -> Any:
        return resolve_name(self.targets[TASKS[task].example_kind])()


class PythonStdlibSpec(DataSpec):
    """The source of Python's standard library, split by file; or its functions and docstrings."""

    name = "python-stdlib"
    is_builtin_text = True
    targets = {
        "sequence": "nexus_bench.workloads.data.builtin_text:load_python_stdlib",
        "pair": "nexus_bench.workloads.data.builtin_text:load_python_stdlib_pairs",
    }


class TorchSourceSpec(DataSpec):
    """About 115 MB for GPU runs: the installed source of torch, SymPy, SciPy and others."""

    name = "torch-source"
    is_builtin_text = True
    targets = {"sequence": "nexus_bench.workloads.data.torch_source:load_torch_source"}

    validation_tokens: PositiveInt = 262144


class SyntheticSpec(DataSpec):
    """A seeded source with an entropy of 1.28 nats a token, the same on every machine."""

    name = "synthetic"
    targets = {"sequence": "nexus_bench.workloads.data.builtin_text:generate_synthetic"}


class ShapesSpec(DataSpec):
    """Seeded 32 x 32 images of ten shapes, with an entropy of 0.50 nats a label."""

    name = "shapes"
    targets = {"labeled": "nexus_bench.workloads.data.builtin_images:generate_shapes"}


class DataPlugin(DataSpec, Plugin):
    """Called with `split`, train or validation. Returns a dataset of (input, target) or dicts."""

    setting = "data"

    def supports_task(self, task: str) -> bool:
        return True


class FilesSpec(DataSpec, ExternalComponent):
    """Files of tables, text or tokens; class directories of images; or a dataset hf:OWNER/NAME."""

    name = "FILE"
    prefix = HuggingFaceSpec.prefix

    columns: Columns | None = None  # by default, the layout is detected from the column names
    config: str | None = None  # the configuration of a dataset repository
    split: str | None = None  # the training split; by default, train
    validation_split: str | None = None  # by default, validation, dev or test
    revision: str | None = None  # a branch, tag or commit on the hub
    # A file, directory or glob; by default, split off the training data.
    validation: str | None = None
    validation_share: float = Field(0.1, gt=0, lt=1)
    tokenizer: str | None = None  # hf:ID or bytes; by default, the model's
    chat_template: str | None = None  # a Jinja file or plain; by default, the tokenizer's
    pack: bool = True  # sequence packing, if the model isolates packed examples
    dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = None  # of a .bin file
    vocab_size: PositiveInt | None = None  # of a token file, for a model plug-in

    @classmethod
    def matches_name(cls, raw_name: str, directory: Path) -> bool:
        exists = os.path.exists(directory / raw_name)  # noqa: PTH110 (Path's can raise)
        return bool(re.search(r"[./*]", raw_name) or (raw_name and exists))

    @classmethod
    def validate_name(cls) -> None:
        if not cls.get_hub_id():
            _check_exists(cls.path)

    @classmethod
    def get_hub_id(cls) -> str | None:
        """Return OWNER/NAME for `hf:OWNER/NAME`, unless a local copy has that path."""
        match = re.fullmatch(rf"{cls.prefix}(\w[\w.-]*/[\w.-]+)", cls.raw_name)
        return match[1] if match and not cls.path.exists() else None

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        for path in (self.resolve_option_path(self.validation), self.template):
            if isinstance(path, Path):
                _check_exists(path)
        if self.validation and self.validation_split:
            raise ValueError("validation and validation_split are alternatives. Remove one")
        if self.revision and not self.get_hub_id():
            raise ValueError("revision applies only to a dataset on the hub, hf:OWNER/NAME")
        if self.tokenizer not in (None, BYTES):
            if not HuggingFaceSpec.matches_name(str(self.tokenizer), self.matrix_directory):
                raise ValueError(f"write the tokenizer as hf:{self.tokenizer}, or as {BYTES}")
            HuggingFaceSpec.resolve_source(str(self.tokenizer), self.matrix_directory)
        return self

    def supports_task(self, task: str) -> bool:
        if TASKS[task].example_kind == "labeled":
            return self.path.is_dir()
        return TASKS[task].example_kind == "sequence" or TASKS[task].table_loader is not None

    def resolve_option_path(self, raw_path: str | None) -> Path | None:
        return resolve_path(self.matrix_directory, raw_path) if raw_path else None

    @property
    def template(self) -> Path | str | None:
        is_plain = self.chat_template == PLAIN_TEMPLATE
        return PLAIN_TEMPLATE if is_plain else self.resolve_option_path(self.chat_template)

    def get_public_options(self) -> dict[str, Any]:
        def sanitize(text: str) -> str:
            location = text.removeprefix(HuggingFaceSpec.prefix)
            return text.removesuffix(location) + sanitize_for_report(
                location, self.matrix_directory
            )

        options = {option: sanitize(v) if isinstance(v, str) else v for option, v in self}
        options["columns"] = self.columns.model_dump() if self.columns else None
        # Omit unset options, so that records compare equal with those of versions that lack them.
        for option in ("columns", "config", "split", "validation_split", "revision"):
            if option not in self.model_fields_set:
                del options[option]
        return options


def expand_pattern(path: Path) -> list[Path]:
    """Return `path` if it exists, and otherwise the paths that it matches as a glob."""
    if path.exists():
        return [path]
    root = next(parent for parent in path.parents if parent.exists())  # not treated as a glob
    names = glob.glob(os.fspath(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return [root / name for name in names]


def _check_exists(path: Path) -> None:
    if not expand_pattern(path):
        siblings = sorted(other.name for other in path.parent.glob(f"*{glob.escape(path.suffix)}"))
        hint = f". {format_suggestion(path.name, siblings[:20])}" if siblings else ""
        if not (path.suffix or path.parent.exists()):
            hint = f". For a dataset on the hub, write hf:{path.parent.name}/{path.name}"
        raise ValueError(f"there is no {path}. Paths are relative to the matrix{hint}".rstrip("."))


DATA = create_registry(
    PythonStdlibSpec, TorchSourceSpec, SyntheticSpec, ShapesSpec, DataPlugin, FilesSpec
)
