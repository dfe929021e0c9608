import copy
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

from nexus.training import Recipe, apply_recipe
from nexus.training.checkpoint.io import export_state_dict
from nexus.training.checkpoint.manager import Checkpoints
from nexus.training.checkpoint.training_state import TrainingState
from nexus.training.distillation import Distillation, LogitCache, Teacher, measure_agreement
from nexus.training.distributed import DDPConfig, FSDP2Config
from nexus.training.losses import DistillationLoss
from nexus.training.mixed_precision import PrecisionConfig
from nexus_bench.workloads.models.resnet import ResNet
from tests.nexus.distillation.models import (
    create_batches,
    create_decoder,
    create_student_step,
    create_teacher_model,
)
from tests.support.distillation_references import compute_reference_loss
from tests.support.docs import run_python


def test_step_matches_reference_and_leaves_teacher_unchanged():
    model, reference = create_teacher_model(), create_decoder(0)
    before = copy.deepcopy(model.state_dict())
    step = create_student_step(Teacher(model), DistillationLoss(3.0, hard_weight=0.25))
    ((inputs, targets),) = create_batches(1)
    targets[0, 1:] = -100
    step((inputs[:1], targets[:1]), (inputs[1:], targets[1:]))

    compute_reference_loss(reference(inputs), model(inputs), 3.0, targets, 0.25).backward()
    torch.optim.SGD(reference.parameters(), lr=0.05).step()
    assert_close(step.model.state_dict(), reference.state_dict())
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not any(p.requires_grad or p.grad is not None for p in model.parameters())


def test_teacher_is_deterministic_and_its_logits_support_learned_temperature():
    teacher, x = Teacher(nn.Sequential(nn.Linear(4, 4), nn.Dropout())), torch.randn(8, 4)
    with torch.autocast("cpu", torch.bfloat16):  # the student's, which is not the teacher's
        logits = teacher(x)
    assert torch.equal(logits, teacher.model[0](x))
    temperature = torch.tensor(2.0, requires_grad=True)
    compute_reference_loss(x, logits, temperature).backward()
    assert temperature.grad != 0


@pytest.mark.parametrize("classes", [20, 30])
def test_vocabularies_may_be_padded_differently(tmp_path, classes):
    model, data = create_teacher_model(), create_batches(1)
    teacher, shared = Teacher(model, classes=classes), min(classes, 24)
    expected = F.pad(model(data[0][0])[..., :shared].softmax(-1), (0, classes - shared))
    for source in (teacher, LogitCache.build(tmp_path, teacher, data)):
        assert_close(source(data[0][0]).float().softmax(-1), expected, rtol=0, atol=1e-3)


def test_only_the_student_is_checkpointed_and_its_temperature_resumes(tmp_path):
    teacher, data = Teacher(create_teacher_model()), create_batches()
    first, resumed = (
        create_student_step(teacher, DistillationLoss(learnable=True)) for _ in range(2)
    )
    first(data[0])
    path = Checkpoints(tmp_path, TrainingState.of(first)).save()
    names = [f"student.{name}" for name in create_decoder(0).state_dict()]
    assert sorted(export_state_dict(path)) == sorted([*names, "loss.log_temperature.offset"])
    assert Checkpoints(tmp_path, TrainingState.of(resumed)).resume()
    for step in (first, resumed):
        step(data[1])
    assert_close(resumed.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)


def test_16_bit_teacher_supports_batch_norm():
    model, images = ResNet(10, 1, 4, 3, "batch").eval(), torch.randn(2, 3, 8, 8)
    expected = model(images)
    actual = Teacher(model, precision=PrecisionConfig("bf16"))(images)
    assert {p.dtype for p in model.parameters()} == {actual.dtype} == {torch.bfloat16}
    assert_close(actual.float(), expected, rtol=0, atol=0.02)


@pytest.mark.slow  # importing transformers takes seconds
@pytest.mark.parametrize("wrapped", [False, True])
def test_hugging_face_teacher_disables_key_value_cache(wrapped):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=24, n_embd=8, n_layer=1, n_head=1))
    caches, inputs = [], create_batches(1)[0][0]
    model.register_forward_hook(lambda _, __, output: caches.append(output.past_key_values))
    model(inputs)
    assert Teacher(nn.Sequential(model) if wrapped else model)(inputs).shape == (4, 5, 24)
    assert caches[0] is not None
    assert caches[1] is None


def test_teacher_passes_use_cache_false():
    class Caching(nn.Linear):
        def forward(self, x, use_cache=True):
            self.cached = use_cache
            return super().forward(x)

    teacher = Teacher(Caching(2, 2))
    teacher(torch.ones(1, 2))
    assert teacher.model.cached is False


def test_agreement_and_evaluation_match_reference():
    teacher, data = Teacher(create_teacher_model()), create_batches()
    data[1][1][:3] = -100
    step = create_student_step(teacher, DistillationLoss(learnable=True))
    inputs, targets = (torch.cat(part) for part in zip(*data, strict=True))
    scored = targets != -100
    student_logits, teacher_logits = step.model(inputs).logits[scored], teacher(inputs)[scored]

    agreement = measure_agreement(step, teacher, data)
    probabilities = torch.stack(
        [logits.softmax(-1).flatten() for logits in (student_logits, teacher_logits)]
    )
    losses = [
        F.cross_entropy(logits, targets[scored]).item()
        for logits in (student_logits, teacher_logits)
    ]
    assert agreement == pytest.approx((*losses, probabilities.corrcoef()[0, 1].item()), abs=1e-5)
    assert agreement.student_perplexity == pytest.approx(math.exp(losses[0]))
    assert step.evaluate(data) == pytest.approx(losses[0])
    # The targets are random, so confidence only costs the teacher.
    assert [finding.check for finding in agreement.findings] == ["correlation", "weak_teacher"]


def test_student_converges_to_teacher():
    teacher = Teacher(create_teacher_model())
    data = [(inputs, teacher(inputs).argmax(-1)) for inputs, _ in create_batches(2, rows=32)]
    loss = DistillationLoss(learnable=True)
    step = create_student_step(
        teacher, loss, optimizer=lambda m: torch.optim.Adam(m.parameters(), 0.03)
    )
    assert measure_agreement(step, teacher, data[:1]).correlation < 0.5
    for _ in range(150):
        step(data[0])
    agreement = measure_agreement(step, teacher, data[:1])
    assert agreement.correlation > 0.9
    assert agreement.findings == []
    assert 1 < loss.temperature < 4
    assert loss.temperature != 2


def _gather_full_tensor(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _train_student(student=None, teacher=None, directory=None):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if student else (0, 1)
    frozen, data = Teacher(create_teacher_model(), parallelism=teacher), create_batches(rows=5)
    data[0][1][0, 1:] = -100
    local_batches = [(inputs[rank::ranks], targets[rank::ranks]) for inputs, targets in data]
    source = frozen
    if directory:
        # The second build leaves one rank with nothing to add, and each reads the other's rows.
        others = [(inputs[1 - rank :: 2], None) for inputs, _ in data]
        LogitCache.build(directory, frozen, others[:1] * 3 if rank else others)
        source = LogitCache.build(directory, frozen, others)
    step = create_student_step(source, DistillationLoss(learnable=True), parallelism=student)
    for batch in local_batches:
        step(batch)
    local_numel = sum(getattr(p, "to_local", p.detach)().numel() for p in frozen.model.parameters())
    weights = [_gather_full_tensor(p).detach() for p in step.model.parameters()]
    return (
        weights,
        measure_agreement(step, frozen, local_batches),
        frozen.fingerprint(),
        local_numel,
    )


@pytest.mark.parametrize(
    ("student", "teacher", "cached"),
    [
        (DDPConfig(), DDPConfig(), False),
        (DDPConfig(), FSDP2Config(), False),
        (FSDP2Config(), FSDP2Config(), False),
        (FSDP2Config(), DDPConfig(), True),
        (DDPConfig(), FSDP2Config(), True),
    ],
)
def test_student_and_teacher_use_independent_parallelism(ranks, tmp_path, student, teacher, cached):
    weights, agreement, fingerprint, local_numel = _train_student()
    assert weights[-1] != 0  # the temperature's offset
    for result in ranks.run(2, _train_student, student, teacher, tmp_path if cached else None):
        assert_close(result[0], weights, rtol=0, atol=2e-4 if cached else 1e-6)
        assert result[1] == pytest.approx(agreement, abs=1e-4)
        assert result[2:] == (
            fingerprint,
            local_numel // 2 if isinstance(teacher, FSDP2Config) else local_numel,
        )


def test_doc_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = run_python("distillation.md")
    assert variables["agreement"].correlation > 0.9
    assert len(variables["cache"]) == 128


def test_invalid_usage_is_rejected():
    model, teacher, (batch,) = create_decoder(0), Teacher(create_teacher_model()), create_batches(1)
    with pytest.raises(ValueError, match="shares parameters"):
        Distillation(model, Teacher(model))
    with pytest.raises(TypeError, match=r"Teacher\(model\) freezes"):
        Distillation(create_decoder(0), create_teacher_model())
    with pytest.raises(RuntimeError, match="needs a process group"):
        Teacher(create_teacher_model(), parallelism=FSDP2Config())
    with pytest.raises(ValueError, match="with no teacher"):
        create_student_step(None)(batch)

    model = create_decoder(0)
    objective = Distillation(model, teacher, DistillationLoss(learnable=True)).objective
    step = apply_recipe(model, Recipe(lambda m: torch.optim.SGD(m.parameters())), None, objective)
    with pytest.raises(ValueError, match=r"train `distillation\.model`"):
        step(batch)
