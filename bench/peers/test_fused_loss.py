"""A fine-tuning step with the fused head, against a loop on transformers' own loss.

Both sides use fused AdamW and clip their gradients. The first part of each row is not scored.
"""

import copy
import csv
import subprocess
import sys

import pytest
import torch
import transformers

from nexus.training import Recipe, apply_recipe
from nexus.training.loop import get_loss_path
from tests.support.parallel_training import compute_relative_error

PEER = {"peer": "transformers' loss", "package": "transformers"}
SHAPES = {  # layers, width, classes, rows, length, scored fraction, target
    "fine-tuning": (8, 448, 151_936, 2, 512, 0.5, 1.7),
    "short answers": (8, 448, 151_936, 2, 512, 0.125, 2),
    "pretraining": (8, 448, 151_936, 2, 512, 1, 1),
    "32,000 classes": (8, 448, 32_000, 4, 256, 0.5, 1.1),
    "smallest fused head": (4, 128, 4096, 8, 128, 1, 0.97),
}


def build_qwen(layers, width, classes):
    torch.manual_seed(0)
    config = transformers.Qwen2Config(
        vocab_size=classes,
        hidden_size=width,
        intermediate_size=width * 38 // 7,  # as in Qwen2-0.5B
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=1,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return transformers.Qwen2ForCausalLM(config)


def build_adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-5, fused=True)


@pytest.mark.parametrize("name", SHAPES)
def test_a_fine_tuning_step(time_interleaved, compare, name):
    def run_plain_step():
        loss = reference(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    def record_gradients(optimizer, *_):
        gradients.append([p.grad for p in optimizer.param_groups[0]["params"]])

    layers, width, classes, rows, length, scored, target = SHAPES[name]
    reference, tokens = build_qwen(layers, width, classes), torch.randint(classes, (rows, length))
    labels = tokens.masked_fill(torch.arange(length) < (1 - scored) * length, -100)
    batch, gradients = {"input_ids": tokens, "labels": labels}, []
    step = apply_recipe(copy.deepcopy(reference), Recipe(build_adamw, max_grad_norm=1.0))
    optimizer = build_adamw(reference)
    with (
        step.optimizer.register_step_pre_hook(record_gradients),
        optimizer.register_step_pre_hook(record_gradients),
    ):
        assert step(batch).loss.item() == pytest.approx(run_plain_step(), rel=1e-5)
    assert max(map(compute_relative_error, *gradients)) < 1e-3
    assert get_loss_path(step.model) == "fused"
    gradients.clear()

    rounds = 5 if classes > 10_000 else 40
    times = time_interleaved(lambda: step(batch), run_plain_step, rounds=rounds)
    size = f"Qwen2, {layers} x {width}, {classes:,} classes, {rows} x {length}, {scored:.0%} scored"
    compare("Step with the fused loss", size, *times, **PEER, at_least=target)


def test_the_command_line(compare, tmp_path):
    (tmp_path / "matrix.yaml").write_text(
        "base:\n"
        "  model: {name: gpt-small, vocab_size: 128256}\n"
        "  data: synthetic\n"
        "  batch_size: 2\n"
        "  seq_len: 512\n"
        "  device: cpu\n"
        "matrix:\n"
        "  fused_loss: [true, false]\n"
        "measure: [throughput, memory]\n"
        "rounds: 1\n"
    )
    command = [sys.executable, "-m", "nexus_bench", "run", "matrix.yaml", "--out", "results"]
    subprocess.run(command, cwd=tmp_path, check=True)
    with (tmp_path / "results" / "results.csv").open() as file:
        rows = list(csv.DictReader(file))

    def read_column(column):
        return [
            [float(r[column]) for r in rows if r[column] and r["fused_loss"].lower() == setting]
            for setting in ("true", "false")
        ]

    size, peer = "gpt-small, 128,256 classes, 2 x 512, all scored", "`fused_loss: false`"
    compare("`nexus-bench run`, step", size, *read_column("step_s"), peer, at_least=1.1)
    peaks = read_column("peak_bytes")
    compare("`nexus-bench run`, peak memory", size, *peaks, peer, unit="bytes", at_least=2)
