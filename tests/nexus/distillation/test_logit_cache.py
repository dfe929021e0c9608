import errno
import multiprocessing
import os
import pickle
import signal
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, default_collate

from nexus.training.distillation import LogitCache, LogitCacheError, Teacher
from nexus.training.distillation import cache_shards as shards
from nexus.training.distillation.logit_cache import LogitEncoding
from nexus.training.losses import DistillationLoss
from nexus.training.mixed_precision import PrecisionConfig
from tests.nexus.distillation.models import (
    create_batches,
    create_student_step,
    create_teacher_model,
)
from tests.support.distillation_references import (
    compute_loss_and_gradient,
    compute_reference_loss,
    create_logits,
)


@pytest.fixture
def teacher():
    return Teacher(create_teacher_model())


def assert_matches_teacher(cache, teacher, data):
    for inputs, _ in data:
        expected = teacher(inputs).log_softmax(-1)
        assert_close(cache(inputs).float().log_softmax(-1), expected, rtol=1e-3, atol=1e-3)


def count_calls(teacher):
    calls = []
    teacher.model.register_forward_hook(lambda *_: calls.append(1))
    return calls


@given(
    shape=st.lists(st.integers(1, 3), min_size=1, max_size=3),
    classes=st.sampled_from([5, 33, 70_000]),
    top_k=st.sampled_from([None, 1, 3, 4]),
    offset=st.sampled_from([0, 1e3]),
)
def test_cached_logits_give_loss_and_gradient_of_online_ones(shape, classes, top_k, offset):
    shape = shape if classes < 100 else [1]
    student, teacher = (
        create_logits(*shape, classes),
        create_logits(*shape, classes, seed=1) + offset,
    )
    teacher[..., -1] = teacher.amax(-1) + 1  # an index that needs all of its bits
    encoding = LogitEncoding(classes, top_k, top_k and 2.0)
    stored = encoding.encode(teacher)
    assert stored.shape == (*shape, encoding.token_bytes)
    actual = compute_loss_and_gradient(DistillationLoss(), student, encoding.decode(stored))
    expected = compute_loss_and_gradient(compute_reference_loss, student, teacher, top_k=top_k)
    assert_close(actual, expected, rtol=2e-3, atol=1e-3)


def test_any_order_and_length_is_read_without_teacher(tmp_path, teacher):
    data = create_batches() + create_batches(length=3)
    LogitCache.build(tmp_path, teacher, data + data)
    cache = pickle.loads(pickle.dumps(LogitCache(tmp_path, teacher.fingerprint())))
    assert len(cache) == 24
    mixed = torch.stack([data[2][0][3], data[0][0][1], data[2][0][3]])
    assert_matches_teacher(cache, teacher, [*data, (mixed, None)])


@pytest.mark.parametrize("top_k", [None, 23])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_training_on_cache_equals_training_on_teacher(tmp_path, top_k, device):
    data = [(inputs.to(device), targets.to(device)) for inputs, targets in create_batches()]
    teacher = Teacher(create_teacher_model(), device=device)
    cache = LogitCache.build(tmp_path, teacher, data, top_k=top_k)
    steps = [create_student_step(source, device=device) for source in (teacher, cache, None)]
    for batch in data:
        steps[0](batch)
    calls = count_calls(teacher)
    for batch in data:
        steps[1](batch)
        steps[2](cache.attach(batch))
    assert not calls
    for step in steps[1:]:
        assert_close(step.model.state_dict(), steps[0].model.state_dict(), rtol=0, atol=2e-4)


def test_data_loader_workers_read_cache(tmp_path, teacher):
    ((inputs, targets),) = data = create_batches(1)
    cache = LogitCache.build(tmp_path, teacher, data, top_k=3)
    loader = DataLoader(
        list(zip(inputs, targets, strict=True)),
        batch_size=4,
        num_workers=1,
        collate_fn=lambda rows: cache.attach(default_collate(rows)),
        multiprocessing_context="fork",
    )
    ((_, _, teacher_logits),) = loader
    assert torch.equal(teacher_logits.indices, teacher(inputs).topk(3).indices)


def _change_weight(model):
    model.blocks[0].mlp.up.weight.data[0, 0] += 1e-6
    return Teacher(model)


def _add_buffer(model):
    model.register_buffer("angles", torch.ones(2), persistent=False)
    return Teacher(model)


@pytest.mark.parametrize(
    "changed",
    [_change_weight, _add_buffer, lambda model: Teacher(model, precision=PrecisionConfig("bf16"))],
)
def test_different_teacher_is_rejected(tmp_path, teacher, changed):
    LogitCache.build(tmp_path, teacher, create_batches())
    files = sorted(tmp_path.iterdir())
    with pytest.raises(LogitCacheError, match="different teacher"):
        LogitCache(tmp_path, changed(create_teacher_model()))
    with pytest.raises(LogitCacheError, match="different teacher"):
        LogitCache.build(tmp_path, changed(create_teacher_model()), create_batches(seed=1))
    assert sorted(tmp_path.iterdir()) == files


@pytest.mark.parametrize("top_k", [None, 3])
def test_same_weights_with_different_code_are_rejected(tmp_path, teacher, top_k):
    LogitCache.build(tmp_path, teacher, create_batches(), top_k=top_k)
    assert len(LogitCache(tmp_path, teacher)) == 12
    teacher.model.register_forward_hook(lambda _, __, output: 3 * (output / 3).tanh())
    with pytest.raises(LogitCacheError, match="different code or settings"):
        LogitCache(tmp_path, teacher)
    with pytest.raises(LogitCacheError, match="different code or settings"):
        LogitCache.build(tmp_path, teacher, create_batches(seed=1), top_k=top_k)


def test_changed_data_is_cache_miss(tmp_path, teacher):
    cache = LogitCache.build(tmp_path, teacher, create_batches())
    inputs = create_batches()[0][0].clone()
    inputs[2, 0] = (inputs[2, 0] + 1) % 24
    with pytest.raises(LogitCacheError, match="1 of this batch's 4 examples"):
        cache(inputs)
    LogitCache.build(tmp_path, teacher, [(inputs, None)])
    assert_matches_teacher(cache, teacher, [(inputs, None)])


def test_every_keyword_input_is_part_of_key(tmp_path):
    class Masked(nn.Linear):
        def forward(self, x, mask):
            return super().forward(x * mask)

    teacher, x, ones = Teacher(Masked(3, 4)), torch.randn(2, 3), torch.ones(2, 3, dtype=torch.bool)
    LogitCache.build(tmp_path, teacher, [({"x": x, "mask": ones}, None)])
    cache = LogitCache(tmp_path, teacher)
    assert_matches_teacher(cache, teacher, [({"mask": ones, "x": x}, None)])
    with pytest.raises(LogitCacheError, match="data has changed"):
        cache({"x": x, "mask": ~ones})


def test_different_encoding_is_rejected(tmp_path, teacher):
    cache = LogitCache.build(tmp_path, teacher, create_batches(), top_k=3)
    for options in ({}, {"top_k": 4}, {"top_k": 3, "temperature": 1.0}):
        with pytest.raises(LogitCacheError, match="a separate directory for each"):
            LogitCache.build(tmp_path, teacher, create_batches(), **options)
    with pytest.raises(ValueError, match="stored for temperature 2, and the loss has 4"):
        create_student_step(cache, DistillationLoss(4.0))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: b"", "truncated"),
        (lambda content: content[:-1], "truncated"),
        (lambda content: content[7:], "truncated"),
        (lambda content: pickle.dumps(print), "not a logit cache file"),
        (lambda content: content.replace(b'"format": 1', b'"format": 2'), "has format 2"),
    ],
)
def test_corrupt_shard_is_reported_by_name(tmp_path, teacher, corrupt, message):
    LogitCache.build(tmp_path, teacher, create_batches())
    (file,) = tmp_path.iterdir()
    file.write_bytes(corrupt(file.read_bytes()))
    with pytest.raises(LogitCacheError, match=f"{file.name}.*{message}"):
        LogitCache(tmp_path, teacher)


def test_missing_directory_is_reported(tmp_path, teacher):
    with pytest.raises(LogitCacheError, match="holds no logits"):
        LogitCache(tmp_path / "typo", teacher)


def _build_cache(directory, data, killed_at=None, start=None):
    def stream():
        for index, batch in enumerate(data):
            if index == killed_at:
                os.kill(os.getpid(), signal.SIGKILL)
            if start is not None and index == 0:
                start.wait(60)
            yield batch

    with patch.object(shards, "SHARD_BYTES", 1500):  # two batches a file
        LogitCache.build(directory, Teacher(create_teacher_model()), stream())


def _build_in_processes(*calls):
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=_build_cache, args=call) for call in calls]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_killed_build_resumes(tmp_path, teacher):
    data = create_batches(8)
    assert _build_in_processes((tmp_path, data, 5)) == [-signal.SIGKILL]
    assert len(LogitCache(tmp_path, teacher)) == 16
    (partial,) = tmp_path.glob("*.partial")
    os.utime(partial, (0, 0))
    calls = count_calls(teacher)
    cache = LogitCache.build(tmp_path, teacher, data)
    assert len(calls) == 1 + 4
    assert not partial.exists()
    assert_matches_teacher(cache, teacher, data)


def test_concurrent_builds_share_directory(tmp_path, teacher):
    data, start = create_batches(8), multiprocessing.get_context("fork").Barrier(3)
    calls = [(tmp_path, part, None, start) for part in (data[:6], data[:6], data[:2:-1])]
    assert _build_in_processes(*calls) == [0, 0, 0]
    with patch.object(shards, "MAX_OPEN_MAPS", 2):
        assert_matches_teacher(LogitCache(tmp_path, teacher), teacher, data)
    assert not list(tmp_path.glob("*.partial"))


def test_full_disk_keeps_existing_shards_and_leaves_no_partial_file(tmp_path, teacher):
    LogitCache.build(tmp_path, teacher, create_batches())
    full = OSError(errno.ENOSPC, "No space left on device")
    with patch("os.fsync", side_effect=full), pytest.raises(OSError, match="No space"):
        LogitCache.build(tmp_path, teacher, create_batches(seed=1))
    assert len(list(tmp_path.iterdir())) == 1
    assert_matches_teacher(LogitCache(tmp_path, teacher), teacher, create_batches())
