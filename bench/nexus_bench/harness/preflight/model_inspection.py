"""Inspects a model or a teacher before the sweep: its vocabulary, tokenizer and limits.

The `huggingface` module is imported where it is used, because it needs the optional `hf` extra.
"""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from pkgutil import resolve_name
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from nexus.training.loop import compute_logits
from nexus_bench.errors import InputError
from nexus_bench.harness._torch import use_fake_tensors
from nexus_bench.harness.preflight.token_isolation import MAX_PROBE_LENGTH, DependencyProbe
from nexus_bench.spec.workload_key import WorkloadKey
from nexus_bench.techniques.data import BYTES, DataSpec, FilesSpec
from nexus_bench.techniques.models import (
    FineTuning,
    GptSpec,
    HuggingFaceSpec,
    ModelPlugin,
    ModelSpec,
    PretrainedSpec,
    ResNetTinySpec,
    TimmSpec,
)
from nexus_bench.techniques.tasks import TASKS, ModelHead
from nexus_bench.workloads.data.batching import map_tensors
from nexus_bench.workloads.data.types import Batch, Corpus
from nexus_bench.workloads.digests import compute_digest
from nexus_bench.workloads.files.padding import PaddedCorpus
from nexus_bench.workloads.files.tokenizers import ByteTokenizer, HuggingFaceTokenizer, Tokenizer
from nexus_bench.workloads.images.preprocessing import Preprocessor, create_builtin_preprocessor
from nexus_bench.workloads.models.classification_head import get_class_names
from nexus_bench.workloads.rng import seed_global_rngs

# Above this, a forward pass of `seq_len` tokens on a CPU takes too long for a check.
_LARGE_PARAMETER_COUNT = 10**9


class ModelInspector:
    """Answers queries about `model`, and builds it lazily: on fake tensors for an estimate."""

    def __init__(self, model: ModelSpec, inputs: WorkloadKey) -> None:
        self.model, self._inputs = model, inputs
        self.vocab_size = 256  # replaced by the data's vocabulary size
        self.head = ModelHead(inputs.task)  # likewise, before the model is built
        self.notes: list[str] = []
        self._task = TASKS[inputs.task]

    @property
    def configured_vocab_size(self) -> int | None:
        config = self.model if isinstance(self.model, GptSpec) else self._config
        return getattr(config, "vocab_size", None)

    @property
    def checkpoint_class_names(self) -> tuple[str, ...]:
        """The classes of the checkpoint's own head for the task, or () if it has none."""
        if isinstance(self.model, TimmSpec):
            return tuple(self.model.import_backend().load_class_names(self.model))
        is_pretrained = self._config and getattr(self.model, "pretrained", True)
        return get_class_names(self._root_config, self._inputs.task) if is_pretrained else ()

    def count_parameters(self) -> int:
        return self.model.approximate_parameter_count or sum(
            weight.numel() for weight in self._module.parameters()
        )

    def load_tokenizer(self, **hub_options: Any) -> HuggingFaceTokenizer | None:
        model, tokenizer = self.model, None
        if isinstance(model, HuggingFaceSpec):
            from nexus_bench.workloads.models import huggingface

            tokenizer = huggingface.load_tokenizer(
                model.source, model.name, model.revision, **hub_options
            )
        elif self._config and (source := getattr(self._module, "name_or_path", None)):
            from nexus_bench.workloads.models import huggingface

            tokenizer = huggingface.load_tokenizer(source, model.name, **hub_options)
        return tokenizer

    def load_preprocessor(self) -> Preprocessor:
        """Return the model's own preprocessing of images."""
        if isinstance(self.model, ResNetTinySpec):
            return create_builtin_preprocessor(self.model.channels)
        if not isinstance(self.model, PretrainedSpec):
            raise InputError(
                f'model "{self.model.name}" is a plug-in, so its input size and normalization are '
                "unknown. Load the images in a data plug-in, or set a timm: or hf: model."
            )
        preprocessor: Preprocessor = self.model.import_backend().load_preprocessor(self.model)
        return preprocessor

    def isolates_packed_examples(self) -> bool:
        """Test for sequence packing, since many models accept `position_ids` but mix examples."""
        if isinstance(self.model, GptSpec) or self._inputs.is_estimate:
            return self._config is not None
        seq_len = self._inputs.seq_len
        # Attention chunks are aligned to the row, and can be longer than the probe.
        if (getattr(self._config, "attention_chunk_size", None) or seq_len) < seq_len:
            return False
        probe = self._create_dependency_probe()
        try:
            return probe.isolates_packed_examples(seq_len)
        except Exception:  # the model does not accept packed inputs
            return False

    def ignores_padding(self, corpus: PaddedCorpus) -> bool:
        """Test for trimmed batches, since a convolution or a Fourier transform ignores the mask."""
        if self._inputs.is_estimate:
            return False
        lengths, seq_len = corpus.select_rows("train")["input"], self._inputs.seq_len
        if lengths.min() >= seq_len:
            return False
        if self.count_parameters() > _LARGE_PARAMETER_COUNT:
            seq_len = min(seq_len, int(lengths.min()) + MAX_PROBE_LENGTH)
        examples = replace(corpus, can_trim_padding=True).load_examples("train", seq_len)
        rows = np.array([lengths.argmin(), lengths.argmax()])
        padded = examples.get_batch(rows)
        trimmed = examples.trim_for_evaluation(rows).get_batch(np.arange(1))
        inputs = map(self._get_model_inputs, map_tensors(torch.as_tensor, [padded, trimmed]))
        try:
            return self._create_dependency_probe().ignores_padding(*inputs)
        except Exception:  # the model accepts only one length
            return False

    def check_data_compatibility(
        self, corpus: Corpus, get_example_batch: Callable[[], Batch]
    ) -> None:
        """Raise `InputError` if the model is not causal, or lacks a token of `corpus`."""
        if isinstance(self.model, HuggingFaceSpec) and self._task.example_kind == "sequence":
            self._check_causality()
        vocab_size = self.configured_vocab_size
        has_token_logits = self._task.example_kind != "labeled_text"
        if vocab_size is None and has_token_logits and not self._inputs.has_custom_loss:
            logits = self._try_forward(
                map_tensors(torch.zeros_like, self._get_model_inputs(get_example_batch()))
            )
            vocab_size = None if logits is None or logits.ndim < 2 else logits.shape[-1]
        if vocab_size is None or corpus.max_token_id < vocab_size:
            return
        remedy = "The data may have been tokenized for another model."
        if isinstance(self.model, GptSpec):
            required_size = max(corpus.vocab_size, corpus.max_token_id + 1)
            remedy = f"Set the model's `vocab_size: {required_size}`."
        raise InputError(
            f'data "{self._inputs.data.name}" holds the token {corpus.max_token_id:,}, outside '
            f'the vocabulary of model "{self.model.name}", which has {vocab_size:,}. {remedy}'
        )

    def check_trainable(self) -> None:
        is_built_in = self.model.approximate_parameter_count is not None
        if not is_built_in and not any(p.requires_grad for p in self._module.parameters()):
            raise InputError(f'model "{self.model.name}" has no parameter to train.')

    def get_length_skip_reason(self, token_count: int) -> str | None:
        max_positions = getattr(self._config, "max_position_embeddings", None)
        if max_positions and self._task.example_kind == "labeled_text":
            max_positions -= self._count_reserved_positions(max_positions - token_count)
        if max_positions and 0 < max_positions < token_count:
            return f"{self.model.name} takes no sequence longer than {max_positions:,} tokens"
        return None

    def get_attention_skip_reason(self, get_example_batch: Callable[[], Batch]) -> str | None:
        """Return why the model cannot use the requested attention kernel, or None if it can."""
        if self._inputs.attention == "auto" or isinstance(self.model, GptSpec):
            return None
        if self._config and self._task.example_kind == "sequence":
            inputs = self._create_probe_tokens()
        else:
            inputs = self._get_model_inputs(get_example_batch())

        def can_run_with(*kernels: SDPBackend) -> bool:
            with sdpa_kernel(list(kernels)):
                logits = self._try_forward(inputs, training=True)
            return logits is not None

        name = self.model.name
        if can_run_with():
            return f"{name} never calls torch's attention, so it has no kernel to choose"
        if self._inputs.flash_on_cpu and can_run_with(SDPBackend.MATH):
            reason = f"a CPU's flash kernel rejects {name}, as it does any attention with dropout"
            return None if can_run_with(SDPBackend.FLASH_ATTENTION) else reason
        return None

    def compute_digest(self) -> str | None:
        """Hash what the model loads from files. A plug-in's code is hashed separately."""
        if isinstance(self.model, PretrainedSpec):
            return str(self.model.import_backend().compute_model_digest(self.model))
        if not isinstance(self.model, ModelPlugin) or self._inputs.is_estimate:
            return None
        # A sample of each weight detects a different checkpoint.
        weights = (weight.detach().flatten() for weight in self._module.parameters())
        return compute_digest([weight[:: max(1, len(weight) // 16)].tolist() for weight in weights])

    @cached_property
    def _module(self) -> nn.Module:
        model, is_estimate = self.model, self._inputs.is_estimate
        if isinstance(model, ModelPlugin):
            model.load()  # its module may set seeds on import
        seed_global_rngs(0)
        with use_fake_tensors() if is_estimate else nullcontext():
            if isinstance(model, PretrainedSpec):
                module, missing = model.import_backend().load_model(
                    model, not is_estimate, self.head
                )
            else:
                module, missing = (
                    model.build(self.vocab_size, self._inputs.seq_len, not is_estimate, self.head),
                    [],
                )
        if missing:
            self.notes.append(
                f"The checkpoint of {model.name} lacks {len(missing)} of its parameters, "
                f"such as {missing[0]}. They are randomly initialized."
            )
        return cast(nn.Module, module)

    @property
    def _config(self) -> Any:
        """The Hugging Face text config, also if a plug-in loads the model, or None."""
        config = self._root_config
        return config.get_text_config() if config and hasattr(config, "get_text_config") else None

    @cached_property
    def _root_config(self) -> Any:
        config = None
        if isinstance(self.model, HuggingFaceSpec):
            from nexus_bench.workloads.models import huggingface

            config = huggingface.load_config(self.model)
            huggingface.check_task(self.model, config, self._inputs.task)
        elif isinstance(self.model, ModelPlugin) and not self.model.uses_data_vocab_size():
            config = getattr(self._module, "config", None)
        return config

    def _count_reserved_positions(self, spare_count: int) -> int:
        """Return how many positions RoBERTa and its relatives skip, up to their padding index."""
        if spare_count >= 2:  # the most that any of them skips, so no weights need to be loaded
            return 0
        for name, layer in self._module.named_modules():
            index = getattr(layer, "padding_idx", None)
            if name.endswith(".position_embeddings") and index is not None:
                return int(index) + 1
        return 0

    def _get_model_inputs(self, batch: Batch) -> Any:
        if not isinstance(batch, tuple):
            return batch
        return resolve_name(self._task.target).get_model_inputs(batch)

    def _check_causality(self) -> None:
        if self._inputs.is_estimate:
            return
        probe, is_causal = self._create_dependency_probe(), True
        with suppress(Exception):  # a model that cannot run fails in its runs, with a traceback
            is_causal = probe.is_causal()
        if not is_causal:
            raise InputError(
                f'model "{self.model.name}" is not a causal language model: '
                "it sees the tokens that it should predict."
            )

    def _create_dependency_probe(self) -> DependencyProbe:
        return DependencyProbe(self._module, self.configured_vocab_size or self.vocab_size)

    def _create_probe_tokens(self) -> Tensor:
        vocab_size = self.configured_vocab_size or self.vocab_size
        return torch.linspace(vocab_size // 4, vocab_size // 2, 8).long()[None]

    def _try_forward(self, inputs: Any, training: bool = False) -> Tensor | None:
        """Return the logits, or None if the forward pass fails. Plug-in validation reports why."""
        module = self._module.train(training)
        if self._inputs.is_estimate:
            return None
        try:
            with torch.no_grad():
                return compute_logits(module, inputs).float()
        except Exception:
            return None


def detect_fine_tuning(model: nn.Module) -> FineTuning | None:
    """Return how `model` is fine-tuned, or None if it trains no pretrained transformers model."""
    # transformers sets this attribute only in `from_pretrained`.
    loaded = [module for module in model.modules() if "_weight_conversions" in vars(module)]
    trainable = [name for m in loaded for name, p in m.named_parameters() if p.requires_grad]
    if not trainable:
        return None
    return "lora" if any("lora_" in name for name in trainable) else "full"


def load_tokenizer(
    data: DataSpec, inspectors: list[ModelInspector], **hub_options: Any
) -> Tokenizer:
    """Return the tokenizer that `data` names, or else that of the models, or else bytes."""
    if isinstance(data, FilesSpec) and data.tokenizer == BYTES:
        return ByteTokenizer()
    if isinstance(data, FilesSpec) and data.tokenizer:
        from nexus_bench.workloads.models import huggingface

        source = HuggingFaceSpec.resolve_source(data.tokenizer, data.matrix_directory)
        name = data.get_public_options()["tokenizer"]
        return huggingface.load_tokenizer(source, name, **hub_options)
    tokenizers = [
        tokenizer
        for inspector in inspectors
        if (tokenizer := inspector.load_tokenizer(**hub_options))
    ]
    if any(tokenizer.vocabulary != tokenizers[0].vocabulary for tokenizer in tokenizers[1:]):
        raise InputError("the teacher and the student have different tokenizers.")
    return tokenizers[0] if tokenizers else ByteTokenizer()
