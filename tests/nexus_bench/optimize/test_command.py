"""`nexus-bench optimize` and `estimate --budget`, with real runs at toy sizes."""

import ast
import json
import re
import runpy
import signal
import sys
from pathlib import Path

import pytest

import nexus_bench
from nexus.training import apply_recipe
from nexus_bench.cli import main
from nexus_bench.harness.codegen import generate_recipe_module
from nexus_bench.harness.training import build_recipe
from nexus_bench.harness.workload import Workload
from nexus_bench.spec.matrix import create_matrix
from nexus_bench.techniques.schedules import SCHEDULES
from tests.support.cli import read_csv, run_cli, start_cli, wait_until
from tests.support.data_samples import generate_chats, save_tiny_model, write_lines

PLUGIN = """
import torch

def model(vocab_size):
    layers = [torch.nn.Embedding(vocab_size, 16), torch.nn.Linear(16, 16), torch.nn.GELU()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(16, vocab_size))
"""
SIZE = {"batch_size": 4, "seq_len": 32, "steps": 8, "device": "cpu", "threads": 1}
DECODER = {"model": {"layers": 1, "width": 16}, "data": "synthetic"}


def to_arguments(**settings):
    return [f"--set={name}={json.dumps(value)}" for name, value in settings.items()]


def create_workload(name):
    if name == "decoder":
        return DECODER
    if name == "plug-in":
        Path("toy_model.py").write_text(PLUGIN)
        Path("notes.txt").write_text(Path(ast.__file__).read_text()[:20_000])
        return {"model": "toy_model.py:model", "data": str(Path("notes.txt").resolve())}
    save_tiny_model(Path("llama"))
    write_lines(Path("chats.jsonl"), generate_chats(200))
    return {"model": {"name": "hf:./llama", "lora_rank": 2}, "data": "chats.jsonl"}


@pytest.fixture(autouse=True)
def _enter_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr("nexus_bench.report.exporters.files.render_figures", lambda *_: [])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plug-in", "decoder", "hf"])
def test_recommendation_fits_and_its_files_reproduce_it(name):
    workload = create_workload(name) | SIZE
    arguments = to_arguments(**workload, seeds=1, rounds=1)
    Path("m.yaml").write_text("measure: memory")
    assert run_cli("run", "m.yaml", *arguments).exit_code == 0
    budget = int(0.8 * int(read_csv(Path("results/m/results.csv"))[0]["peak_bytes"]))
    search = to_arguments(optimizer=["adamw", "muon"], precision="fp32", tune="off")
    search.append("--set=checkpointing=none")
    result = run_cli("optimize", *arguments, *search, f"--budget={budget}", "--objective=loss")
    assert result.exit_code == 0, result.output
    assert "Stage 4 of 4" in result.output
    directory = Path("results/optimize")
    answer = json.loads((directory / "recommendation.json").read_text())
    assert answer["is_confirmed"]
    assert {row["phase"] for row in read_csv(directory / "trials.csv")} >= {"execution", "rung 1"}
    assert str(Path.cwd()) not in (directory / "best.yaml").read_text()

    result = run_cli("run", directory / "best.yaml", "--set=measure=[memory, convergence]")
    assert result.exit_code == 0, result.output
    row = read_csv(Path("results/best/results.csv"))[-1]
    assert int(row["peak_bytes"]) == answer["peak_bytes"] <= budget
    assert float(row["val_loss"]) == pytest.approx(answer["val_loss"], rel=1e-6)

    nodes = list(ast.walk(ast.parse((directory / "recipe.py").read_text())))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [a.name for node in nodes if isinstance(node, ast.Import) for a in node.names]
    assert {module.partition(".")[0] for module in modules} <= {"functools", "nexus", "torch"}
    module = runpy.run_path(str(directory / "recipe.py"))
    data = Workload.of(**workload, accumulation=module["accumulation"])
    step = apply_recipe(data.model(), module["recipe"], data.device, data.objective)
    for _ in range(module["steps"]):
        step(*next(data.batches))
    assert data.score(step) == pytest.approx(answer["val_loss"], rel=1e-5)


def load_schedule_arguments(source):
    namespace = {}
    exec(source, namespace)
    return namespace["recipe"].schedule.keywords


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedule_in_recipe_module_follows_its_steps(schedule):
    settings = create_matrix([f"schedule={schedule}", "steps=200"], "m").cells[0].settings
    for steps in (1, 7, 57, 123_457, 200):
        source = generate_recipe_module(settings.with_steps(steps))
        expected = build_recipe(settings.with_steps(steps)).schedule.keywords
        assert load_schedule_arguments(source) == expected
    edited = source.replace("steps = 200", "steps = 1000")
    expected = build_recipe(settings.with_steps(1000)).schedule.keywords
    assert load_schedule_arguments(edited) == expected


@pytest.mark.parametrize(
    ("command", "patterns"),
    [("optimize", ["optimize/*.py", "runner/executors/*.py"]), ("estimate", [])],
)
def test_messages_name_only_options_of_the_command(command, patterns):
    root = Path(nexus_bench.__file__).parent
    patterns = [*patterns, "runner/sweep.py", "records/*.py", "spec/*.py"]
    named = set()
    for path in (path for pattern in patterns for path in root.glob(pattern)):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = [n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings]
        # A text without a space is an argument of another program.
        sentences = [text for text in texts if isinstance(text, str) and " " in text]
        named.update(re.findall(r"(?<![\w-])--[a-z][a-z-]+", " ".join(sentences)))
    assert "--reuse-untracked" in named
    assert named <= {name for option in main.commands[command].params for name in option.opts}


@pytest.mark.faults
def test_ctrl_c_leaves_the_baseline_as_the_answer():
    command = start_cli("optimize", *to_arguments(**DECODER, **SIZE), "--objective=loss")
    while "Stage 3" not in (line := command.stdout.readline()):
        assert line
    records = Path("results/optimize/records")
    count = len(list(records.iterdir()))
    wait_until(lambda: len(list(records.iterdir())) > count)
    command.send_signal(signal.SIGINT)
    output = command.communicate()[0]
    assert command.returncode == 130, output
    assert "This is the baseline" in output
    assert runpy.run_path("results/optimize/recipe.py")["accumulation"] >= 1


@pytest.mark.slow
def test_estimate_adds_the_recipe_that_fits():
    Path("m.yaml").write_text(
        "base: {model: {layers: 1, width: 16}, data: synthetic, batch_size: 2, seq_len: 1024}"
    )
    result = run_cli("estimate", "m.yaml", "--set=device=h100", "--set=seeds=1", "--budget=7MB")
    assert result.exit_code == 0, result.output
    listed, added = read_csv(Path("results/m-estimate/results.csv"))
    assert int(listed["peak_bytes"]) > 7e6 >= int(added["peak_bytes"])
    assert "It fits as adamw, with accumulation=2" in " ".join(result.output.split())
