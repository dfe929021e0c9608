"""The fine-tuning tutorial on a tiny model, and other end-to-end commands on data files."""

import json
import re
import shlex
from pathlib import Path

import pytest

from tests.support.cli import load_records, read_csv, run_cli
from tests.support.data_samples import generate_chats, save_tiny_model, write_lines
from tests.support.docs import list_block_texts

OVERRIDES = ["steps=6", "seq_len=32", "seeds=1", "rounds=1", "tune.trials=3", "device=cpu"]
OVERRIDES += ["threads=1", "model.pretrained=false"]  # the tiny model has random weights


@pytest.mark.slow
def test_fine_tuning_tutorial_trains_exports_and_generates(tmp_path, llama, capsys):
    page = "tutorials/fine-tuning.md"
    ((line,), (matrix,), (_, commands)) = (
        list_block_texts(page, name) for name in ("json", "yaml", "sh")
    )
    write_lines(tmp_path / "chats.jsonl", [json.loads(line), *generate_chats(80)])
    (tmp_path / "fine-tune.yaml").write_text(re.sub(r'hf:[^"]+', llama, matrix))
    for command in commands.splitlines():
        result = run_cli(*shlex.split(command)[1:], *(f"--set={change}" for change in OVERRIDES))
        assert result.exit_code == 0, result.output

    output_directory = tmp_path / "results/fine-tune"
    rows = {row["cell"]: row for row in read_csv(output_directory / "results.csv")}
    assert {row["status"] for row in rows.values()} == {"ok"}
    full, lora = rows["all weights / fp32"], rows["LoRA / fp32"]
    assert int(lora["optimizer_bytes"]) < int(full["optimizer_bytes"]) / 3

    (run,) = (
        record
        for record in load_records(output_directory).values()
        if (record["convergence"] or {}).get("val_loss") == float(lora["val_loss"])
    )
    before = run["convergence"]["curve"][0]["val_loss"]
    assert float(full["val_loss"]) < float(lora["val_loss"]) < before
    page = (output_directory / "report.html").read_text()
    for expected_text in ("Initial loss", f"{before:.4g}", "Truncated to seq_len 32"):
        assert expected_text in page
    assert str(tmp_path.parent) not in page

    # The model directory is outside the matrix directory, so the report has only its base name.
    (tmp_path / Path(llama).name).symlink_to(llama.removeprefix("hf:"))
    capsys.readouterr()
    exec(run["code"], {"__name__": "__main__"})
    printed = float(re.findall(r"\d+\.\d+", capsys.readouterr().out)[-1])
    assert printed == pytest.approx(float(lora["val_loss"]), abs=1e-4)
    assert (tmp_path / "exported-model/model.safetensors").exists()

    (example,) = list_block_texts("tutorials/fine-tuning.md", "python")
    exec(example, {})
    assert "Spell blue backwards." in capsys.readouterr().out


def test_packed_chats_support_pipeline_but_not_context_parallelism(tmp_path, llama):
    write_lines(tmp_path / "chats.jsonl", generate_chats(40))
    (tmp_path / "m.yaml").write_text(
        f"""
        base: {{model: "{llama}", data: chats.jsonl, steps: 2, batch_size: 4, device: cpu}}
        matrix: {{parallelism: [single, pp, cp]}}
        measure: [convergence]
        seeds: 1
        """
    )
    run_cli("run", "m.yaml", "--out=out")
    single, pipeline, context_parallel = read_csv(tmp_path / "out/results.csv")
    assert float(pipeline["val_loss"]) == pytest.approx(float(single["val_loss"]), rel=1e-5)
    assert context_parallel["reason"].endswith("set `pack: false` in data")


def test_invalid_data_exits_before_any_run(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": }\n')
    (tmp_path / "m.yaml").write_text("matrix: {data: [synthetic, a.jsonl]}")
    result = run_cli("run", "m.yaml", "--out=out")
    assert result.exit_code == 2
    assert "a.jsonl:2: this is not JSON" in result.output
    assert not load_records(tmp_path / "out")


def test_edited_data_invalidates_runs_and_changed_line_endings_do_not(tmp_path):
    (tmp_path / "m.yaml").write_text(
        "{base: {data: a.txt, steps: 1, seq_len: 8}, measure: [convergence], seeds: 1}"
    )
    counts = []
    for text in (b"one\n", b"one\r\n", b"two\n"):
        (tmp_path / "a.txt").write_bytes(text * 99)
        counts.append(
            re.search(r"(\d+) runs? to do", run_cli("run", "m.yaml", "--dry-run").output)[1]
        )
        if text == b"one\n":
            assert run_cli("run", "m.yaml").exit_code == 0
    assert counts == ["1", "0", "1"]


def test_workload_example_in_the_docs_trains():
    (example,) = list_block_texts("exporting-recipes.md", "python")
    variables = {}
    exec(example, variables)
    assert 4 < variables["loss"] < 5.54  # ln 256


TECHNIQUES = {
    "optimizer": "[lion, sophia, {name: sophia, estimator: hutchinson}, prodigy, schedule_free,"
    " soap, muon]",
    "precision": "[fp16, bf16, {name: bf16, master_weights: false}, fp8, mxfp8, fp4,"
    " {name: fp8, master_weights: false}]",
    "parallelism": "[ddp, fsdp2, zero++, cp, tp, pp]",
    "checkpointing": "[all, alternate, heavy_ops, auto]",
    "attention": "[flash, math]",
    "accumulation": "[2]",
}


@pytest.mark.pairs
@pytest.mark.parametrize("setting", TECHNIQUES)
def test_every_technique_applies_or_is_skipped_with_a_reason(tmp_path, setting):
    write_lines(tmp_path / "chats.jsonl", generate_chats(80))
    for name in ("llama", "gpt2"):
        save_tiny_model(tmp_path / name, name)
    (tmp_path / "m.yaml").write_text(
        f"""
        base: {{steps: 3, seq_len: 32, batch_size: 8, eval_interval: 3, device: cpu}}
        matrix:
          model: [hf:llama, hf:gpt2, {{name: hf:llama, lora_rank: 4}}]
          data: [chats.jsonl{", {name: chats.jsonl, pack: false}" * (setting == "parallelism")}]
          {setting}: {TECHNIQUES[setting]}
        measure: [convergence]
        seeds: 1
        """
    )
    run_cli("run", "m.yaml", "--out=out")
    rows = read_csv(tmp_path / "out/results.csv")
    failures = [
        (row["cell"], row["status"], row["reason"])
        for row in rows
        if row["status"] != "ok" and not (row["status"] == "skipped" and row["reason"])
    ]
    assert not failures, "\n".join(map(str, failures))
    assert sum(row["status"] == "ok" for row in rows) >= len(rows) / 2
