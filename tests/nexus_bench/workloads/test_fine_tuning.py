"""End to end: `nexus-bench run` fine-tunes on a Parquet file, and transformers loads the result.

NEXUS_TEST_MODEL names the pretrained model, by hub ID or directory. Its chat template must end an
answer with the tokenizer's `eos_token`.
"""

import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from nexus_bench.techniques.optimizers import OPTIMIZERS
from tests.support.cli import load_records, run_cli
from tests.support.data_samples import generate_chats

MODEL = os.environ.get("NEXUS_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
MODEL = str(Path(MODEL).resolve()) if Path(MODEL).is_dir() else MODEL
SHORT_RUN = {"steps": 2, "batch_size": 2, "eval_interval": 2, "device": "cpu", "threads": 1}


def run_fine_tuning(model, settings, validation_chats, save_model=True):
    """Train all weights and LoRA. Return each cell's manifest entry and validation losses."""
    pq.write_table(pa.Table.from_pylist(generate_chats(3000)), "chats.parquet")
    pq.write_table(pa.Table.from_pylist(validation_chats), "validation.parquet")
    models = [
        {"name": model, "label": "all weights"},
        {"name": model, "label": "LoRA", "lora_rank": 8},
    ]
    matrix = {
        "base": {"data": {"name": "chats.parquet", "validation": "validation.parquet"}} | settings,
        "matrix": {"model": models},
        "measure": ["convergence"],
        "seeds": 1,
        "save_model": save_model,
    }
    Path("fine-tune.yaml").write_text(json.dumps(matrix))
    result = run_cli("run", "fine-tune.yaml", "--out=out")
    assert result.exit_code == 0, result.output

    runs = {record["key"]: record for record in load_records(Path("out")).values()}
    results = []
    for cell in json.loads(Path("out/manifest.json").read_text())["cells"]:
        run = runs[cell["runs"]["convergence"]["0"]]
        assert run["status"] == "ok", (cell["label"], run["reason"])
        losses = [point["val_loss"] for point in run["convergence"]["curve"]]
        print(f"{cell['label']}, lr {cell['lr']}: {losses[0]:.4f} -> {losses[-1]:.4f}")
        results.append((cell, losses))
    return results


@torch.no_grad()
def compute_validation_loss(directory, validation_chats, device):
    """Score each answer and its end token after its own prompt, with transformers alone."""
    model = AutoModelForCausalLM.from_pretrained(directory).to(device)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    token_losses = []
    for chat in validation_chats:
        messages = chat["messages"]
        for index in range(1, len(messages), 2):
            prompt = tokenizer.apply_chat_template(
                messages[:index], add_generation_prompt=True, tokenize=False
            )
            text = prompt + messages[index]["content"] + tokenizer.eos_token
            prompt_ids, ids = tokenizer([prompt, text], add_special_tokens=False)["input_ids"]
            tokens, start = torch.tensor(ids, device=device), len(prompt_ids)
            logits = model(tokens[None]).logits[0, start - 1 : -1]
            token_losses.append(F.cross_entropy(logits, tokens[start:], reduction="none"))
    return torch.cat(token_losses).double().mean().item()


def check_fine_tuning(model, settings, validation_count):
    validation_chats = generate_chats(validation_count, seed=1)
    results = run_fine_tuning(model, settings, validation_chats)
    assert len(results) == 2
    for cell, losses in results:
        assert losses[-1] < losses[0]
        assert not [note for note in cell["notes"] if note.startswith("Truncated")]
        directory = Path("out", cell["model_path"])
        loss = compute_validation_loss(directory, validation_chats, settings["device"])
        print(f"{cell['label']}, exported: {loss:.4f}")
        assert loss == pytest.approx(losses[-1], abs=min(1e-3, 0.05 * (losses[0] - losses[-1])))


def test_tiny_model_is_fine_tuned_and_exported(llama):
    check_fine_tuning(llama, SHORT_RUN, validation_count=4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "validation_count"),
    [
        pytest.param(SHORT_RUN, 4, id="cpu"),
        pytest.param({"device": "cuda"}, 100, id="cuda", marks=pytest.mark.gpu),
    ],
)
def test_pretrained_model_is_fine_tuned_and_exported(settings, validation_count):
    check_fine_tuning(f"hf:{MODEL}", settings, validation_count)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_default_lr_of_each_optimizer_lowers_a_pretrained_models_loss(optimizer):
    settings = {"device": "cuda", "steps": 40, "optimizer": optimizer}
    for _, losses in run_fine_tuning(
        f"hf:{MODEL}", settings, generate_chats(50, seed=1), save_model=False
    ):
        assert max(losses[1:]) < 1.05 * losses[0]
        assert losses[-1] < losses[0]
