"""Saves that are killed or run out of disk space, and loads of invalid checkpoints."""

import json
import math
import multiprocessing
import os
import pickle
import random
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from nexus.training import (
    CheckpointError,
    Checkpoints,
    TrainingState,
    export_state_dict,
    load_checkpoint,
)
from nexus.training.checkpoint.serialization import decode_tree, encode_tree
from nexus.training.distributed import wrap_model_fsdp2
from tests.support.training_runs import ResumableRun, train_uninterrupted


class StatefulValue:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return self.value

    def load_state_dict(self, value):
        self.value = value


def create_model():
    return nn.Sequential(*(nn.Linear(128, 128) for _ in range(4)))


def save_forever(directory, rank, world_size, store, pipe):
    """Every weight equals the step, so a mixture of two saves would show."""
    torch.set_num_threads(1)
    model = create_model()
    if world_size > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=world_size)
        wrap_model_fsdp2(model)
    state = TrainingState(model)
    checkpoints = Checkpoints(directory, state, keep=1)
    checkpoints.resume()
    for step in state.steps(10**9):
        for parameter in model.parameters():
            parameter.detach().fill_(step)
        checkpoints.save()
        pipe.send(step)


def kill_while_saving(directory, world_size, kills):
    """Return how many kills interrupted a save, which leaves a temporary directory."""
    context, delays, interrupted_count = (
        multiprocessing.get_context("forkserver"),
        random.Random(0),
        0,
    )
    for kill in range(kills):
        receiver, sender = context.Pipe()
        arguments = world_size, directory.with_name(f"store-{kill}"), sender
        savers = [
            context.Process(target=save_forever, args=(directory, rank, *arguments))
            for rank in range(world_size)
        ]
        try:
            for saver in savers:
                saver.start()
            assert receiver.poll(120)
            time.sleep(delays.uniform(0, 0.05))
        finally:
            for saver in delays.sample(savers, world_size):
                saver.kill()
                saver.join()
        confirmed = receiver.recv()
        while receiver.poll():
            confirmed = max(confirmed, receiver.recv())

        interrupted_count += len(temporary_paths := list(directory.glob(".*")))
        assert len(temporary_paths) <= 1  # the next save removes it
        model = create_model()
        state = TrainingState(model)
        assert Checkpoints(directory, state).resume()
        assert confirmed <= state.step <= confirmed + 1
        assert all((parameter == state.step).all() for parameter in model.parameters())
    return interrupted_count


@pytest.mark.filterwarnings("ignore:.*saved by")
@pytest.mark.parametrize(
    ("world_size", "kills"),
    [
        (1, 6),
        (2, 1),
        *(pytest.param(*case, marks=pytest.mark.faults) for case in [(1, 100), (2, 25)]),
    ],
)
def test_killed_save_leaves_loadable_checkpoint(ranks, tmp_path, world_size, kills):
    interrupted_count = kill_while_saving(tmp_path / "run", world_size, kills)
    print(f"{interrupted_count} of {kills} kills interrupted a save")
    assert interrupted_count >= kills // 10


def save_over_file_size_limit(directory, limited_rank):
    """A limit on file sizes fails a write as a full disk does."""
    run = ResumableRun(parallelism="fsdp2").train(1)
    checkpoints = Checkpoints(directory, run.state, keep=1)
    first = checkpoints.save(metric=2.0)
    run.train(2)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == limited_rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        with pytest.raises(CheckpointError) as error:
            checkpoints.save(metric=1.0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    dist.barrier()
    assert list(directory.iterdir()) == [first]
    assert run.state.best == 2.0
    assert checkpoints.resume()
    assert run.state.step == 1
    checkpoints.save()
    return str(error.value)


@pytest.mark.parametrize("limited_rank", [0, 1])
def test_write_failure_on_one_rank_raises_same_error_on_all(ranks, tmp_path, limited_rank):
    message = f"cannot save step 2 in {tmp_path}: File too large."
    assert ranks.run(2, save_over_file_size_limit, tmp_path, limited_rank) == [message] * 2


FILL_DISK_SCRIPT = """
import sys, torch
from nexus.training import CheckpointError, Checkpoints, TrainingState
state = TrainingState(torch.nn.Linear(256, 256))
checkpoints = Checkpoints(sys.argv[1], state, keep=9)
try:
    for _ in state.steps(9):
        checkpoints.save()
except CheckpointError as error:
    print(error, checkpoints.resume(), state.step, len(list(checkpoints.directory.iterdir())))
"""


@pytest.mark.faults
def test_full_disk_fails_save_and_keeps_earlier_checkpoints(tmp_path):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    script = 'mount -t tmpfs -o size=1m tmpfs "$1" && "$2" -c "$3" "$1"'
    command = [*unshare, "sh", "-c", script, "sh", tmp_path, sys.executable, FILL_DISK_SCRIPT]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert output == f"cannot save step 4 in {tmp_path}: No space left on device. True 3 3\n"


@pytest.mark.parametrize(("higher_is_better", "best"), [(False, 2), (True, 4)])
def test_latest_and_best_checkpoints_are_retained(tmp_path, higher_is_better, best):
    (tmp_path / "notes.txt").write_text("mine")
    for metric in [3.0, torch.tensor(1.0), math.nan, 4.0, None, 2.0, 3.0]:
        state = TrainingState(nn.Linear(1, 1))  # the best metric outlives the process
        checkpoints = Checkpoints(tmp_path, state, keep=2, higher_is_better=higher_is_better)
        checkpoints.resume()
        state.step += 1
        checkpoints.save(metric)
    names = [f"{best:06}-step-{best}-best", "000006-step-6", "000007-step-7", "notes.txt"]
    assert sorted(path.name for path in tmp_path.iterdir()) == names
    assert checkpoints.best.name == names[0]


def test_loading_older_checkpoint_keeps_best(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    checkpoints = Checkpoints("~/run", TrainingState(nn.Linear(1, 1)), keep=2)
    older, best = checkpoints.save(3.0), checkpoints.save(1.0)
    checkpoints.load(f"~/run/{older.name}")
    for metric in (2.0, 2.5, 2.5):
        checkpoints.save(metric)
    assert (checkpoints.best, checkpoints.state.best) == (best, 1.0)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_diverged_run_keeps_last_finite_checkpoint(tmp_path, value):
    state = TrainingState(model := nn.Linear(2, 2))
    checkpoints = Checkpoints(tmp_path, state, keep=2)
    *_, expected = (checkpoints.save() for _ in state.steps(3))
    for _ in range(4):
        checkpoints = Checkpoints(tmp_path, state, keep=2)  # as after a restart
        checkpoints.resume()
        model.weight.data[1, 0] = value
        with pytest.warns(UserWarning, match="diverged.*in weight"):
            checkpoints.save(metric=0.0)
    assert len(checkpoints.paths()) == 3
    assert checkpoints.paths()[0] == checkpoints.last_finite == expected
    assert checkpoints.best is None


def test_exploding_loss_keeps_lowest_loss_checkpoint(tmp_path):
    run = ResumableRun(schedule="constant", stochastic=False).train(20)
    checkpoints = Checkpoints(tmp_path, run.state, keep=1)
    expected = checkpoints.save()
    run.step.optimizer.param_groups[0]["lr"] = 3.0
    for step in (23, 26, 29):
        run.train(step)
        checkpoints.save()
    assert checkpoints.paths() == [expected, checkpoints.last_finite]
    assert Checkpoints(tmp_path, run.state).best == expected


@pytest.mark.parametrize("kind", [float, partial(torch.tensor, requires_grad=True)])
def test_state_loss_accepts_float_or_tensor(tmp_path, kind):
    checkpoints = Checkpoints(tmp_path, state := TrainingState(nn.Linear(1, 1)), keep=1)
    saved = []
    for loss in (2.0, 1.0, 3.0):
        state.loss = kind(loss)
        saved.append(checkpoints.save())
    assert (checkpoints.paths(), checkpoints.best) == (saved[1:], saved[1])


def test_latest_is_last_saved_even_with_lower_step(tmp_path):
    checkpoints = Checkpoints(tmp_path, state := TrainingState(nn.Linear(1, 1)), keep=1)
    for state.step in (10, 10, 7):
        checkpoints.save()
    assert [path.name for path in tmp_path.iterdir()] == ["000003-step-7"]


def test_new_run_does_not_delete_checkpoints_of_earlier_run(tmp_path):
    old = Checkpoints(tmp_path, TrainingState(nn.Linear(1, 1))).save()
    with pytest.raises(CheckpointError, match=r"holds 000001-step-0.*Call resume"):
        Checkpoints(tmp_path, TrainingState(nn.Linear(1, 1)), keep=1).save()
    assert list(tmp_path.iterdir()) == [old]


class CodeExecutingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def edit_file(path, change):
    path.write_bytes(change(path.read_bytes()))


def flip_bit(content, offset):
    return content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]


def replace_with(path, write):
    shutil.rmtree(path)
    write(path)


def write_malicious_dcp_checkpoint(path):
    replace_with(path, lambda path: dcp.save({"x": torch.ones(1)}, checkpoint_id=path))
    (path / ".metadata").write_bytes(pickle.dumps(CodeExecutingPickle(path.with_name("ran"))))


DATA, MANIFEST = "rank-0.bin", "manifest.json"
CORRUPTIONS = {
    "rank-0.bin is truncated": lambda p: edit_file(p / DATA, lambda b: b[:-1]),
    "rank-0.bin is corrupt: the checksum of model/": lambda p: edit_file(
        p / DATA, lambda b: flip_bit(b, 20)
    ),
    "rank-0.bin is missing": lambda p: (p / DATA).unlink(),
    "manifest.json is truncated": lambda p: edit_file(p / MANIFEST, lambda b: b[: len(b) // 2]),
    "manifest.json is corrupt": lambda p: edit_file(
        p / MANIFEST, lambda b: b.replace(b"0.999", b"0.998")
    ),
    "has format version 2, and this release reads up to 1": lambda p: edit_file(
        p / MANIFEST, lambda b: b.replace(b'"version":1', b'"version":2')
    ),
    "written by another program": lambda p: (p / MANIFEST).write_text("[]"),
    "truncated or corrupt": lambda p: edit_file(
        p / MANIFEST, lambda _: pickle.dumps(CodeExecutingPickle(p.with_name("ran")))
    ),
    "not a Nexus checkpoint": write_malicious_dcp_checkpoint,
    "which is a directory": lambda p: replace_with(p, lambda p: torch.save({}, p)),
    "does not exist": shutil.rmtree,
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("cause", CORRUPTIONS)
def test_corrupt_or_foreign_checkpoint_is_rejected_without_changing_state(tmp_path, cause):
    path = Checkpoints(tmp_path, ResumableRun(seed=1).train(1).state).save()
    CORRUPTIONS[cause](path)
    expected, run = train_uninterrupted([], until=4), ResumableRun().train(2)
    with pytest.raises(CheckpointError, match=f"cannot load {path}: .*{cause}"):
        load_checkpoint(run.state, path)
    assert run.train(4).get_weights() == expected
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"width": 6}, r"different model: embedding.weight has shape \(11, 6\) in the"),
        ({"stochastic": False}, "different model: its model lacks noise.1.running_mean"),
        ({"optimizer": "lion"}, "its optimizer is of type Lion, but this run's is of type AdamW"),
        ({"schedule": "wsd"}, "its scheduler is of type WSDScheduler"),
        ({"schedule": "constant"}, "it has no scheduler, only model, optimizer, data"),
    ],
)
def test_mismatched_checkpoint_is_rejected_without_changing_state(tmp_path, other, cause):
    path = Checkpoints(tmp_path, ResumableRun(**other).train(1).state).save()
    expected, run = train_uninterrupted([], until=4), ResumableRun().train(2)
    with pytest.raises(CheckpointError, match=cause):
        load_checkpoint(run.state, path)
    assert run.train(4).get_weights() == expected


def test_checkpoint_with_unexpected_keys_is_rejected(tmp_path):
    path = Checkpoints(tmp_path, ResumableRun().state).save()
    with pytest.raises(CheckpointError, match=r"also has noise\.1\.running_mean"):
        load_checkpoint(ResumableRun(stochastic=False).state, path)


class RejectingValue(StatefulValue):
    def load_state_dict(self, value):
        if value == "bad":
            raise KeyError("epoch")


def load_with_failure_on_one_rank(directory):
    settings = "soap", "wsd", "fp32", "fsdp2"
    saver = ResumableRun(*settings, seed=1).train(1)
    saver.state.add("last", StatefulValue("bad" if dist.get_rank() else "good"))
    path = Checkpoints(directory, saver.state).save()
    expected, run = train_uninterrupted(settings, until=4), ResumableRun(*settings).train(2)
    run.state.add("last", RejectingValue())
    with pytest.raises(CheckpointError, match="because of its last: 'epoch'"):
        load_checkpoint(run.state, path)
    assert run.train(4).get_weights() == expected


def test_load_failure_on_one_rank_restores_state_on_all(ranks, tmp_path):
    ranks.run(2, load_with_failure_on_one_rank, tmp_path)


def test_export_reports_truncated_file(tmp_path):
    path = Checkpoints(tmp_path, ResumableRun().state).save()
    edit_file(path / DATA, lambda content: content[:10])
    with pytest.raises(CheckpointError, match=r"cannot export .* is truncated"):
        export_state_dict(path)


def test_unserializable_state_is_reported_by_name(tmp_path):
    with pytest.raises(TypeError, match="data is a list, which has no state_dict"):
        TrainingState(nn.Linear(1, 1), data=[])
    state = TrainingState(nn.Linear(1, 1), extra=StatefulValue({"files": [tmp_path]}))
    with pytest.raises(CheckpointError, match="extra/state/files/0 is a PosixPath"):
        Checkpoints(tmp_path, state).save()
    assert not list(tmp_path.iterdir())


def test_tensors_of_every_layout_and_dtype_round_trip_bitwise(tmp_path):
    matrix = torch.arange(6.0).view(2, 3)
    dtypes = torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex64, torch.int64
    views = [matrix.T, matrix[:, 1], matrix[1], matrix[:0], matrix.sum(), matrix[:1].expand(4, 3)]
    tensors = dict(enumerate([*views, *map(matrix.to, dtypes)])) | {"1": -matrix}
    path = Checkpoints(tmp_path, TrainingState(nn.ReLU(), extra=StatefulValue(tensors))).save()
    load_checkpoint(TrainingState(nn.ReLU(), extra=(loaded := StatefulValue())), path)
    torch.testing.assert_close(loaded.value, tensors, rtol=0, atol=0)


keys = st.integers() | st.text() | st.tuples(st.integers())
values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.binary() | keys | st.just(torch.bfloat16),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.dictionaries(keys | st.just("tensor"), inner, max_size=3),
        st.lists(st.integers(), max_size=3).map(Counter),
        st.sets(keys, max_size=1),
    ),
    max_leaves=8,
)


@given(values)
def test_non_tensor_values_round_trip_through_strict_json(value):
    text = json.dumps(encode_tree(value, None), allow_nan=False)
    assert repr(decode_tree(json.loads(text), None)) == repr(value)
