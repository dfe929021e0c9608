"""Models: a decoder in several sizes, a ResNet, transformers and timm models, and plug-ins."""

import os
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from nexus_bench.techniques.component import (
    Component,
    ExternalComponent,
    create_registry,
    resolve_path,
)
from nexus_bench.techniques.plugin import Plugin
from nexus_bench.techniques.tasks import LM_HEAD, TASKS, ExampleKind, ModelHead

FineTuning = Literal["full", "lora"]


class ModelSpec(Component):
    example_kinds: ClassVar[tuple[ExampleKind, ...]] = ("sequence",)

    def supports_task(self, task: str) -> bool:
        return TASKS[task].example_kind in self.example_kinds

    def can_tune(self, option: str) -> bool:
        return False  # the architecture is part of the scale

    def build(
        self, vocab_size: int, seq_len: int, load_weights: bool = True, head: ModelHead = LM_HEAD
    ) -> Any:
        """Build the model for data with this `vocab_size` and `seq_len`.

        Without `load_weights`, no pretrained weights are read. A pretrained model gets `head`.
        """
        return self.load()(**self.get_options())

    @property
    def approximate_parameter_count(self) -> int | None:
        """The approximate parameter count, or None if the options do not determine it."""
        return None

    def get_fine_tuning(self) -> FineTuning | None:
        """Return how a pretrained model is fine-tuned, or None if it trains from scratch."""
        return None


class GptSpec(ModelSpec):
    example_kinds = ("sequence", "pair")
    target = "nexus_bench.workloads.decoder:Decoder"

    layers: PositiveInt
    width: PositiveInt
    heads: PositiveInt
    vocab_size: int = Field(256, ge=256)  # the built-in data has byte tokens
    tied: bool = False  # the head shares the embedding's weight

    @model_validator(mode="after")
    def _check_head_width(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(
                f"width {self.width} must be a multiple of twice the {self.heads} heads, "
                "because rotary embeddings rotate pairs of a head's features"
            )
        return self

    @property
    def approximate_parameter_count(self) -> int:
        return self.width * (12 * self.layers * self.width + self.vocab_size)


class GptTinySpec(GptSpec):
    """0.14M parameters."""

    name = "gpt-tiny"
    layers: PositiveInt = 2
    width: PositiveInt = 64
    heads: PositiveInt = 2


class GptSmallSpec(GptSpec):
    """0.87M parameters."""

    name = "gpt-small"
    layers: PositiveInt = 4
    width: PositiveInt = 128
    heads: PositiveInt = 4


class Gpt10mSpec(GptSpec):
    """10.8M parameters."""

    name = "gpt-10m"
    layers: PositiveInt = 6
    width: PositiveInt = 384
    heads: PositiveInt = 6


class Gpt30mSpec(GptSpec):
    """31.9M parameters."""

    name = "gpt-30m"
    layers: PositiveInt = 10
    width: PositiveInt = 512
    heads: PositiveInt = 8


class Gpt60mSpec(GptSpec):
    """59.8M parameters."""

    name = "gpt-60m"
    layers: PositiveInt = 12
    width: PositiveInt = 640
    heads: PositiveInt = 10


class Gpt120mSpec(GptSpec):
    """122M parameters."""

    name = "gpt-120m"
    layers: PositiveInt = 12
    width: PositiveInt = 896
    heads: PositiveInt = 14


class Gpt124mSpec(GptSpec):
    """124M parameters: GPT-2's size, with Llama's blocks."""

    name = "gpt2-124m"
    layers: PositiveInt = 12
    width: PositiveInt = 768
    heads: PositiveInt = 12
    vocab_size: int = Field(50304, ge=256)
    tied: bool = True


class Llama1bSpec(GptSpec):
    """1.06B parameters."""

    name = "llama-1b"
    layers: PositiveInt = 18
    width: PositiveInt = 2048
    heads: PositiveInt = 16
    vocab_size: int = Field(32000, ge=256)


class Llama7bSpec(GptSpec):
    """6.74B parameters: the shape of Llama 2 7B."""

    name = "llama-7b"
    layers: PositiveInt = 32
    width: PositiveInt = 4096
    heads: PositiveInt = 32
    vocab_size: int = Field(32000, ge=256)


class ResNetTinySpec(ModelSpec):
    """0.08M parameters: a ResNet-8 for small images."""

    name = "resnet-tiny"
    example_kinds = ("labeled",)
    target = "nexus_bench.workloads.models.resnet:ResNet"
    blocks: PositiveInt = 1  # in each of three stages
    width: PositiveInt = 16
    channels: PositiveInt = 3
    norm: Literal["batch", "group"] = "batch"

    def build(
        self, vocab_size: int, seq_len: int, load_weights: bool = True, head: ModelHead = LM_HEAD
    ) -> Any:
        return self.load()(vocab_size, **self.get_options())

    @property
    def approximate_parameter_count(self) -> int:
        return self.width**2 * (378 * self.blocks - 80)


NameList = Annotated[
    tuple[str, ...], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)
]


class PretrainedSpec(ModelSpec, ExternalComponent):
    """A model that another package implements, by its hub ID or its directory."""

    package: ClassVar[str]
    # The module with `load_model`, `load_preprocessor` and `compute_model_digest`.
    backend: ClassVar[str]
    slow_imports: ClassVar[tuple[str, ...]] = ()  # those that `backend` makes lazily

    pretrained: bool = True  # if false, randomly initialized from its config
    revision: str | None = None
    lora_rank: PositiveInt | None = None
    lora_alpha: PositiveInt | None = None  # by default, twice the rank
    lora_targets: NameList = ()  # by default, every linear layer but the head
    freeze: NameList = ()  # substrings of parameter names

    @classmethod
    def validate_name(cls) -> None:
        cls.resolve_source(cls.raw_name, cls.matrix_directory)

    @model_validator(mode="after")
    def _check_lora_options(self) -> Self:
        if (self.lora_alpha or self.lora_targets) and not self.lora_rank:
            raise ValueError("lora_alpha and lora_targets need a lora_rank")
        if self.lora_rank:
            _require_package("peft", "hf")
        return self

    def can_tune(self, option: str) -> bool:
        return option == "lora_alpha" and self.lora_rank is not None

    @property
    def source(self) -> str:
        return self.resolve_source(self.raw_name, self.matrix_directory)

    @property
    def preload_modules(self) -> tuple[str, ...]:
        """The modules that it needs and that take seconds to import."""
        return *self.slow_imports, self.backend, *["peft"] * bool(self.lora_rank)

    def import_backend(self) -> Any:
        return import_module(self.backend)

    def build(
        self, vocab_size: int, seq_len: int, load_weights: bool = True, head: ModelHead = LM_HEAD
    ) -> Any:
        """Read only local files, so that a new hub commit cannot affect a run."""
        return self.import_backend().load_model(self, load_weights, head, local_files_only=True)[0]

    def get_fine_tuning(self) -> FineTuning | None:
        if not self.pretrained:
            return None
        return "lora" if self.lora_rank else "full"

    @classmethod
    def resolve_source(cls, raw_name: str, directory: Path) -> str:
        """Return the hub ID or the local directory that a name such as `hf:ID` refers to.

        Raises:
            ValueError: `package` is not installed, or the name is a path but not a directory.
        """
        _require_package(cls.package, cls.prefix.removesuffix(":"))
        location = raw_name.removeprefix(cls.prefix).strip()
        path = resolve_path(directory, location)
        if path.is_dir():
            return os.fspath(path)
        if path.exists() or location.startswith((".", "/", "~")) or location.count("/") > 1:
            raise ValueError(f"there is no directory {path}. Paths are relative to the matrix")
        return location


class HuggingFaceSpec(PretrainedSpec):
    """A model from the Hugging Face hub or a directory, with its tokenizer and the task's head."""

    name = "hf:ID"
    pattern = r"hf:.+"
    prefix = "hf:"
    example_kinds = ("sequence", "labeled", "labeled_text", "source_target")
    package = "transformers"
    backend = "nexus_bench.workloads.models.huggingface"
    slow_imports = ("transformers.modeling_utils", "transformers.modeling_layers")


class TimmSpec(PretrainedSpec):
    """An image classifier from timm, by name, hub ID or directory, with its preprocessing."""

    name = "timm:ID"
    pattern = r"timm:(?!create_model$|models\.).+"  # those are callables, and so plug-ins
    prefix = "timm:"
    example_kinds = ("labeled",)
    package = "timm"
    backend = "nexus_bench.workloads.models.timm_models"


def _require_package(package: str, extra: str) -> None:
    if find_spec(package) is None:
        raise ValueError(f"it needs {package}, from the {extra} extra: pip install {package}")


class ModelPlugin(ModelSpec, Plugin):
    """Returns a module that maps inputs to logits. Gets vocab_size and seq_len if it names them."""

    setting = "model"
    example_kinds = ("sequence", "labeled", "labeled_text", "source_target")
    fine_tuning: ClassVar[FineTuning | None] = None  # until a worker has built the model

    def get_fine_tuning(self) -> FineTuning | None:
        return self.fine_tuning

    def can_tune(self, option: str) -> bool:
        return self.has_option(option)  # the planner rejects one that changes the size

    def uses_data_vocab_size(self) -> bool:
        return (
            "vocab_size" in self.get_signature_parameters()
            and "vocab_size" not in self.get_arguments()
        )

    def build(
        self, vocab_size: int, seq_len: int, load_weights: bool = True, head: ModelHead = LM_HEAD
    ) -> Any:
        model = self.call(optional_arguments={"vocab_size": vocab_size, "seq_len": seq_len})
        if not isinstance(model, resolve_name("torch.nn:Module")):
            raise self.create_return_error(model, "a torch.nn.Module")
        if hasattr(config := getattr(model, "config", None), "use_cache"):
            config.use_cache = False  # type: ignore[union-attr]  # only generation reads it
        # from_pretrained returns the model in eval mode. If the root is in training mode,
        # submodules that the plug-in put in eval mode stay so.
        return model if model.training else model.train()


MODELS = create_registry(
    GptTinySpec,
    GptSmallSpec,
    Gpt10mSpec,
    Gpt30mSpec,
    Gpt60mSpec,
    Gpt120mSpec,
    Gpt124mSpec,
    Llama1bSpec,
    Llama7bSpec,
    ResNetTinySpec,
    HuggingFaceSpec,
    TimmSpec,
    ModelPlugin,
)
