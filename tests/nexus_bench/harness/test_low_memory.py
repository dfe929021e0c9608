"""The memory probe with quantized weights, 8-bit state and the optimizer step in backward."""

import pytest
import torch
from torch import nn

from nexus.training.loop import BackwardStepper
from nexus_bench.harness.probes.step_hooks import track_live_gradients
from nexus_bench.spec.compatibility import get_skip_reason
from tests.support.jobs import SMALL_PARAMETER_COUNT, create_small_job, measure_in_process

VECTOR_PARAMETER_COUNT = 5 * 32


@pytest.mark.parametrize(("optimizer", "buffers"), [("adamw", 2), ("lion", 1)])
def test_8_bit_state_takes_one_byte_per_element_plus_scales(optimizer, buffers):
    memory = measure_in_process(
        create_small_job("memory", optimizer=optimizer, state_bits=8)
    ).memory
    assert memory.optimizer_bytes == buffers * (
        (SMALL_PARAMETER_COUNT - VECTOR_PARAMETER_COUNT) * 33 / 32 + 4 * VECTOR_PARAMETER_COUNT
    )


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_step_in_backward_holds_only_the_largest_gradient(optimizer):
    in_backward, after_backward = (
        measure_in_process(
            create_small_job("memory", optimizer=optimizer, step_in_backward=flag)
        ).memory
        for flag in ("true", "false")
    )
    assert (in_backward.grad_bytes, after_backward.grad_bytes) == (
        4 * 256 * 32,
        4 * SMALL_PARAMETER_COUNT,
    )
    assert (in_backward.flops, in_backward.optimizer_bytes) == (
        after_backward.flops,
        after_backward.optimizer_bytes,
    )


@pytest.mark.parametrize(("variant", "gradients"), [("plain", 1), ("tied", 2), ("compiled", 3)])
def test_gradients_buffered_in_autograd_are_counted(variant, gradients):
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(3)))
    if variant == "tied":
        model[2].weight = model[0].weight
    if variant == "compiled":
        model = torch.compile(model, backend="aot_eager")
    stepper, live_bytes = BackwardStepper(model, torch.optim.SGD(model.parameters())), []
    with track_live_gradients(stepper, live_bytes.append), stepper.stepping():
        model(torch.ones(2, 8)).sum().backward()
    assert max(live_bytes) == gradients * 4 * 8 * 8


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, None),
        ({"parallelism": "fsdp2", "optimizer": "sophia"}, None),
        ({"clip": 1}, "clipping"),
        ({"accumulation": 2}, "accumulation"),
        ({"precision": "fp16"}, "fp16"),
        ({"zero_grad": "in_place"}, "zeroed in place"),
        ({"parallelism": "ddp"}, "replicas"),
        ({"optimizer": "prodigy"}, "Prodigy"),
    ],
    ids=str,
)
def test_incompatible_step_in_backward_is_skipped_with_reason(settings, cause):
    reason = get_skip_reason(
        create_small_job("memory", step_in_backward="true", **settings).settings, ()
    )
    assert cause in reason if cause else reason is None


def test_smallest_recipe_holds_two_bytes_per_hidden_weight_and_one_gradient():
    job = create_small_job(
        "memory",
        model="{name: gpt-small, layers: 1, width: 64}",
        optimizer="{name: muon, ns_steps: 1}",
        precision="{name: mxfp8, master_weights: false}",
        state_bits=8,
        step_in_backward="true",
        batch_size=1,
    )
    memory = measure_in_process(job).memory
    hidden, outer, vectors = 4 * 64 * 64 + 3 * 64 * 192, 2 * 256 * 64, 3 * 64
    assert memory.param_bytes == hidden * 33 / 32 + 4 * (outer + vectors)
    assert memory.optimizer_bytes == (hidden + 2 * outer) * 33 / 32 + 8 * vectors
    assert memory.grad_bytes == 4 * 256 * 64
