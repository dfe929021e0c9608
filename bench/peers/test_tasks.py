"""The text and image tasks on pretrained models, against the loops of transformers and timm.

Both sides use fused AdamW and clip their gradients. The peer's data is preprocessed in advance, and
its texts are padded to the longest in each batch, as Trainer does.
"""

import copy
import itertools
import random

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import DataLoader

from nexus.training import Recipe, apply_recipe
from nexus_bench.harness.workload import Workload
from nexus_bench.workloads.data.builtin_text import load_python_stdlib
from tests.support.data_samples import write_lines
from tests.support.image_samples import write_images

BATCH_SIZE, SEQ_LEN, TRAIN_COUNT, VALIDATION_COUNT = 8, 128, 400, 96
TEXT_MODELS = {
    "Text classification": "distilbert/distilbert-base-uncased",
    "Seq2seq": "google-t5/t5-small",
}
STATIC_SHAPES = (
    "every training batch is padded to `seq_len`, so that step time and peak memory are "
    "reproducible"
)


def build_adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-5, fused=True)


def build_steps(workload, compute_loss):
    """Return a `TrainingStep`, a copy of its model, and a hand-written step on that copy."""
    model = workload.model()
    plain_model = copy.deepcopy(model).train()
    optimizer = build_adamw(plain_model)

    def run_plain_step(batch):
        compute_loss(plain_model, batch).backward()
        torch.nn.utils.clip_grad_norm_(plain_model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    recipe = Recipe(build_adamw, max_grad_norm=1.0)
    step = apply_recipe(model, recipe, workload.device, workload.objective)
    return step, plain_model, run_plain_step


def generate_rows(count, is_seq2seq):
    """Cut texts of log-normal length from Python's source."""
    rng = random.Random(0)
    words = [word for word in load_python_stdlib().train.decode().split() if word.isalpha()]

    def draw_text(median_length):
        start = rng.randrange(len(words) - 1000)
        return " ".join(words[start : start + 2 + int(median_length * rng.lognormvariate(0, 0.6))])

    if is_seq2seq:
        return [{"prompt": draw_text(30), "completion": draw_text(10)} for _ in range(count)]
    return [{"text": draw_text(30), "label": index % 2} for index in range(count)]


def create_loader(name, rows):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    options = {"truncation": True, "max_length": SEQ_LEN, "return_token_type_ids": False}
    if "text" in rows[0]:
        examples = [tokenizer(row["text"], **options) | {"label": row["label"]} for row in rows]
        collator = transformers.DataCollatorWithPadding(tokenizer)
    else:
        examples = [tokenizer(r["prompt"], text_target=r["completion"], **options) for r in rows]
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    return DataLoader(examples, BATCH_SIZE, collate_fn=collator)


@pytest.mark.parametrize("task", TEXT_MODELS)
def test_text_task(time_interleaved, compare, tmp_path, task):
    name = TEXT_MODELS[task]
    rows = generate_rows(TRAIN_COUNT + VALIDATION_COUNT, task == "Seq2seq")
    train, validation = rows[:TRAIN_COUNT], rows[TRAIN_COUNT:]
    data = {
        "name": write_lines(tmp_path / "train.jsonl", train),
        "validation": write_lines(tmp_path / "validation.jsonl", validation),
    }
    workload = Workload.of(
        model=f"hf:{name}", data=data, batch_size=BATCH_SIZE, seq_len=SEQ_LEN, device="cpu"
    )
    step, plain_model, run_plain_step = build_steps(workload, lambda model, b: model(**b).loss)
    inputs, targets = next(workload.batches)[0]
    trimmed_batches = itertools.cycle(create_loader(name, train))
    validation_loader = create_loader(name, validation)

    @torch.no_grad()
    def evaluate_plain_model():
        plain_model.eval()
        torch.stack([plain_model(**batch).loss for batch in validation_loader]).mean().item()
        plain_model.train()

    step_s, padded_s, trimmed_s, score_s, plain_score_s = time_interleaved(
        lambda: step(*next(workload.batches)),
        lambda: run_plain_step(inputs | {"labels": targets}),
        lambda: run_plain_step(next(trimmed_batches)),
        lambda: workload.score(step),
        evaluate_plain_model,
        rounds=7,
    )
    size = f"{name.partition('/')[2]}, {BATCH_SIZE} x {SEQ_LEN} tokens"
    row, peer = (f"{task} step", size, step_s), "a loop that pads to each batch's longest"
    compare(*row, padded_s, "a loop on the same shape", package="transformers", at_most=1.03)
    known_miss = {"cause": STATIC_SHAPES, "tolerated": 0.4}
    compare(*row, trimmed_s, peer, package="transformers", at_least=1, **known_miss)
    row = f"{task} validation", f"{size}, {VALIDATION_COUNT} texts", score_s, plain_score_s
    compare(*row, peer, package="transformers", at_least=1)


def test_image_task(time_interleaved, compare, tmp_path):
    images = write_images(tmp_path / "images", count=40, suffix=".jpg")
    workload = Workload.of(
        model="timm:resnet18.a1_in1k", data=images, batch_size=BATCH_SIZE, device="cpu"
    )
    step, model, run_plain_step = build_steps(
        workload, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])
    )
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    dataset = list(timm.data.ImageDataset(str(images), transform=transform))
    batches = iter(DataLoader(dataset, BATCH_SIZE, shuffle=True))
    times = time_interleaved(
        lambda: step(*next(workload.batches)), lambda: run_plain_step(next(batches)), rounds=12
    )
    size, peer = f"resnet18, {BATCH_SIZE} images", "a loop on preprocessed images"
    compare("Image classification step", size, *times, peer, package="timm", at_most=1.03)
