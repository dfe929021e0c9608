"""N steps, a save, a load in another process and M steps equal N + M steps."""

import itertools
import multiprocessing
from pathlib import Path

import pytest
import torch
from torch import nn

from nexus.training import Checkpoints, TrainingState, export_state_dict, load_checkpoint
from tests.support.docs import run_python
from tests.support.training_runs import (
    OPTIMIZERS,
    PRECISIONS,
    SCHEDULES,
    Net,
    ResumableRun,
    resume_and_continue,
    save_and_continue,
    train_uninterrupted,
)

GRID = [
    settings
    for settings in itertools.product(OPTIMIZERS, SCHEDULES, PRECISIONS)
    if settings[::2] != ("torch", "bf16-only")  # whose updates would round away
]
SAMPLE = list(zip(OPTIMIZERS, itertools.cycle(SCHEDULES), itertools.cycle(PRECISIONS)))
FORMAT_1 = Path(__file__).with_name("data") / "two-ranks"


def assert_weights_close(first, second):
    tensors = ({k: torch.tensor(v) for k, v in side.items()} for side in (first, second))
    torch.testing.assert_close(*tensors, atol=2e-5, rtol=0)


@pytest.mark.parametrize("settings", SAMPLE, ids="-".join)
def test_resumed_run_is_bitwise_identical(ranks, tmp_path, settings):
    saved, final = save_and_continue(tmp_path, settings)
    assert saved != final == train_uninterrupted(settings)
    assert ranks.run(1, resume_and_continue, tmp_path, settings) == [(saved, final, [])]


@pytest.mark.parametrize(
    "settings",
    [*((*settings, "fsdp2") for settings in SAMPLE), ("muon", "wsd", "fp16", "ddp")],
    ids="-".join,
)
def test_each_rank_resumes_bitwise(ranks, tmp_path, settings):
    first, second = ranks.run(2, save_and_continue, tmp_path, settings)
    assert first[0]["noise.1.running_mean"] != second[0]["noise.1.running_mean"]
    assert ranks.run(2, resume_and_continue, tmp_path, settings) == [(*first, []), (*second, [])]


@pytest.mark.slow
def test_resume_is_bitwise_for_every_optimizer_schedule_and_precision(ranks, tmp_path):
    context = multiprocessing.get_context("forkserver")  # already started by `ranks`
    cases = [(tmp_path / "-".join(settings), settings) for settings in GRID]
    expected = [(save_and_continue(*case)[0], train_uninterrupted(case[1]), []) for case in cases]
    with context.Pool(1, torch.set_num_threads, [1], maxtasksperchild=1) as pool:
        resumed = pool.starmap(resume_and_continue, cases, chunksize=1)
    assert [s for s, a, b in zip(GRID, resumed, expected, strict=True) if a != b] == []


@pytest.mark.slow
@pytest.mark.parametrize("settings", GRID, ids="-".join)
def test_resume_is_bitwise_for_every_combination_under_fsdp2(ranks, tmp_path, settings):
    saved = ranks.run(2, save_and_continue, tmp_path, (*settings, "fsdp2"))
    assert ranks.run(2, resume_and_continue, tmp_path, (*settings, "fsdp2")) == [
        (*s, []) for s in saved
    ]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_checkpoint_before_first_step_does_not_change_run(tmp_path, optimizer):
    _, final = save_and_continue(tmp_path, [optimizer], at=0, until=3)
    assert (
        final
        == train_uninterrupted([optimizer], until=3)
        == resume_and_continue(tmp_path, [optimizer], until=3)[1]
    )


def run_deterministically(function, *args):
    return function(*args, stochastic=False)


@pytest.mark.parametrize("optimizer", ["torch", "prodigy", "schedule_free", "soap"])
def test_resume_at_another_world_size(ranks, tmp_path, optimizer):
    """From one process to three ranks, which divide no dimension, and from three to two and one."""
    single, sharded = (optimizer,), (optimizer, "cosine", "fp32", "fsdp2")
    saved, final = run_deterministically(save_and_continue, tmp_path / "one", single)
    loaded, continued, (warning,) = ranks.run(
        3, run_deterministically, resume_and_continue, tmp_path / "one", sharded
    )[0]
    assert loaded == saved
    assert "saved by 1 rank(s) and loaded by 3" in warning
    assert "random generators" in warning
    if optimizer != "soap":  # whose eigenbases amplify rounding differences
        assert_weights_close(continued, final)

    saved, final = ranks.run(
        3, run_deterministically, save_and_continue, tmp_path / "three", sharded
    )[0]
    on_two = ranks.run(2, run_deterministically, resume_and_continue, tmp_path / "three", sharded)[
        0
    ]
    for loaded, continued, _ in (
        on_two,
        run_deterministically(resume_and_continue, tmp_path / "three", single),
    ):
        assert loaded == saved
        if optimizer != "soap":
            assert_weights_close(continued, final)


@pytest.mark.parametrize(
    ("optimizer", "parallelism"),
    [("zero++", "by optimizer"), ("zero++", "fsdp2"), ("zero++ schedule_free", "by optimizer")],
)
def test_self_sharding_optimizer_resumes_and_exports(ranks, tmp_path, optimizer, parallelism):
    settings = optimizer, "cosine", "fp32", parallelism
    first, second = ranks.run(2, run_deterministically, save_and_continue, tmp_path, settings)
    assert ranks.run(2, run_deterministically, resume_and_continue, tmp_path, settings) == [
        (*first, []),
        (*second, []),
    ]
    loaded, _, (warning,) = ranks.run(
        3, run_deterministically, resume_and_continue, tmp_path, settings
    )[0]
    assert loaded == first[0]
    assert "saved by 2 rank(s) and loaded by 3" in warning
    exported = {name: v.tolist() for name, v in export_state_dict(*tmp_path.iterdir()).items()}
    assert (exported == loaded) == (optimizer == "zero++")


def load_and_save(source, target, settings):
    run = ResumableRun(*settings, seed=1, stochastic=False)
    load_checkpoint(run.state, Checkpoints(source, run.state).latest)
    Checkpoints(target, run.state).save()


@pytest.mark.parametrize("optimizer", ["sophia", "soap", "muon"])
def test_resharding_preserves_optimizer_state_bitwise(ranks, tmp_path, optimizer):
    saved, final = run_deterministically(save_and_continue, tmp_path / "a", [optimizer])
    ranks.run(
        3, load_and_save, tmp_path / "a", tmp_path / "b", (optimizer, "cosine", "fp32", "fsdp2")
    )
    assert run_deterministically(resume_and_continue, tmp_path / "b", [optimizer])[:2] == (
        saved,
        final,
    )


@pytest.mark.parametrize("parallelism", ["ddp", "fsdp2"])
def test_export_equals_state_dict_of_unwrapped_model(ranks, tmp_path, parallelism):
    (saved, _), _ = ranks.run(2, save_and_continue, tmp_path, ("adamw", "wsd", "fp32", parallelism))
    exported = export_state_dict(*tmp_path.iterdir())
    assert {type(value) for value in exported.values()} == {torch.Tensor}
    assert {name: value.tolist() for name, value in exported.items()} == saved
    Net().load_state_dict(exported)


@pytest.mark.parametrize("evaluating", [False, True])
def test_schedule_free_exports_its_average_and_resumes_from_either_mode(tmp_path, evaluating):
    run = ResumableRun("schedule_free").train(4)
    if evaluating:
        run.step.optimizer.eval()
    path = Checkpoints(tmp_path, run.state).save()
    run.step.optimizer.eval()
    assert {
        name: value.tolist() for name, value in export_state_dict(path).items()
    } == run.get_weights()

    expected = train_uninterrupted(["schedule_free"])
    resumed = ResumableRun("schedule_free", seed=1)
    load_checkpoint(resumed.state, path)
    assert resumed.train(9).get_weights() == expected


def run_custom_loop(directory, seed, until):
    """Train with compiled names, channels last, an external parameter, an EMA and a generator."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten()).to(memory_format=torch.channels_last)
    temperature = nn.Parameter(torch.rand(()))
    groups = [{"params": model.parameters()}, {"params": [temperature], "lr": 0.1}]
    optimizer = torch.optim.AdamW(groups, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.1], total_steps=8)
    average, generator = torch.optim.swa_utils.AveragedModel(model), torch.Generator()
    generator.manual_seed(seed)
    wrapped = torch.compile(model) if seed else model
    state = TrainingState(wrapped, optimizer, scheduler=schedule, ema=average, noise=generator)
    checkpoints = Checkpoints(directory, state)
    checkpoints.resume()
    for _ in state.steps(until):
        (model(torch.randn(4, 2, 3, 3, generator=generator)) * temperature).std().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        average.update_parameters(model)
    checkpoints.save()
    return [p.tolist() for p in (*model.parameters(), *average.parameters(), temperature)]


def test_custom_loop_resumes_bitwise(tmp_path):
    run_custom_loop(tmp_path / "interrupted", seed=0, until=3)
    assert run_custom_loop(tmp_path / "interrupted", 1, until=7) == run_custom_loop(
        tmp_path / "uninterrupted", 0, until=7
    )


class TensorState:
    def __init__(self, value):
        self.value = torch.tensor(value)

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def save_or_resume_per_rank_state(directory, should_save):
    rank = torch.distributed.get_rank() if should_save else -1
    model, errors, data = nn.Linear(1, 1), TensorState(10 + rank), TensorState(rank)
    model.rank_state_dict, model.load_rank_state_dict = errors.state_dict, errors.load_state_dict
    checkpoints = Checkpoints(directory, TrainingState(model, data=data))
    checkpoints.save() if should_save else checkpoints.resume()
    return errors.value.item(), data.value.item()


def test_per_rank_state_is_restored_only_to_its_rank(ranks, tmp_path):
    ranks.run(2, save_or_resume_per_rank_state, tmp_path, True)
    assert ranks.run(2, save_or_resume_per_rank_state, tmp_path, False) == [(10, 0), (11, 1)]
    with pytest.raises(RuntimeError, match="its data differs between the 2 ranks"):
        save_or_resume_per_rank_state(tmp_path, False)


def create_stored_run():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5, weight_decay=0)
    schedule = SCHEDULES["wsd"](optimizer)
    return model, optimizer, TrainingState(model, optimizer, scheduler=schedule)


def test_stored_two_rank_checkpoint_of_version_1_loads():
    """Written by 2 ranks under FSDP2, after 3 steps with gradients of 1. Never rewrite it."""
    model, optimizer, state = create_stored_run()
    with pytest.warns(UserWarning, match="saved by 2"):
        load_checkpoint(state, FORMAT_1)
    assert (state.step, state.best, optimizer.param_groups[0]["lr"]) == (3, 0.25, 0.5)
    # The weights began as 0 to 5, and Adam moved each by the sum of three learning rates.
    torch.testing.assert_close(model[0].weight.flatten(), torch.arange(6) - (0 + 0.25 + 0.5))
    moments = optimizer.state[model[0].weight]
    torch.testing.assert_close(moments["exp_avg"], torch.full((3, 2), 1 - 0.9**3))
    assert moments["step"] == 3
    assert export_state_dict(FORMAT_1)["1.running_var"].tolist() == [1, 1, 1]


@pytest.mark.gpu
def test_dropout_and_the_scaler_resume_on_a_gpu(tmp_path):
    def run(seed, directory, until):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout()).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        scaler = torch.amp.GradScaler("cuda", growth_interval=2)
        state = TrainingState(model, optimizer, scaler=scaler)
        checkpoints = Checkpoints(tmp_path / directory, state)
        checkpoints.resume()
        for _ in state.steps(until):
            scaler.scale(model(torch.randn(4, 8, device="cuda")).std()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        checkpoints.save()
        return model[0].weight.tolist(), scaler.get_scale()

    run(0, "interrupted", 3)
    assert run(1, "interrupted", 6) == run(0, "uninterrupted", 6)


@pytest.mark.parametrize("page", ["checkpoints", "health"])
def test_doc_examples_run_in_order(tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    assert run_python(f"{page}.md")["state"].step >= 60
