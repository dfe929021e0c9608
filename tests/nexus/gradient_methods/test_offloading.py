"""Offloading: its ordering on a simulated stream, and its real streams under `pytest -m gpu`."""

import copy
import weakref
from collections import deque
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from nexus.training import ActivationOffloader, Recipe, apply_recipe
from nexus.training.gradient_methods.copy_stream import CopyStream
from tests.support.checkpointing import (
    POLICIES,
    BlockStack,
    RandomInPlaceBlock,
    assert_bitwise_equal,
    build_decoder,
    copy_with_checkpointing,
    generate_tokens,
    measure_retained_bytes,
    run_passes,
)
from tests.support.side_effects import EFFECTS, SideEffectLayer, X, build_stack

POISON_BYTE = 255  # a float made of these bytes is NaN


class LateStream:
    """Simulates a stream that runs each copy as late as CUDA may. Freed memory reads as NaN."""

    def __init__(self):
        self.log = []
        self._host = set()
        self._queue = deque()
        self._started = self._finished = 0

    def allocate_host(self, size):
        buffer = torch.full((size,), POISON_BYTE, dtype=torch.uint8)
        self._host.add(buffer.untyped_storage())
        return buffer

    def copy(self, target, source):
        is_offload = target.untyped_storage() in self._host
        if not is_offload:
            target.fill_(POISON_BYTE)
        self.log.append("out" if is_offload else "in")
        self._queue.append(
            (len(target), *(weakref.ref(t.untyped_storage()) for t in (target, source)))
        )
        self._started += 1
        return self._started

    def wait(self, handle):
        while self._finished < handle:
            self._finished += 1
            size, target, source = self._queue.popleft()
            assert target() is not None, "a copy landed in freed memory"
            destination = torch.empty(0, dtype=torch.uint8).set_(target())[:size]
            destination[:] = (
                destination.new_empty(0).set_(source())[:size]
                if source() is not None
                else POISON_BYTE
            )

    def record_usage(self, tensor):
        self.log.append("use")


class SimulatedOffloader(ActivationOffloader):
    def __init__(self, offload_threshold_mb=0, **options):
        super().__init__(offload_threshold_mb=offload_threshold_mb, **options)
        self.stream = LateStream()

    def create_copy_stream(self, device):
        return self.stream


def wrap_with_offloading(model, offloader):
    forward = model.forward

    def offloaded(x):
        with offloader.offload_context():
            return forward(x)

    model.forward = offloaded
    return model


@settings(max_examples=16)
@given(
    st.sampled_from(list(POLICIES)), st.integers(0, 6), st.sampled_from([0, 0.002]), st.booleans()
)
def test_late_copies_give_bitwise_equal_results(policy, window, threshold, is_random):
    torch.manual_seed(0)
    baseline = (
        BlockStack(RandomInPlaceBlock(16) for _ in range(3))
        if is_random
        else build_decoder(layers=3)
    )
    x = torch.randn(64, 16) if is_random else generate_tokens()
    offloader = SimulatedOffloader(threshold, window=window)
    model = wrap_with_offloading(copy_with_checkpointing(baseline, POLICIES[policy]), offloader)
    assert_bitwise_equal(run_passes(model, x), run_passes(baseline, x))
    assert offloader.offloaded_bytes > 0


@pytest.mark.parametrize("policy", ["none", "all", "heavy_ops"])
def test_most_retained_bytes_are_offloaded(policy):
    model, offloader = (
        copy_with_checkpointing(build_decoder(layers=12), POLICIES[policy]),
        SimulatedOffloader(0.002),
    )
    before = measure_retained_bytes(model, generate_tokens())
    after = (
        measure_retained_bytes(wrap_with_offloading(model, offloader), generate_tokens())
        - offloader.pinned_bytes
    )
    assert 0 < after < (0.5 if policy == "all" else 0.15) * before
    assert before - after <= offloader.offloaded_bytes <= before


def test_parameters_and_small_tensors_stay_and_shared_storage_moves_once():
    layer, x = nn.Linear(512, 512), torch.randn(512, 512, requires_grad=True)
    offloader = SimulatedOffloader(offload_threshold_mb=1)
    with offloader.offload_context(layer):
        first, second = layer(x).chunk(2)
        loss = (first * second.flip(0)).sum() + (first.t() @ second).sum()
        loss = loss + (x @ layer.weight.detach()).sum()
    assert offloader.stream.log == ["out", "out"]  # x and the layer's output
    assert offloader.offloaded_bytes == 2 * 2**20


def test_batch_view_does_not_offload_its_dataset():
    dataset, offloader = torch.randn(64, 8), SimulatedOffloader()
    with offloader.offload_context():
        nn.Linear(8, 16)(dataset[:4])[:, 0].sin()
    # An activation is offloaded even if only a slice is saved.
    assert offloader.offloaded_bytes == 4 * 16 * 4


def test_the_hooks_are_not_compiled():
    offloader, traced = SimulatedOffloader(window=0), []
    offloader.create_copy_stream = lambda _: (
        traced.append(torch.compiler.is_compiling()) or LateStream()
    )
    eager_sine = torch.compiler.disable(lambda x: x.sin(), recursive=False)
    with offloader.offload_context():
        torch.compile(lambda x: eager_sine(x), backend="eager")(torch.ones(8, requires_grad=True))
    assert traced == [False]


def run_sine_chain(offloader, length=8):
    x = y = torch.randn(64, requires_grad=True)
    with offloader.offload_context():
        for _ in range(length):
            y = (y + 1).sin()
    return x, y


def test_prefetch_runs_one_window_ahead_and_pinned_buffers_are_reused():
    offloader = SimulatedOffloader(window=2)
    run_sine_chain(offloader)[1].sum().backward()
    # The last two stay on the device. The others are prefetched two reads before their use.
    assert offloader.stream.log == 8 * ["out"] + 2 * ["in"] + 4 * ["use", "in"] + 2 * ["use"]
    for _ in range(3):
        run_sine_chain(offloader)[1].sum().backward()
    assert offloader.pinned_bytes == 8 * 64 * 4


@pytest.mark.filterwarnings("error")
def test_graph_can_be_freed_during_a_prefetch():
    offloader = SimulatedOffloader(window=2)
    _, y = run_sine_chain(offloader)
    y.grad_fn._saved_self  # noqa: B018
    y.grad_fn.next_functions[0][0].next_functions[0][0]._saved_self  # noqa: B018
    assert "in" in offloader.stream.log
    del y
    x, y = run_sine_chain(offloader)
    assert torch.autograd.grad(y.sum(), x)[0].isfinite().all()


def test_storage_mutated_between_saves_is_offloaded_again():
    """A GRU cell activates slices of one tensor in place, each with its own version counter."""
    cell, x = nn.GRUCell(8, 8), torch.randn(4, 8)
    assert_bitwise_equal(
        run_passes(wrap_with_offloading(copy.deepcopy(cell), SimulatedOffloader(window=0)), x),
        run_passes(cell, x),
    )


@pytest.mark.parametrize("threshold", [0, 1], ids=["offloaded", "resident"])
def test_mutating_a_saved_tensor_is_an_error_as_in_autograd(threshold):
    with SimulatedOffloader(threshold, window=0).offload_context():
        y = torch.randn(8, requires_grad=True).exp()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.add_(1).sum().backward()


def test_a_recipe_offloads_the_loss_too():
    def train_weights(offloader):
        recipe = Recipe(lambda model: torch.optim.SGD(model.parameters(), 0.1), offload=offloader)
        step = apply_recipe(build_decoder(layers=1), recipe)
        step(
            (generate_tokens(), generate_tokens(seed=1)),
            (generate_tokens(seed=2), generate_tokens(seed=3)),
        )
        return step.model.state_dict()

    in_recipe, around_model = SimulatedOffloader(0.002), SimulatedOffloader(0.002)
    assert_bitwise_equal(train_weights(in_recipe), train_weights(None))
    wrap_with_offloading(build_decoder(layers=1), around_model)(generate_tokens())
    log_probabilities = 2 * 16 * 32 * 4
    assert in_recipe.offloaded_bytes == around_model.offloaded_bytes + log_probabilities


def test_offloading_on_a_cpu_warns_and_a_recipe_rejects_it():
    offloader = ActivationOffloader(enabled=True, offload_threshold_mb=10.0)
    with pytest.warns(UserWarning, match="nothing was offloaded"), offloader.offload_context():
        build_decoder()(generate_tokens()).sum().backward()
    with pytest.raises(ValueError, match="nowhere to offload to"):
        apply_recipe(build_decoder(), Recipe(torch.optim.SGD, offload=offloader))


def test_a_disabled_offloader_moves_nothing():
    offloader = SimulatedOffloader(enabled=False)
    run_sine_chain(offloader)
    assert offloader.stream.log == []


class StalledStream(CopyStream):
    """Stalls the copy stream or the compute stream for a few milliseconds before each copy."""

    def __init__(self, device, stalled):
        super().__init__(device)
        self._stalled = stalled

    def copy(self, target, source):
        with torch.cuda.stream(self._stream if self._stalled == "copies" else None):
            torch.cuda._sleep(5_000_000)
        return super().copy(target, source)


@pytest.mark.gpu
@pytest.mark.parametrize("stalled", ["copies", "computation"])
@pytest.mark.parametrize("policy", ["none", "heavy_ops"])
def test_stalled_cuda_streams_give_bitwise_equal_results(policy, stalled):
    baseline, x = (
        BlockStack(RandomInPlaceBlock(256) for _ in range(4)).cuda(),
        torch.randn(1024, 256, device="cuda"),
    )
    offloader = ActivationOffloader(offload_threshold_mb=0.5, window=2)
    offloader.create_copy_stream = lambda device: (
        StalledStream(device, stalled) if device.type == "cuda" else None
    )
    model = wrap_with_offloading(copy_with_checkpointing(baseline, POLICIES[policy]), offloader)
    assert_bitwise_equal(run_passes(model, x, passes=3), run_passes(baseline, x, passes=3))
    assert offloader.offloaded_bytes > 0


@pytest.mark.gpu
def test_offloading_halves_gpu_activations_without_host_synchronization():
    model, inputs = build_decoder(layers=12, width=256).cuda(), generate_tokens(8, 256).cuda()

    def measure_gpu_bytes():
        model(inputs).sum().backward()
        before = torch.cuda.memory_allocated()
        torch.cuda.set_sync_debug_mode("error")
        try:
            loss = model(inputs).sum()
            after = torch.cuda.memory_allocated()
            loss.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return after - before

    baseline = measure_gpu_bytes()
    wrap_with_offloading(model, ActivationOffloader(offload_threshold_mb=1))
    assert measure_gpu_bytes() <= baseline / 2


@pytest.mark.parametrize("window", [0, 1, 4])
@pytest.mark.parametrize("inplace", [False, True])
def test_rrelu_slopes_sampled_after_saving_are_preserved(inplace, window):
    baseline = build_stack(lambda: nn.Sequential(nn.Linear(8, 8), nn.RReLU(inplace=inplace)))
    model = wrap_with_offloading(copy.deepcopy(baseline), SimulatedOffloader(window=window))
    assert_bitwise_equal(run_passes(model, X), run_passes(baseline, X))


@pytest.mark.parametrize("effect", EFFECTS[:4])
def test_mutations_through_data_are_preserved(effect):
    model, baseline = (build_stack(partial(SideEffectLayer, effect)) for _ in range(2))
    assert_bitwise_equal(
        run_passes(wrap_with_offloading(model, SimulatedOffloader(window=0)), X),
        run_passes(baseline, X),
    )
