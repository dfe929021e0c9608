"""`timm:` and `hf:` classifiers, against each library's own preprocessing and forward pass."""

import json
import os
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch.testing import assert_close

from nexus.training import Recipe, apply_recipe
from nexus_bench.errors import InputError
from nexus_bench.harness.workload import Workload
from nexus_bench.runner.executors.file_staging import StagedFiles
from nexus_bench.spec.matrix import load_matrix
from nexus_bench.techniques import models
from nexus_bench.techniques.optimizers import OPTIMIZERS
from nexus_bench.workloads.data.builtin_images import SHAPES, generate_shapes
from nexus_bench.workloads.images.listing import list_image_splits
from tests.support.cli import load_records, read_csv, run_cli
from tests.support.docs import execute_page
from tests.support.image_samples import save_timm_model, save_transformers_model, write_images

CLASSES = ["blue", "green", "red"]
SAVE_MODEL = {
    "timm:resnet": save_timm_model,
    "timm:vit": lambda directory: save_timm_model(directory, "test_vit", img_size=32),
    "hf:hf-resnet": lambda directory: save_transformers_model(directory, "resnet"),
    "hf:convnext": lambda directory: save_transformers_model(directory, "convnext"),
    "hf:hf-vit": save_transformers_model,
}
PRECISIONS = ["fp32", "bf16", "fp16", "fp8", "mxfp8", "fp4", "mxfp4"]
MATRIX = """\
base: {data: photos, steps: 4, batch_size: 8, device: cpu, threads: 1}
measure: [convergence]
seeds: 1
tune: off
"""


@pytest.fixture(autouse=True)
def _write_photos(_isolate_plugin_imports):
    write_images(Path("photos"))


def save_model(name):
    SAVE_MODEL[name](Path(name.partition(":")[2]))
    return name


def create_workload(model, data="photos", **settings):
    return Workload.of(model=model, data=data, batch_size=8, device="cpu", **settings)


def load_reference(name):
    """Return a model and its preprocessing, as its library documents loading them."""
    prefix, _, directory = name.partition(":")
    if prefix == "timm":
        model = timm.create_model(f"local-dir:{directory}", pretrained=True)
        return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    processor = transformers.AutoImageProcessor.from_pretrained(directory)
    model = transformers.AutoModelForImageClassification.from_pretrained(directory)
    return model, lambda image: processor(image, return_tensors="pt").pixel_values[0]


def read_images(images, transform):
    pixels = torch.stack([transform(Image.open(image.path)) for image in images])
    return pixels, torch.tensor([CLASSES.index(image.path.parent.name) for image in images])


def list_splits():
    Path("splits.yaml").write_text(MATRIX)
    return list_image_splits(load_matrix(Path("splits.yaml")).cells[0].settings.data)


def run_matrix(text, *arguments, command="run"):
    Path("m.yaml").write_text(MATRIX + text)
    result = run_cli(command, "m.yaml", "--out=out", *arguments)
    assert result.exit_code == 0, result.output
    return result.output


def list_cells():
    return json.loads(Path("out/manifest.json").read_text())["cells"]


@pytest.mark.parametrize("name", SAVE_MODEL)
def test_loss_and_gradients_equal_the_models_own_forward_pass(name):
    workload = create_workload(save_model(name))
    model, (reference, transform) = workload.model(), load_reference(name)
    # Only the head differs from the checkpoint.
    saved, head = reference.state_dict(), {}
    for key, tensor in model.state_dict().items():
        if tensor.shape == saved[key].shape:
            assert torch.equal(tensor, saved[key]), key
        else:
            head[key] = reference.get_parameter(key).data = tensor.clone()
    assert [len(tensor) for tensor in head.values()] == [3, 3]

    pixels, labels = read_images(list_splits().train[:8], transform)
    if name.startswith("timm:"):
        expected = F.cross_entropy(reference.train()(pixels), labels)
    else:
        reference.num_labels = reference.config.num_labels = 3
        expected = reference.train()(pixel_values=pixels, labels=labels).loss
    expected.backward()

    batch = workload.task.corpus.load_examples("train", 1).get_batch(np.arange(8))
    assert_close(torch.from_numpy(batch[0]), pixels, rtol=0, atol=2e-6)
    recipe = Recipe(lambda module: torch.optim.SGD(module.parameters(), lr=1), max_grad_norm=None)
    step = apply_recipe(model, recipe, objective=workload.objective)
    assert_close(step(tuple(map(torch.from_numpy, batch))).loss, expected.detach())
    for key, parameter in reference.named_parameters():
        gradient = parameter.detach() - model.get_parameter(key).detach()
        assert_close(gradient, parameter.grad, rtol=1e-3, atol=2e-5, msg=key)


def test_head_is_kept_only_for_exactly_its_classes():
    for names, is_kept in [
        (["red", "Blue", "green"], True),
        (["cat", "dog", "fish"], False),
        (["red", "blue", "green", "black"], False),
    ]:
        save_timm_model(Path("saved"), label_names=names)
        workload = create_workload("timm:saved")
        weight, saved_weight = workload.model().fc.weight, load_reference("timm:saved")[0].fc.weight
        assert len(weight) == 3
        assert torch.equal(weight, saved_weight[:3]) == is_kept
        assert list(workload.task.corpus.class_names) == (names if is_kept else CLASSES)


def test_models_with_different_preprocessing_are_scored_on_the_same_scale():
    names = [{"name": "timm:test_resnet", "pretrained": False}, "resnet-tiny"]
    first, second = map(create_workload, names)
    assert first.validation_batches[0][0].shape[1:] == (3, 160, 160)
    assert second.validation_batches[0][0].shape[1:] == (3, 32, 32)
    digest = first.compute_validation_digest()
    assert digest == second.compute_validation_digest()
    Image.new("RGB", (9, 9)).save(list_splits().validation[0].path)
    assert create_workload("resnet-tiny").compute_validation_digest() != digest


@pytest.mark.parametrize(("name", "head"), [("timm:vit", "head."), ("hf:hf-vit", "classifier.")])
def test_lora_trains_adapters_and_the_whole_head(name, head):
    model = create_workload({"name": save_model(name), "lora_rank": 2}).model()
    trained = [key for key, parameter in model.named_parameters() if parameter.requires_grad]
    assert [head in key for key in trained if "lora_" not in key] == [True, True]
    assert len(trained) > 2
    assert not any(head in key and "lora_" in key for key in trained)


def test_names_resolve_with_fine_tuning_defaults(monkeypatch):
    def load_settings(name):
        Path("m.yaml").write_text(MATRIX)
        return load_matrix(Path("m.yaml"), [f"model={name}"]).cells[0].settings

    for name in ("timm:resnet18.a1_in1k", "timm:timm/resnet18.a1_in1k"):
        settings = load_settings(name)
        assert (settings.task, settings.resolve_optimizer().lr) == ("classify", 3e-5)
    assert "model" in load_settings("timm:create_model").plugins
    monkeypatch.setattr(models, "find_spec", lambda _: None)
    with pytest.raises(InputError, match="from the timm extra: pip install timm"):
        load_settings("timm:resnet18")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm:resnett18", 'Did you mean "resnet18"'),
        ("timm:resnet18.a1_in1kk", 'Did you mean "resnet18.a1_in1k"'),
        ("timm:./missing", "there is no directory"),
        ("timm:photos", "No such file.*config.json"),
        ("torch.nn:Identity", "is a plug-in, so its input size"),
    ],
)
def test_invalid_model_says_why(name, message):
    with pytest.raises(InputError, match=message):
        create_workload(name, task="classify")


def test_checkpoint_of_another_architecture_is_refused():
    shutil.copy(save_timm_model(Path("vit"), "test_vit") / "model.safetensors", "weights")
    shutil.copy("weights", save_timm_model(Path("resnet")) / "model.safetensors")
    with pytest.raises(InputError, match=r"timm:resnet.*cannot be loaded.*Missing key"):
        create_workload("timm:resnet")


def test_staging_uploads_the_model_and_linked_images():
    Path("m.yaml").write_text(MATRIX)
    Path("photos/red").rename("elsewhere")
    Path("photos/red").symlink_to("../elsewhere")
    settings = load_matrix(Path("m.yaml"), [f"model={save_model('timm:resnet')}"]).cells[0].settings
    expected = create_workload("timm:resnet").task.corpus.digest
    StagedFiles([settings], []).copy_to(Path("node"))
    os.chdir("node")
    assert create_workload("timm:resnet").task.corpus.digest == expected


@pytest.mark.slow
def test_saved_model_and_script_reproduce_the_run_and_an_edit_repeats_it():
    names = [save_model("timm:resnet"), save_model("hf:hf-vit")]
    text = f"save_model: true\nmatrix: {{model: {names}, optimizer: [adamw, schedule_free]}}\n"
    run_matrix(text)
    for cell in list_cells():
        record = load_records(Path("out"))[f"convergence-{cell['runs']['convergence']['0']}.json"]
        directory = Path("out", cell["model_path"])
        config = (directory / "config.json").read_text()
        assert all(name in config for name in CLASSES)
        assert str(Path.cwd()) not in config
        prefix = cell["settings"]["model"]["name"].partition(":")[0]
        model, transform = load_reference(f"{prefix}:{directory}")
        pixels, labels = read_images(list_splits().validation, transform)
        output = model.eval()(pixels)
        logits, result = getattr(output, "logits", output), record["convergence"]
        assert F.cross_entropy(logits, labels).item() == pytest.approx(result["val_loss"], abs=1e-5)
        accuracy = (logits.argmax(-1) == labels).float().mean().item()
        assert result["figures"]["accuracy"] == pytest.approx(accuracy)

        Path("script.py").write_text(record["code"])
        variables = runpy.run_path("script.py")
        score = variables["workload"].score(variables["step"])
        assert score == pytest.approx(result["val_loss"], abs=1e-5)
        shutil.rmtree("exported-model")

    Path("photos/red/0-0.png").touch()
    assert "No run was missing" in run_matrix(text)
    Image.new("RGB", (9, 9), "red").save("photos/red/0-0.png")
    assert "4 runs finished" in run_matrix(text)


@pytest.mark.slow
def test_batch_norm_sees_the_same_micro_batches_under_accumulation_and_ddp():
    cells = "[{accumulation: 1}, {accumulation: 2}, {parallelism: {name: ddp, ranks: 2}}]"
    run_matrix(f"include: {cells}\n", f"--set=model={save_model('timm:resnet')}", "--set=steps=1")
    records = load_records(Path("out"))
    whole, accumulated, distributed = (
        records[f"convergence-{cell['runs']['convergence']['0']}.json"]["convergence"]["curve"][1]
        for cell in list_cells()
    )
    assert distributed["train_loss"] == pytest.approx(accumulated["train_loss"], abs=1e-6)
    assert whole["train_loss"] != pytest.approx(accumulated["train_loss"], abs=1e-6)


@pytest.mark.slow
def test_estimate_equals_the_measured_memory():
    text = f"matrix: {{model: {list(map(save_model, SAVE_MODEL))}}}\n"
    sizes = []
    for command in ("run", "estimate"):
        run_matrix(text, "--set=measure=memory", command=command)
        columns = ("status", "optimizer_bytes", "activation_bytes")
        sizes.append([[row[c] for c in columns] for row in read_csv(Path("out/results.csv"))])
        shutil.rmtree("out")
    assert sizes[0] == sizes[1]
    assert [row[0] for row in sizes[0]] == ["ok"] * len(SAVE_MODEL)


@pytest.mark.slow
def test_manual_page_runs():
    overrides = ["epochs=1", "seeds=1", "rounds=1", "tune=off", "device=cpu", "threads=1"]
    overrides += ["measure=convergence", f"model={save_model('timm:resnet')}"]
    execute_page("image-classification.md", overrides)
    assert len(list(Path().glob("**/models/*/config.json"))) == 2


@pytest.mark.slow
def test_quantized_precision_is_skipped_if_only_the_head_is_linear():
    run_matrix("matrix: {precision: [fp32, fp8]}\n", f"--set=model={save_model('timm:resnet')}")
    rows = read_csv(Path("out/results.csv"))
    assert [row["status"] for row in rows] == ["ok", "skipped"]
    assert "no layer to convert" in rows[1]["reason"]


@pytest.mark.slow
def test_shapes_get_the_models_preprocessing():
    workload = Workload.of(model=save_model("timm:resnet"), device="cpu")
    shapes, corpus = generate_shapes().validation, workload.task.corpus
    pixels, class_ids = corpus.load_examples("validation", 1).get_batch(np.array([5]))
    image = Image.fromarray(shapes.inputs[5].transpose(1, 2, 0))
    assert_close(torch.from_numpy(pixels[0]), load_reference("timm:resnet")[1](image))
    assert corpus.class_names[class_ids[0]] == list(SHAPES)[shapes.targets[5]]


@pytest.mark.slow
def test_optimizer_and_precision_matrix_runs():
    optimizers = [name for name in OPTIMIZERS if ":" not in name]
    text = f"matrix: {{optimizer: {optimizers}, precision: {PRECISIONS}}}\n"
    run_matrix(text, f"--set=model={save_model('timm:vit')}", "--set=steps=2")
    rows = read_csv(Path("out/results.csv"))
    assert len(rows) == len(optimizers) * len(PRECISIONS)
    assert {row["status"] for row in rows} == {"ok"}
