"""Hugging Face's dict batches and the router loss, against the model's own loss."""

import copy
from functools import partial
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.testing import assert_close

from nexus.training import Distillation, Objective, Recipe, Teacher, apply_recipe
from nexus.training._utils.mesh import CannotSplitError
from nexus.training.compilation import CompileConfig
from nexus.training.distributed import mesh_of
from nexus.training.gradient_methods import SelectiveCheckpointConfig
from nexus.training.losses import DistillationLoss
from nexus.training.optimizers import Sophia
from nexus_bench.harness.workload import Workload
from tests.support.parallel_training import (
    DDP,
    FSDP2,
    MESHES,
    VOCAB_SIZE,
    build_hf_model,
    gather_full_tensor,
    make_parallel_options,
)

DECODERS = ("Bart", "BlenderbotSmall", "MBart", "Pegasus", "TrOCR")
MOE = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}


def build_llama():
    return build_hf_model()


def build_mixtral():
    return build_hf_model("Mixtral", **MOE | {"intermediate_size": 32})


def add_lora(model, **options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def build_prompt_learning(config_class):
    config = config_class(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(build_llama(), config)


def build_bert(head, **options):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.BertConfig(
        vocab_size=VOCAB_SIZE, num_attention_heads=2, **sizes, **options
    )
    return getattr(transformers, f"BertFor{head}")(config)


def build_t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=VOCAB_SIZE, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def build_decoder(name):
    """Build the decoder of a sequence-to-sequence model, which does not shift its labels."""
    sizes = {"d_model": 8, "decoder_ffn_dim": 8, "decoder_layers": 1, "decoder_attention_heads": 2}
    config = getattr(transformers, f"{name}Config")(vocab_size=VOCAB_SIZE, pad_token_id=0, **sizes)
    return getattr(transformers, f"{name}ForCausalLM")(config)


def build_seeded(build):
    torch.manual_seed(0)
    return build().eval()  # without dropout


def make_batch(row_labels=None):
    """Six right-padded rows. The first label of a row is scored unless the model shifts."""
    tokens = torch.randint(VOCAB_SIZE, (6, 9), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(9) < torch.tensor([2, 9, 3, 9, 6, 9])[:, None]
    labels = tokens.masked_fill(~mask, -100)
    labels[1, :5] = labels[5] = -100
    labels = labels if row_labels is None else row_labels
    return {"labels": labels, "attention_mask": mask.long(), "input_ids": tokens}


def select_rows(batch, rows):
    return transformers.BatchEncoding({key: value[rows].clone() for key, value in batch.items()})


def get_gradients(model):
    return {
        name: gather_full_tensor(p.grad)
        for name, p in model.named_parameters()
        if p.grad is not None
    }


def run_step(model, *batches, objective=None, **recipe):
    """Return the step, its loss and its gradients. The weights stay as they were."""
    optimizer = lambda model: torch.optim.SGD(model.parameters(), 0)  # noqa: E731
    step, gradients = apply_recipe(model, Recipe(optimizer, **recipe), objective=objective), {}
    step.pre_update_hooks.append(lambda *_: gradients.update(get_gradients(model)))
    return step, batches and step(*batches).loss, gradients


@pytest.mark.parametrize(
    ("build", "row_labels"),
    [
        (build_llama, None),
        (lambda: add_lora(build_llama(), task_type="CAUSAL_LM"), None),
        (partial(build_prompt_learning, peft.PromptTuningConfig), None),
        (partial(build_prompt_learning, peft.PrefixTuningConfig), None),
        (partial(build_bert, "MaskedLM"), None),
        (partial(build_bert, "TokenClassification", num_labels=VOCAB_SIZE), None),
        (partial(build_bert, "SequenceClassification"), torch.tensor([0, 1, -100, 1, 1, 0])),
        (partial(build_bert, "SequenceClassification", num_labels=1), torch.linspace(0, 1, 6)),
        (build_t5, None),
        *((partial(build_decoder, name), None) for name in DECODERS),
    ],
    ids=[
        "causal",
        "lora",
        "prompt",
        "prefix",
        "masked",
        "tags",
        "classes",
        "scores",
        "seq2seq",
        *DECODERS,
    ],
)
def test_accumulated_dict_batches_equal_model_loss_on_full_batch(build, row_labels):
    reference, batch = build_seeded(build), make_batch(row_labels)
    expected = reference(**batch).loss
    expected.backward()
    micro_batches = [select_rows(batch, rows) for rows in (slice(1), slice(1, 5), slice(5, 6))]
    step, loss, gradients = run_step(build_seeded(build), *micro_batches)
    assert_close(loss, expected.detach())
    assert_close(gradients, get_gradients(reference))
    assert step.evaluate(micro_batches) == pytest.approx(expected.item(), rel=1e-5)


def test_custom_loss_on_dict_batches_is_weighted_by_shifted_labels():
    batch, model = make_batch(), build_seeded(build_llama)
    objective = Objective(lambda model, batch: model(batch.input_ids, labels=batch.labels).loss)
    micro_batches = select_rows(batch, slice(1)), select_rows(batch, slice(1, 6))
    assert_close(
        run_step(model, *micro_batches, objective=objective)[1], model(**batch).loss.detach()
    )


def test_shift_labels_are_not_shifted_again():
    batch, model = make_batch(), build_seeded(build_llama)
    batch["shift_labels"] = batch["labels"].flip(0)
    expected = model(**batch).loss.detach()
    assert_close(run_step(model, batch)[1], expected)
    del batch["labels"]
    assert_close(run_step(model, batch)[1], expected)


def test_flattening_collator_equals_padded_batch():
    batch, model = make_batch(), build_seeded(build_llama)
    lengths = batch["attention_mask"].sum(1)
    rows = [
        {key: batch[key][row, :length].tolist() for key in ("input_ids", "labels")}
        for row, length in enumerate(lengths)
    ]
    flattened = transformers.DataCollatorWithFlattening()(rows)
    assert_close(run_step(model, flattened)[2], run_step(build_seeded(build_llama), batch)[2])


def test_dict_batch_without_label_convention_is_rejected():
    tokens = make_batch()["input_ids"]
    module = nn.Sequential(nn.Embedding(VOCAB_SIZE, 4), nn.Linear(4, VOCAB_SIZE))
    with pytest.raises(ValueError, match="unknown whether they must be shifted"):
        run_step(module, {"input_ids": tokens, "labels": tokens})
    with pytest.raises(ValueError, match=r"its keys are \['input_ids'\]"):
        run_step(build_llama(), {"input_ids": tokens})
    expected = nn.functional.cross_entropy(module(tokens).mT, tokens).detach()
    assert_close(run_step(module, {"input_ids": tokens, "shift_labels": tokens})[1], expected)


def test_sophia_samples_labels_at_shifted_positions():
    def estimate_hessian(batch):
        recipe = Recipe(lambda model: Sophia(model.parameters(), 0))
        step = apply_recipe(build_seeded(build_llama), recipe)
        step(batch)
        return [state["hessian"] for state in step.optimizer.state.values()]

    batch = make_batch()
    targets = torch.cat([batch["labels"][:, 1:], torch.full((6, 1), -100)], 1)
    expected = estimate_hessian((batch["input_ids"], targets))
    assert_close(estimate_hessian(batch), expected, rtol=1e-3, atol=1e-10)


def _check_parallel_step(options):
    reference, model, batch = build_seeded(build_llama), build_seeded(build_llama), make_batch()
    expected = reference(**batch).loss
    expected.backward()
    step, _, gradients = run_step(model, **options)
    mesh = mesh_of(model)
    rank, rank_count = (mesh.data_rank, mesh.dp) if mesh else (dist.get_rank(), 2)
    local = select_rows(batch, slice(rank, None, rank_count))
    step(select_rows(local, slice(1)), select_rows(local, slice(1, None)))
    assert gradients
    assert_close(gradients, {name: get_gradients(reference)[name] for name in gradients})
    assert step.evaluate([local]) == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("rank_count", "options"),
    [
        (2, DDP),
        (2, FSDP2),
        *(MESHES[name] for name in ("cp", "tp", "gpipe")),
        pytest.param(*MESHES["pp cp"], marks=pytest.mark.slow),
    ],
    ids=["ddp", "fsdp2", "cp", "tp", "pp", "pp cp"],
)
def test_dict_batches_on_several_ranks_equal_model_loss(ranks, rank_count, options):
    ranks.run(rank_count, _check_parallel_step, options)


@pytest.mark.parametrize("as_pair", [False, True])
@pytest.mark.parametrize(
    ("build", "policy"),
    [
        (build_mixtral, "none"),
        (build_mixtral, "all"),
        (build_mixtral, "heavy_ops"),
        (lambda: add_lora(build_mixtral()), "all"),
    ],
    ids=["plain", "all", "heavy_ops", "lora"],
)
def test_router_loss_is_trained_and_not_evaluated(build, policy, as_pair):
    reference, expected, cross_entropy = build_seeded(build), 0, 0
    micro_batches = [select_rows(make_batch(), rows) for rows in (slice(2), slice(2, 6))]
    for micro_batch, weight in zip(
        micro_batches, (5 / 20, 15 / 20), strict=True
    ):  # of the scored tokens
        output = reference(**micro_batch)
        expected += weight * output.loss
        cross_entropy += weight * (output.loss - 0.5 * output.aux_loss).item()
    expected.backward()
    if as_pair:
        labels = [
            nn.functional.pad(micro_batch.pop("labels"), (-1, 1), value=-100)
            for micro_batch in micro_batches
        ]
        micro_batches = list(zip(micro_batches, labels, strict=True))
    checkpointing = SelectiveCheckpointConfig(policy=policy)
    step, loss, gradients = run_step(
        build_seeded(build), *micro_batches, checkpointing=checkpointing
    )
    assert_close(loss, expected.detach())
    assert_close(gradients, get_gradients(reference))
    assert step.evaluate(micro_batches) == pytest.approx(cross_entropy, rel=1e-5)


@pytest.mark.parametrize("learnable", [False, True])
def test_student_trains_its_router_loss(learnable):
    student, tokens = build_seeded(build_mixtral), make_batch()["input_ids"]
    expected = 0.5 * student(tokens).aux_loss.detach()  # the divergence from its own copy is 0
    teacher = Teacher(copy.deepcopy(student))
    distillation = Distillation(student, teacher, DistillationLoss(learnable=learnable))
    loss = run_step(distillation.model, (tokens, tokens), objective=distillation.objective)[1]
    assert_close(loss, expected)


def _check_parallel_router_loss(options):
    reference, expected = build_seeded(build_mixtral), 0
    micro_batches = [select_rows(make_batch(), rows) for rows in (slice(2), slice(2, 6))]
    for micro_batch, weight in zip(micro_batches, (5 / 20, 15 / 20), strict=True):
        expected += weight * reference(**micro_batch).loss
    expected.backward()
    with mock.patch("torch.compile", partial(torch.compile, backend="aot_eager")):
        gradients = run_step(
            build_seeded(build_mixtral), micro_batches[dist.get_rank()], **options
        )[2]
    assert_close(gradients, get_gradients(reference))


@pytest.mark.parametrize(
    "options",
    [DDP, FSDP2, pytest.param(FSDP2 | {"compile": CompileConfig()}, marks=pytest.mark.slow)],
    ids=["ddp", "fsdp2", "compiled blocks"],
)
def test_router_loss_is_averaged_over_data_parallel_ranks(ranks, options):
    ranks.run(2, _check_parallel_router_loss, options)


def _check_router_loss_is_rejected():
    for options in (make_parallel_options(pp=2), make_parallel_options(cp=2)):
        with pytest.raises(CannotSplitError, match="output_router_logits=False"):
            run_step(build_mixtral(), **options)


def test_router_loss_is_rejected_by_pipeline_and_context_parallelism(ranks):
    ranks.run(2, _check_router_loss_is_rejected)


def test_suite_trains_router_loss_without_padding(tmp_path):
    build_hf_model("Mixtral", **MOE, intermediate_size=32, vocab_size=256).save_pretrained(tmp_path)
    workload = Workload.of(model=f"hf:{tmp_path}", data="synthetic", device="cpu")
    model, batch = workload.model(), select_rows(make_batch(), slice(5))
    targets = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    expected = model(**batch, shift_labels=targets).loss.detach()
    loss = run_step(model, (batch["input_ids"], targets), objective=workload.objective)[1]
    assert_close(loss, expected)
