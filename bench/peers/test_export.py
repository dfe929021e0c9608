"""`export_model` against `save_pretrained`, which is timed with and without an fsync."""

import os

import pytest
import torch
import transformers

from nexus.training import Recipe, apply_recipe, export_model

MODELS = {"29 MB": (256, 4, 8000), "423 MB": (768, 8, 32_000)}  # width, layers, classes
HOST_COPY_CAUSE = (
    "it copies each weight to host memory, which `save_pretrained` does only from a GPU"
)
FSYNC_CAUSE = "it also waits for the disk, so that a crash cannot leave a partial model"


@pytest.mark.parametrize("size", MODELS)
def test_export_against_save_pretrained(time_interleaved, compare, tmp_path, size):
    width, layer_count, class_count = MODELS[size]
    config = transformers.LlamaConfig(
        vocab_size=class_count,
        hidden_size=width,
        intermediate_size=8 * width // 3,
        num_hidden_layers=layer_count,
        num_attention_heads=width // 64,
    )
    model, plain_model = (transformers.LlamaForCausalLM(config) for _ in range(2))
    step = apply_recipe(model, Recipe(lambda model: torch.optim.SGD(model.parameters())))

    def save_and_sync():
        plain_model.save_pretrained(tmp_path / "synced")
        for path in (tmp_path / "synced").iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())

    def save_without_sync():
        plain_model.save_pretrained(tmp_path / "unsynced")
        (tmp_path / "unsynced/model.safetensors").unlink()  # or another fsync would wait for it

    ours, synced, unsynced = time_interleaved(
        lambda: export_model(step, tmp_path / "ours"), save_and_sync, save_without_sync, rounds=5
    )
    row, package = ("Exporting a model", size, ours), "transformers"
    compare(*row, synced, "`save_pretrained` and fsync", package=package, cause=HOST_COPY_CAUSE)
    compare(*row, unsynced, "`save_pretrained`", package=package, cause=FSYNC_CAUSE)
