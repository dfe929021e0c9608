"""The matrix key `save_model`, through the command line."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoTokenizer

from nexus.training import Recipe, apply_recipe
from nexus.training.optimizers import AdamW
from nexus_bench.harness.workload import Workload
from nexus_bench.techniques.data import PLAIN_TEMPLATE
from tests.support.cli import load_records, run_cli, run_in_namespace, write_matrix
from tests.support.data_samples import CHATML, generate_chats, write_lines

SAVE_MODEL_MATRIX = "measure: [convergence]\nseeds: [5, 6]\nsave_model: true\n"


def run_matrix(*overrides):
    result = run_cli("run", "m.yaml", "--out=out", *(f"--set={text}" for text in overrides))
    assert result.exit_code == 0, result.output
    return result.output


def list_cells():
    return json.loads(Path("out/manifest.json").read_text())["cells"]


def assert_model_has_the_recorded_loss(cell):
    settings = {name: cell["settings"][name] for name in ("model", "data", "batch_size", "seq_len")}
    workload = Workload.of(device="cpu", **settings)
    model = workload.model()
    model.load_state_dict(load_file(Path("out", cell["model_path"], "model.safetensors")))
    step = apply_recipe(model, Recipe(lambda model: AdamW(model.parameters())))
    record = load_records(Path("out"))[f"convergence-{cell['runs']['convergence']['5']}.json"]
    assert workload.score(step) == pytest.approx(record["convergence"]["val_loss"], abs=1e-5)


def test_only_runs_whose_model_is_missing_are_repeated(tmp_path):
    write_matrix(tmp_path, SAVE_MODEL_MATRIX)
    assert "2 runs finished" in run_matrix("save_model=false")
    assert not Path("out/models").exists()

    output = run_matrix()
    (cell,) = list_cells()
    assert "1 run finished" in output
    assert f"out/{cell['model_path']}" in output
    assert_model_has_the_recorded_loss(cell)
    assert "No run was missing" in run_matrix()

    weights_file = Path("out", cell["model_path"], "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(weights_file).items()}
    weights_file.unlink()
    weights_file.with_name("notes.txt").write_text("mine")
    assert "1 run finished" in run_matrix()
    assert_close(load_file(weights_file), weights, rtol=0, atol=0)
    assert weights_file.with_name("notes.txt").read_text() == "mine"


def test_diverged_run_saves_no_model_and_is_not_repeated(tmp_path):
    write_matrix(tmp_path, SAVE_MODEL_MATRIX)
    for expected in ("1 run finished", "No run was missing"):
        result = run_cli("run", "m.yaml", "--out=out", "--set=optimizer.lr=1e4", "--set=seeds=1")
        assert expected in result.output
    assert list_cells()[0]["model_path"] is None


@pytest.mark.slow
def test_tuned_cells_of_several_ranks_save_one_model_each(tmp_path):
    write_matrix(tmp_path, SAVE_MODEL_MATRIX + "matrix: {parallelism: [fsdp2, tp]}")
    run_matrix("optimizer=schedule_free", "tune=3")
    assert len(list(Path("out/models").iterdir())) == 2
    for cell in list_cells():
        assert_model_has_the_recorded_loss(cell)


@pytest.mark.slow
def test_model_is_saved_under_torchrun(tmp_path):
    write_matrix(tmp_path, SAVE_MODEL_MATRIX + "matrix: {parallelism: [fsdp2]}")
    launch = "torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m nexus_bench"
    result = run_in_namespace(f"{launch} run m.yaml --out=out", tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert_model_has_the_recorded_loss(*list_cells())


@pytest.mark.parametrize("template", [PLAIN_TEMPLATE, "custom.jinja"])
def test_model_has_the_chat_template_of_its_training_data(tmp_path, llama, template):
    write_lines(tmp_path / "chats.jsonl", generate_chats(40))
    (tmp_path / "custom.jinja").write_text(custom := f"red{CHATML}")
    data = {"name": "chats.jsonl", "chat_template": template}
    base = {"model": llama, "data": data, "steps": 1, "batch_size": 2, "seq_len": 64}
    (tmp_path / "m.yaml").write_text(f"{SAVE_MODEL_MATRIX}base: {json.dumps(base)}")
    run_matrix("seeds=1", "device=cpu")
    tokenizer = AutoTokenizer.from_pretrained(Path("out", list_cells()[0]["model_path"]))
    if template == PLAIN_TEMPLATE:
        turns = [("user", "red"), ("assistant", "blue"), ("user", "teal")]
        messages = [{"role": role, "content": content} for role, content in turns]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert text == "user: red\nassistant: blue<|im_end|>\nuser: teal\nassistant:"
    else:
        assert tokenizer.chat_template == custom


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--executor=ray", "save_model is incompatible with --executor ray"),
        ("--set=measure=memory", "Add convergence to measure"),
    ],
)
def test_run_that_cannot_save_is_refused(tmp_path, option, message):
    write_matrix(tmp_path, SAVE_MODEL_MATRIX)
    result = run_cli("run", "m.yaml", "--out=out", option)
    assert result.exit_code == 2
    assert message in " ".join(result.output.split())
    assert not Path("out").exists()
