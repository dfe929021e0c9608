"""What `hf:` and `timm:` models share: construction, LoRA, freezing, digests and errors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from importlib import metadata
from typing import Any

import torch
from torch import nn

from nexus._torch import disable_dispatch_modes, is_fake
from nexus_bench.errors import InputError
from nexus_bench.techniques.models import PretrainedSpec
from nexus_bench.workloads.digests import compute_digest
from nexus_bench.workloads.files.discovery import hash_files
from nexus_bench.workloads.files.text_reader import summarize_error

# A model's directory may also contain the matrix or a trainer's state, which are not hashed.
_MODEL_FILE_PATTERNS = ("config.json", "*.safetensors", "pytorch_model*.bin")


def hash_model(model: PretrainedSpec, get_commit: Callable[[], str]) -> str:
    """Hash the model's files or its hub commit, and the versions of the packages that build it."""
    if model.path.is_dir():
        files = sorted(file for p in _MODEL_FILE_PATTERNS for file in model.path.glob(p))
        files_digest = hash_files(files)
    else:
        files_digest = get_commit()
    packages = [model.package, *["peft"] * bool(model.lora_rank)]
    return compute_digest(files_digest, [metadata.version(package) for package in packages])


def construct_image_model(create_module: Callable[[], Any]) -> Any:
    """Return `create_module()`, also if fake tensors are in use.

    Image models read their stochastic depth rates from a CPU tensor, which a fake tensor cannot
    give. They support construction on the meta device.
    """
    if not is_fake(torch.empty(0)):
        return create_module()
    with disable_dispatch_modes(), torch.device("meta"):
        module = create_module()
    return module.to_empty(device="cpu")


def apply_lora(module: Any, model: PretrainedSpec, fully_trained: list[str]) -> Any:
    import peft
    import transformers

    rank = model.lora_rank or 0
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=model.lora_alpha or 2 * rank,
        target_modules=list(model.lora_targets) or "all-linear",
        modules_to_save=fully_trained or None,
        # GPT-2 stores its weights transposed.
        fan_in_fan_out=any(isinstance(m, transformers.Conv1D) for m in module.modules()),
    )
    return peft.get_peft_model(module, config)


def freeze_parameters(module: nn.Module, model: PretrainedSpec) -> None:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for pattern in model.freeze:
        names = [name for name in parameters if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not names:
            first_names = ", ".join(list(parameters)[:3])
            raise InputError(
                f'model "{model.name}" has no parameter to freeze with "{pattern}" in its name. '
                f"Its first parameters are {first_names}."
            )
        for name in names:
            parameters[name].requires_grad_(False)


@contextmanager
def translate_load_errors(description: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # hub, safetensors and JSON errors share no base class
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{description} needs code from its own repository, which is never run. "
                "If you trust it, load it in a plug-in."
            ) from None
        raise InputError(f"{description} cannot be loaded: {summarize_error(error)}.") from None
