"""Loading, freezing and checking Hugging Face models."""

import json
import shutil

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, T5Config

from nexus_bench.errors import InputError
from nexus_bench.harness.job import Job
from nexus_bench.harness.training import TrainingRun
from nexus_bench.harness.worker import measure_job
from nexus_bench.harness.workload import Workload
from tests.support.data_samples import (
    generate_chats,
    load_settings,
    prepare_workload,
    save_tiny_model,
    write_lines,
)


@pytest.fixture(autouse=True)
def _write_chats(tmp_path):
    write_lines(tmp_path / "chats.jsonl", generate_chats(60))


def create_job(directory, probe, **settings):
    settings = {"data": "chats.jsonl", "seq_len": 64, "batch_size": 4, "steps": 4} | settings
    return Job(probe, load_settings(directory, **settings)), prepare_workload(
        directory, **settings
    ).corpus


def ignore_progress(fraction):
    pass


def test_weights_come_from_the_checkpoint_in_fp32_or_from_the_seed(tmp_path, llama):
    saved = AutoModelForCausalLM.from_pretrained(llama.removeprefix("hf:")).bfloat16()
    saved.save_pretrained(tmp_path / "m")

    def build_model(seed, **options):
        return Workload.of(seed, model={"name": "hf:m", **options}, data="synthetic").model()

    assert build_model(0).training
    assert_close(build_model(0).state_dict(), saved.float().state_dict(), rtol=0, atol=0)
    first, repeated, other = (build_model(s, pretrained=False).lm_head.weight for s in (0, 0, 1))
    assert first.dtype == torch.float32
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)
    assert not torch.equal(first, saved.lm_head.weight)


@pytest.mark.parametrize(
    ("options", "trained", "count"),
    [
        ({"lora_rank": 2, "lora_targets": ["q_proj", "v_proj"]}, "lora_", 2 * 2 * 2 * 2 * 32),
        ({"freeze": ["embed_tokens", "layers.*", "norm"]}, "lm_head", 384 * 32),
    ],
)
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_frozen_weights_are_unchanged_and_have_no_gradient(
    tmp_path, llama, options, trained, count, optimizer
):
    job, corpus = create_job(
        tmp_path, "memory", model={"name": llama, **options}, optimizer=optimizer
    )
    assert measure_job(job, corpus, ignore_progress).memory.grad_bytes == 4 * count
    training = TrainingRun(job, corpus, ignore_progress)
    before = {name: p.detach().clone() for name, p in training.step.model.named_parameters()}
    training.warm_up()
    updated = {
        n for n, p in training.step.model.named_parameters() if not torch.equal(p, before[n])
    }
    assert updated == {name for name in before if trained in name}


def test_peft_model_plugin_uses_its_base_tokenizer(tmp_path, llama):
    (tmp_path / "mine.py").write_text(
        "import peft, transformers\n"
        "def model():\n"
        f"    base = transformers.AutoModelForCausalLM.from_pretrained({llama[3:]!r})\n"
        "    return peft.get_peft_model(base, peft.LoraConfig(r=2, task_type='CAUSAL_LM'))\n"
    )
    from_plugin, from_matrix = (
        prepare_workload(tmp_path, model=model, data="chats.jsonl")
        for model in ("mine.py:model", llama)
    )
    assert from_plugin.packed
    assert from_plugin.corpus.digest == from_matrix.corpus.digest


def test_script_of_a_custom_step_reproduces_the_loss_on_unpacked_chats(tmp_path, llama, capsys):
    (tmp_path / "llama").symlink_to(llama[3:])
    (tmp_path / "chat_step.py").write_text(
        "import torch.nn.functional as F\n"
        "def step(model, optimizer, batch):\n"
        "    loss = F.cross_entropy(model(batch[0]).logits.flatten(0, 1), batch[1].flatten())\n"
        "    loss.backward(), optimizer.step(), optimizer.zero_grad()\n"
        "    return loss\n"
    )
    job, corpus = create_job(
        tmp_path, "convergence", model="hf:llama", step="chat_step.py:step", steps=1
    )
    outcome = measure_job(job, corpus, ignore_progress)
    exec(outcome.code, {})
    assert float(capsys.readouterr().out) == outcome.convergence.val_loss


def test_an_estimate_reads_no_weights(tmp_path, llama):
    directory = shutil.copytree(
        llama[3:], tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors")
    )
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"intermediate_size": 10**9}))
    prepared = prepare_workload(tmp_path, model="hf:m", data="chats.jsonl", estimate=True)
    assert prepared.parameter_count // 10**9 == 2 * 3 * 32


def test_model_digest_depends_on_weights_and_not_on_other_files(tmp_path):
    def compute_model_digest():
        return prepare_workload(tmp_path, model="hf:m", data="synthetic").model_digest

    model = AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path / "m"))
    first = compute_model_digest()
    (tmp_path / "m/notes.txt").write_text("x")
    assert compute_model_digest() == first
    model.lm_head.weight.data[5, 5] += 1
    weights = {name: w for name, w in model.state_dict().items() if "model.norm" not in name}
    model.save_pretrained(tmp_path / "m", state_dict=weights)
    assert compute_model_digest() != first
    (note,) = prepare_workload(tmp_path, model="hf:m", data="synthetic").notes
    assert "lacks 1 of its parameters, such as model.norm.weight" in note


def test_seq_len_above_max_position_embeddings_is_skipped(tmp_path, llama):
    skip_reasons = [
        prepare_workload(tmp_path, model=llama, data="synthetic", seq_len=n).skip_reason
        for n in (128, 129)
    ]
    assert skip_reasons[0] is None
    assert skip_reasons[1].endswith("takes no sequence longer than 128 tokens")


@pytest.mark.parametrize(
    ("model_type", "attention", "reason"),
    [
        ("llama", "flash", None),
        ("gpt2", "math", None),
        ("gpt2", "flash", "any attention with dropout"),
        ("bloom", "math", "it has no kernel to choose"),
    ],
)
def test_unsupported_attention_kernel_is_skipped(tmp_path, model_type, attention, reason):
    save_tiny_model(tmp_path / "m", model_type)
    skip_reason = prepare_workload(
        tmp_path, model="hf:m", data="synthetic", attention=attention
    ).skip_reason
    assert skip_reason.endswith(reason) if reason else skip_reason is None


def test_remote_code_is_never_executed(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    (tmp_path / "m").mkdir()
    (tmp_path / "m/theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "theirs.Config", "AutoModelForCausalLM": "theirs.Model"}
    (tmp_path / "m/config.json").write_text(json.dumps({"model_type": "x", "auto_map": classes}))
    with pytest.raises(InputError, match="needs code from its own repository, which is never run"):
        prepare_workload(tmp_path, model="hf:m", data="synthetic")
    assert not (tmp_path / "ran").exists()


def test_missing_hf_extra_error_has_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setattr("nexus_bench.techniques.models.find_spec", lambda package: None)
    with pytest.raises(InputError, match=r"cell.yaml:1: .*hf extra: pip install transformers"):
        load_settings(tmp_path, model="hf:distilbert/distilgpt2")


def create_model_without(pattern):
    return lambda directory: [file.unlink() for file in save_tiny_model(directory).glob(pattern)]


@pytest.mark.parametrize(
    ("create_model", "options", "message"),
    [
        (lambda directory: None, {}, "there is no directory"),
        (create_model_without("config.json"), {}, "cannot be loaded"),
        (create_model_without("*.safetensors"), {}, "cannot be loaded: .*model.safetensors"),
        (create_model_without("tokenizer*"), {}, "tokenizer"),
        (lambda directory: T5Config().save_pretrained(directory), {}, "is a t5, not a causal"),
        (
            lambda directory: save_tiny_model(directory, "bert"),
            {},
            "sees the tokens that it should",
        ),
        (
            lambda directory: save_tiny_model(directory, vocab_size=260),
            {},
            "outside the vocabulary",
        ),
        (save_tiny_model, {"freeze": "blocks"}, 'no parameter to freeze with "blocks"'),
        (save_tiny_model, {"freeze": "*"}, "no parameter to train"),
        (save_tiny_model, {"lora_rank": 2, "lora_targets": "c_attn"}, "c_attn.* not found"),
        (save_tiny_model, {"lora_alpha": 2}, "need a lora_rank"),
    ],
)
def test_invalid_model_raises_an_input_error(tmp_path, create_model, options, message):
    create_model(tmp_path / "m")
    with pytest.raises(InputError, match=message):
        prepare_workload(tmp_path, model={"name": "hf:./m", **options}, data="chats.jsonl")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "template"),
    [("distilbert/distilgpt2", "plain"), ("HuggingFaceTB/SmolLM2-135M-Instruct", None)],
)
def test_fine_tuning_lowers_the_loss_of_published_models(tmp_path, name, template):
    data = {"name": "chats.jsonl", "chat_template": template, "validation_tokens": 256}
    settings = {"model": {"name": f"hf:{name}", "lora_rank": 4}, "optimizer": {"lr": 2e-3}}
    job, corpus = create_job(tmp_path, "convergence", data=data, eval_interval=4, **settings)
    curve = measure_job(job, corpus, ignore_progress).convergence.curve
    assert corpus.train.packed
    assert curve[-1].val_loss < curve[0].val_loss < 7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "options"), [("llama", {"lora_rank": 2}), ("gpt2", {})], ids=str
)
def test_compiled_model_isolates_packed_chats(tmp_path, model_type, options):
    large_init = {"initializer_range": 0.5}  # makes attention to another chat affect the loss
    save_tiny_model(tmp_path / "m", model_type, num_hidden_layers=1, **large_init)
    data = {"name": "chats.jsonl", "validation_tokens": 256}
    settings = {"model": {"name": "hf:m", **options}, "data": data, "steps": 2}
    eager, compiled = (
        measure_job(
            *create_job(tmp_path, "convergence", compile=mode, **settings), ignore_progress
        ).convergence.curve
        for mode in (None, "default")
    )
    assert compiled[0].val_loss == pytest.approx(eager[0].val_loss, rel=1e-5)
    if model_type == "llama":  # GPT-2's dropout masks differ when it is compiled
        assert compiled[-1].val_loss == pytest.approx(eager[-1].val_loss, rel=1e-4)
