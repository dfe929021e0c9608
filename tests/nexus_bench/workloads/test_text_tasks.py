"""Text classification and sequence-to-sequence, against transformers' own tokenizing and loss."""

import ast
import json
import shutil
from pkgutil import resolve_name

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification, AutoTokenizer

from nexus.training import Recipe, apply_recipe
from nexus_bench.errors import InputError
from nexus_bench.harness.codegen import generate_script
from nexus_bench.harness.estimation.trace import estimate_job
from nexus_bench.harness.job import Job
from nexus_bench.harness.training import build_recipe
from nexus_bench.harness.worker import measure_job
from nexus_bench.harness.workload import Workload
from nexus_bench.runner.planning import task_inference
from nexus_bench.spec.compatibility import get_skip_reason
from nexus_bench.spec.gpus import Gpu
from nexus_bench.spec.matrix import load_matrix
from nexus_bench.techniques.optimizers import OPTIMIZERS
from nexus_bench.workloads.data.batching import map_tensors
from tests.nexus_bench.workloads.text_samples import (
    generate_pairs,
    generate_reviews,
    save_text_model,
    write_csv,
)
from tests.support.cli import load_records, read_csv, run_cli
from tests.support.data_samples import load_settings, prepare_workload, write_lines
from tests.support.docs import execute_page

REVIEWS, PAIRS = generate_reviews(51), generate_pairs(51)
VALIDATION_COUNT = 11
DATA = {
    "classify_text": {"name": "reviews.csv", "validation": "more_reviews.csv"},
    "seq2seq": {"name": "pairs.csv", "validation": "more_pairs.csv"},
}
SMALL = {"batch_size": 4, "seq_len": 10, "device": "cpu"}  # truncates some texts, and pads others


@pytest.fixture(autouse=True)
def _write_tables(tmp_path):
    for name, rows in (("reviews", REVIEWS), ("pairs", PAIRS)):
        write_csv(tmp_path / f"{name}.csv", rows[VALIDATION_COUNT:])
        write_csv(tmp_path / f"more_{name}.csv", rows[:VALIDATION_COUNT])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        "classify_text": save_text_model(tmp_path_factory.mktemp("encoder"), "distilbert"),
        "seq2seq": save_text_model(tmp_path_factory.mktemp("t5"), "t5", "Seq2SeqLM"),
    }


def encode_validation_rows(directory, task, seq_len=10):
    """Return the model's keyword arguments, as a program that uses only transformers does."""
    tokenizer = AutoTokenizer.from_pretrained(directory)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"padding": True, "truncation": True, "max_length": seq_len, "return_tensors": "pt"}
    rows = (PAIRS if task == "seq2seq" else REVIEWS)[:VALIDATION_COUNT]
    texts, targets = map(list, zip(*(row.values() for row in rows), strict=True))
    if task == "seq2seq":
        encoded = tokenizer(text_target=targets, **options)
        labels = encoded.input_ids.masked_fill(encoded.attention_mask == 0, -100)
    else:
        labels = torch.tensor([["bad", "good"].index(label) for label in targets])
    inputs = tokenizer(texts, **options)
    return {
        "input_ids": inputs.input_ids,
        "attention_mask": inputs.attention_mask,
        "labels": labels,
    }


def compute_reference_scores(directory, task):
    auto_class = AutoModelForSeq2SeqLM if task == "seq2seq" else AutoModelForSequenceClassification
    batch = encode_validation_rows(directory, task)
    output = auto_class.from_pretrained(directory)(**batch)
    is_correct = (output.logits.argmax(-1) == batch["labels"])[batch["labels"] != -100]
    return output.loss.item(), is_correct.double().mean().item()


def run_job(directory, probe="convergence", model_directory=None, **settings):
    settings = SMALL | {"data": DATA[settings["task"]], "steps": 4} | settings
    job = Job(probe, load_settings(directory, **settings), model_directory=model_directory)
    corpus = prepare_workload(directory, **settings).corpus
    run = estimate_job if job.settings.estimate else measure_job
    return run(job, corpus, lambda _: None)


@pytest.mark.parametrize(
    ("task", "model_type", "head"),
    [
        ("classify_text", "distilbert", "MaskedLM"),
        ("classify_text", "gpt2", "CausalLM"),
        ("seq2seq", "t5", "Seq2SeqLM"),
        pytest.param("classify_text", "bert", "MaskedLM", marks=pytest.mark.slow),
        pytest.param("classify_text", "roberta", "MaskedLM", marks=pytest.mark.slow),
        pytest.param("classify_text", "bart", "Seq2SeqLM", marks=pytest.mark.slow),
        pytest.param("seq2seq", "bart", "Seq2SeqLM", marks=pytest.mark.slow),
        pytest.param("seq2seq", "mbart", "Seq2SeqLM", marks=pytest.mark.slow),
    ],
)
def test_loss_and_gradients_are_those_of_the_forward_pass(tmp_path, task, model_type, head):
    name = save_text_model(tmp_path / "m", model_type, head)
    workload = Workload.of(model=name, task=task, data=DATA[task], **SMALL)
    model, reference = workload.model().eval(), workload.model().eval()  # without dropout
    expected = reference(**encode_validation_rows(tmp_path / "m", task)).loss
    expected.backward()

    recipe = Recipe(lambda module: torch.optim.SGD(module.parameters(), lr=1.0), max_grad_norm=None)
    step = apply_recipe(model, recipe, workload.device, workload.objective)
    assert workload.score(step) == pytest.approx(expected.item(), rel=1e-5)
    assert len(workload.validation_batches) == 3  # of unequal sizes
    assert_close(step(*workload.validation_batches).loss.float(), expected.detach())
    for updated, initial in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(initial - updated, initial.grad, atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize(
    ("task", "model_type", "padding_side", "settings", "is_trimmed"),
    [
        ("classify_text", "distilbert", "right", {}, True),
        ("classify_text", "distilbert", "right", {"compile": "default"}, False),
        ("classify_text", "convbert", "right", {}, False),  # its convolutions read the padding
        ("classify_text", "gpt2", "left", {}, False),  # the padding shifts its positions
        ("seq2seq", "t5", "right", {}, True),
    ],
)
def test_validation_is_trimmed_only_if_its_loss_is_unchanged(
    tmp_path, task, model_type, padding_side, settings, is_trimmed
):
    head = {"gpt2": "CausalLM", "t5": "Seq2SeqLM"}.get(model_type, "MaskedLM")
    name = save_text_model(tmp_path / "m", model_type, head)
    AutoTokenizer.from_pretrained(tmp_path / "m", padding_side=padding_side).save_pretrained(
        tmp_path / "m"
    )
    settings = SMALL | {"seq_len": 32} | settings
    workload = Workload.of(model=name, task=task, data=DATA[task], **settings)
    widths = [inputs["input_ids"].shape[1] for inputs, _ in workload.validation_batches]
    assert widths == sorted(widths)
    assert (widths[0] < widths[-1] < 32) if is_trimmed else set(widths) == {32}

    recipe = Recipe(lambda module: torch.optim.SGD(module.parameters()))
    step = apply_recipe(workload.model(), recipe, workload.device, workload.objective)
    padded = workload.task.corpus.load_examples("validation", 32).get_batch(range(VALIDATION_COUNT))
    expected = step.evaluate([map_tensors(torch.as_tensor, padded)])
    assert workload.score(step) == pytest.approx(expected, rel=1e-5)


def test_script_of_a_compiled_cell_keeps_the_padding(tmp_path, models):
    cell = {"model": models["seq2seq"], "task": "seq2seq", "data": DATA["seq2seq"]}
    settings = load_settings(tmp_path, **cell, compile="default")
    script = generate_script(Job("convergence", settings), build_recipe(settings))
    (call,) = (
        n
        for n in ast.walk(ast.parse(script))
        if isinstance(n, ast.Call) and ast.unparse(n.func) == "Workload.of"
    )
    assert "compile='default'" in ast.unparse(call)


def test_validation_is_not_trimmed_if_a_short_batch_changes_the_model(tmp_path):
    name = save_text_model(tmp_path / "m", "big_bird", block_size=2, num_random_blocks=1)
    texts = [{"text": "red " * length, "label": length % 2} for length in range(1, 60)]
    data = write_lines(tmp_path / "texts.jsonl", texts)
    settings = {"model": name, "task": "classify_text", "data": data}
    # BigBird's attention is sparse only above 14 tokens.
    assert prepare_workload(tmp_path, **settings, seq_len=14).corpus.can_trim_padding
    assert not prepare_workload(tmp_path, **settings, seq_len=64).corpus.can_trim_padding


@pytest.mark.parametrize("lora", [{}, pytest.param({"lora_rank": 2}, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("task", "metric"), [("classify_text", "accuracy"), ("seq2seq", "token_accuracy")]
)
def test_saved_model_has_the_recorded_loss_and_accuracy(tmp_path, models, task, metric, lora):
    options = {"model": {"name": models[task], **lora}, "optimizer": {"lr": 0.01}}
    run = run_job(tmp_path, task=task, model_directory=tmp_path / "saved", **options).convergence
    loss, accuracy = compute_reference_scores(tmp_path / "saved", task)
    assert run.val_loss == pytest.approx(loss, rel=1e-5)
    assert run.val_loss != run.curve[0].val_loss
    assert run.figures == {metric: pytest.approx(accuracy)}
    if task == "classify_text":
        config = json.loads((tmp_path / "saved/config.json").read_text())
        assert config["id2label"] == {"0": "bad", "1": "good"}


@pytest.mark.slow
def test_lora_trains_the_head_and_what_the_checkpoint_lacks(tmp_path):
    model = {"name": save_text_model(tmp_path / "m", "bert"), "lora_rank": 2}
    parameters = Workload.of(model=model, data="reviews.csv", **SMALL).model().named_parameters()
    trained = {name for name, p in parameters if p.requires_grad and "lora_" not in name}
    assert {name.split(".modules_to_save")[0] for name in trained} == {
        "base_model.model.classifier",
        "base_model.model.bert.pooler.dense",
    }


@pytest.mark.parametrize(
    ("labels", "class_names", "keeps_head"),
    [
        (("negative", "positive"), ["POSITIVE", "NEUTRAL", "NEGATIVE"], True),
        ((0, 1, 2), ["POSITIVE", "NEUTRAL", "NEGATIVE"], True),
        ((1, 2, 3), ["1", "2", "3"], False),
        (("ham", "spam"), ["ham", "spam"], False),
    ],
)
def test_trained_head_is_kept_only_for_its_own_classes(tmp_path, labels, class_names, keeps_head):
    id2label = dict(enumerate(["POSITIVE", "NEUTRAL", "NEGATIVE"]))
    name = save_text_model(tmp_path / "m", "bert", "SequenceClassification", id2label=id2label)
    saved = AutoModelForSequenceClassification.from_pretrained(tmp_path / "m")
    rows = generate_reviews(50, labels)
    data = {"name": str(write_csv(tmp_path / "a.csv", rows[10:])), "validation": "b.csv"}
    write_csv(tmp_path / "b.csv", rows[:10])

    workload = Workload.of(model=name, data=data, **SMALL)
    model = workload.model()
    assert list(model.config.id2label.values()) == class_names
    assert torch.equal(model.classifier.weight, saved.classifier.weight) == keeps_head
    assert torch.equal(model.bert.pooler.dense.weight, saved.bert.pooler.dense.weight)
    examples = workload.task.corpus.load_examples("validation", SMALL["seq_len"])
    targets = examples.get_batch(range(10))[1].tolist()
    if labels == (0, 1, 2):
        assert targets == [row["label"] for row in rows[:10]]
    else:
        assert [class_names[t].lower() for t in targets] == [str(r["label"]) for r in rows[:10]]
    notes = prepare_workload(tmp_path, model=name, task="classify_text", data=data).notes
    assert any("randomly initialized" in note for note in notes) != keeps_head


@pytest.mark.parametrize(
    ("model_type", "head", "data", "task"),
    [
        ("bert", "MaskedLM", "reviews.csv", "classify_text"),
        ("bart", "Seq2SeqLM", "pairs.csv", "seq2seq"),
        ("bart", "SequenceClassification", "reviews.csv", "classify_text"),
        ("gpt2", "CausalLM", "pairs.csv", "lm"),
    ],
)
def test_task_is_inferred_from_the_checkpoint(tmp_path, model_type, head, data, task):
    model = save_text_model(tmp_path / "m", model_type, head)
    assert Workload.of(model=model, data=data, **SMALL).task.settings.task == task


def test_task_is_inferred_beside_a_cell_that_sets_it(tmp_path, models, monkeypatch):
    monkeypatch.setattr(task_inference, "call_in_worker", lambda f, *args: resolve_name(f)(*args))
    monkeypatch.setattr(task_inference, "preload_model_modules", lambda _: None)
    base = {"model": models["classify_text"], "data": "reviews.csv"}
    matrix = {"base": base, "include": [{"model": models["seq2seq"], "task": "lm"}]}
    (tmp_path / "m.yaml").write_text(json.dumps(matrix))
    cells = task_inference.infer_tasks(load_matrix(tmp_path / "m.yaml")).cells
    assert [cell.settings.task for cell in cells] == ["classify_text", "lm"]
    assert "task=lm" not in cells[0].label


@pytest.mark.parametrize("example", ["{'input_ids': ids, 'labels': 1}", "(ids, 1)"])
def test_plugin_inputs_of_unequal_length_need_a_mask(tmp_path, models, example):
    masked = "{'input_ids': ids, 'attention_mask': [1] * len(ids), 'labels': 1}"
    (tmp_path / "ragged.py").write_text(
        "TEXTS = [[5] * length for length in range(1, 6)]\n"
        f"def load(split): return [{example} for ids in TEXTS]\n"
        f"def load_masked(split): return [{masked} for ids in TEXTS]\n"
    )
    settings = {"model": models["classify_text"], "task": "classify_text"}
    assert prepare_workload(tmp_path, **settings, data="ragged.py:load_masked").example_count == 5
    with pytest.raises(InputError, match="unequal length and no attention_mask"):
        prepare_workload(tmp_path, **settings, data="ragged.py:load")


def test_accuracy_is_measured_under_a_custom_loss_on_dict_examples(tmp_path, models):
    (tmp_path / "custom.py").write_text(
        "import torch\n"
        "def load(split):\n"
        "    ids = torch.tensor([0, 5, 2])\n"
        "    return [{'input_ids': ids, 'labels': int(i % 3 == 0)} for i in range(9)]\n"
        "def compute_loss(model, batch):\n"
        "    return model(**batch).loss\n"
    )
    plugins = {"data": "custom.py:load", "loss": "custom.py:compute_loss"}
    run = run_job(tmp_path, model=models["classify_text"], task="classify_text", **plugins)
    assert run.convergence.figures["accuracy"] in (3 / 9, 6 / 9)  # all inputs are equal


def test_model_of_another_task_is_rejected_with_its_own_task(tmp_path, models):
    message = "is a distilbert, not an encoder-decoder for text. It supports `task`: classify_text"
    with pytest.raises(InputError, match=message):
        prepare_workload(tmp_path, model=models["classify_text"], task="seq2seq", data="pairs.csv")


def test_length_limit_excludes_the_positions_that_roberta_reserves(tmp_path):
    model = save_text_model(tmp_path / "m", "roberta")
    settings = {"model": model, "task": "classify_text", "data": "reviews.csv"}
    assert prepare_workload(tmp_path, **settings, seq_len=64).skip_reason is None
    assert "longer than 64 tokens" in prepare_workload(tmp_path, **settings, seq_len=65).skip_reason


@pytest.mark.parametrize("task", DATA)
@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"parallelism": {"name": "tp", "ranks": 2}}, "causal and have no encoder"),
        ({"attention": "flash", "precision": "bf16", "device": "cuda"}, "takes no mask"),
    ],
)
def test_unsupported_technique_is_skipped(tmp_path, models, task, settings, reason):
    cell = load_settings(tmp_path, model=models[task], task=task, data=DATA[task], **settings)
    assert reason in get_skip_reason(cell, (Gpu("H100", (9, 0)),))


def test_preview_shows_the_truncated_text_and_its_target(tmp_path, models):
    def get_preview(task):
        settings = {"model": models[task], "task": task, "data": DATA[task], "seq_len": 4}
        return prepare_workload(tmp_path, **settings).preview

    review, pair = REVIEWS[VALIDATION_COUNT], PAIRS[VALIDATION_COUNT]
    source, target = (f"<s> {' '.join(text.split()[:2])} </s>" for text in pair.values())
    assert get_preview("seq2seq") == ((f"{source}\n", False), (target, True))
    assert get_preview("classify_text")[1:] == (
        (review["label"], True),
        ("\nClasses: bad, good", False),
    )


@pytest.mark.slow
def test_commands_of_the_manual_run_and_their_scripts_reproduce_the_loss(tmp_path, models, capsys):
    page = "text-tasks.md"
    names = {"distilbert/distilbert-base-uncased": "classify_text", "google-t5/t5-small": "seq2seq"}
    for name, task in names.items():  # a local directory takes precedence over the hub
        shutil.copytree(models[task].removeprefix("hf:"), tmp_path / name)
    renamed = [{"question": row["prompt"], "answer": row["completion"]} for row in PAIRS]
    write_lines(tmp_path / "faq.jsonl", renamed)
    # A few steps can learn the class frequencies, and `optimize` needs a loss that falls.
    write_csv(tmp_path / "reviews.csv", generate_reviews(150, ("bad", *["good"] * 9)))
    fixed = ["steps=4", "seeds=1", "rounds=1", "device=cpu", "threads=1", "compile=none"]
    execute_page(page, [*fixed, "optimizer={name: adamw, lr: 0.003}", "precision=fp32"])

    for directory in ("reviews", "faq"):
        records = load_records(tmp_path / "results" / directory).values()
        record = next(r for r in records if (r["convergence"] or {}).get("validation_digest"))
        capsys.readouterr()
        exec(record["code"], {"__name__": "__main__"})
        printed = float(capsys.readouterr().out.split()[-1])
        assert printed == pytest.approx(record["convergence"]["val_loss"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("task", DATA)
def test_estimate_equals_the_measurement(tmp_path, models, task):
    measured, estimated = (
        run_job(tmp_path, "memory", model=models[task], task=task, estimate=estimate).memory
        for estimate in (False, True)
    )
    assert estimated.optimizer_bytes == measured.optimizer_bytes
    assert estimated.peak_bytes == pytest.approx(measured.peak_bytes, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("task", DATA)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "fp8", "mxfp8", "fp4"])
@pytest.mark.parametrize("optimizer", [name for name in OPTIMIZERS if name.isidentifier()])
def test_optimizer_trains_in_each_precision(tmp_path, models, task, optimizer, precision):
    settings = {"model": models[task], "task": task, "optimizer": optimizer, "precision": precision}
    outcome = run_job(tmp_path, steps=3, eval_interval=3, **settings)
    assert outcome.status == "ok", outcome.reason
    assert 0 <= max(outcome.convergence.figures.values()) <= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "metric"), [("classify_text", "accuracy"), ("seq2seq", "token_accuracy")]
)
def test_command_reports_the_accuracy_of_all_ranks(tmp_path, models, task, metric):
    base = SMALL | {"model": models[task], "data": DATA[task], "steps": 6, "batch_size": 2}
    base |= {"optimizer": {"lr": 0.003}, "eval_interval": 6}
    axes = {"parallelism": ["single", {"name": "fsdp2", "ranks": 2}]}  # 11 rows leave a rank idle
    matrix = {"base": base, "matrix": axes, "measure": ["convergence"], "seeds": 1}
    (tmp_path / "m.yaml").write_text(json.dumps(matrix | {"save_model": True}))
    result = run_cli("run", "m.yaml", "--out", "out")
    assert result.exit_code == 0, result.output
    assert metric.replace("_", " ").capitalize() in (tmp_path / "out/report.md").read_text()

    cells = json.loads((tmp_path / "out/manifest.json").read_text())["cells"]
    for cell, row in zip(cells, read_csv(tmp_path / "out/results.csv"), strict=True):
        loss, accuracy = compute_reference_scores(tmp_path / "out" / cell["model_path"], task)
        assert (row["task"], float(row[metric])) == (task, pytest.approx(accuracy))
        assert float(row["val_loss"]) == pytest.approx(loss, rel=1e-5)
