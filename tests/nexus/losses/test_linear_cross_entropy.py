"""`linear_cross_entropy` against `F.linear` and `F.cross_entropy` in fp64."""

import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from nexus.kernels.compile import _compile_blockwise_kernel
from nexus.training._utils.device_profile import get_device_profile, override_device_profile
from nexus.training.gradient_methods.flops import flop_counter
from nexus.training.losses import fused_cross_entropy, linear_cross_entropy
from nexus.training.losses._linear_logits import LinearLogits, LogitTransform
from tests.support.head_chunks import limit_chunks
from tests.support.parallel_training import compute_relative_error
from tests.support.peak_memory import measure_peak

CPU = torch.device("cpu")


def make_inputs(tokens=50, width=8, classes=67, masked=0.5, dtype=torch.float32, device="cpu"):
    torch.manual_seed(tokens)
    operands = torch.randn(tokens, width), torch.randn(classes, width) / 4, torch.randn(classes)
    targets = torch.randint(classes, (tokens,)).masked_fill(torch.rand(tokens) < masked, -100)
    return [t.to(device, dtype).requires_grad_() for t in operands], targets.to(device)


def compute_reference(hidden, weight, targets, bias, logit_scale=1.0, soft_cap=None):
    logits = F.linear(hidden.double(), weight.double(), bias.double()) * logit_scale
    logits = logits if soft_cap is None else soft_cap * (logits / soft_cap).tanh()
    return F.cross_entropy(logits, targets, reduction="sum") / (targets >= 0).sum().clamp(min=1)


def differentiate(function, operands, targets, loss_scale=3.0, **options):
    loss = function(*operands[:2], targets, operands[2], **options)
    trainable = [operand for operand in operands if operand.requires_grad]
    return [loss.double(), *torch.autograd.grad(loss * loss_scale, trainable)]


def assert_matches_reference(operands, targets, tolerance, **options):
    actual = differentiate(linear_cross_entropy, operands, targets, **options)
    expected = differentiate(compute_reference, operands, targets, **options)
    for value, reference in zip(actual, expected, strict=True):
        assert value.dtype == reference.dtype
        assert compute_relative_error(value.double(), reference.double()) < tolerance


@pytest.mark.parametrize("seed", range(20))
def test_loss_and_gradients_match_the_reference(seed):
    draw = random.Random(seed)
    operands, targets = make_inputs(draw.randint(1, 70), masked=draw.choice([0, 0.3, 0.9]))
    draw.choice([*operands, torch.empty(0)]).requires_grad_(False)
    options = {"logit_scale": draw.choice([1, 0.3, -2]), "soft_cap": draw.choice([None, 1.5])}
    with limit_chunks(draw.choice([1, 500, 10**6])):
        assert_matches_reference(operands, targets, 1e-5, **options)


@pytest.mark.parametrize("tokens", [0, 5])
def test_no_targets_give_zero_loss_and_zero_gradients(tokens):
    results = differentiate(linear_cross_entropy, *make_inputs(tokens, masked=1))
    assert not any(result.any() for result in results)


def test_flops_cover_only_scored_tokens_and_trainable_operands():
    def count_matmuls():
        with flop_counter() as counter, limit_chunks(500):
            differentiate(linear_cross_entropy, operands, targets)
        return counter.get_total_flops() / (2 * (targets >= 0).sum().item() * 8 * 67)

    operands, targets = make_inputs()
    assert count_matmuls() == 3
    operands[1].requires_grad_(False)
    assert count_matmuls() == 2


def test_static_shapes_give_the_same_result():
    with mock.patch("nexus.training.losses._linear_logits.can_read_counts", return_value=False):
        assert_matches_reference(*make_inputs(), 1e-5, soft_cap=2.0)


def test_peak_memory_is_a_fraction_of_the_logits():
    operands, targets = make_inputs(tokens=512, classes=4096, masked=0)
    with limit_chunks(16 * 4096):
        _, peak = measure_peak(partial(differentiate, linear_cross_entropy, operands, targets))
    assert peak < 512 * 4096 * 4 / 6


def test_bf16_weight_gradient_is_accumulated_in_fp32():
    (hidden, weight, bias), targets = make_inputs(1, masked=0, dtype=torch.bfloat16)
    # A bf16 sum of 600 equal terms would stop growing at 256 of them.
    operands = [hidden.detach().repeat(600, 1), weight, bias]
    with limit_chunks(1):
        assert_matches_reference(operands, targets.repeat(600), 0.02)


def test_small_fp16_probabilities_survive_until_the_loss_scale_is_known():
    hidden, bias = torch.ones(4, 1), torch.tensor([0.0, -18.0], requires_grad=True)
    weight = torch.zeros(2, 1, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        loss = linear_cross_entropy(hidden, weight, torch.zeros(4, dtype=torch.long), bias)
    (loss * 2**16).backward()
    expected = 2**16 * torch.tensor(-18.0).exp()  # the probability alone is 0 in fp16
    assert_close([weight.grad[1, 0], bias.grad[1]], [expected] * 2, rtol=0.01, atol=0)


def test_repeated_and_second_derivatives():
    def differentiate_twice(function):
        loss = function(operands[0], operands[1], targets, operands[2], soft_cap=2.0)
        first = [torch.autograd.grad(loss * n, operands, retain_graph=True) for n in (2, 3)]
        gradients = torch.autograd.grad(loss, operands, create_graph=True)
        return first, torch.autograd.grad(sum(g.square().sum() for g in gradients), operands)

    operands, targets = make_inputs(dtype=torch.float64)
    assert_close(differentiate_twice(linear_cross_entropy), differentiate_twice(compute_reference))


def test_gpu_chunks_are_multiples_of_a_matmul_tile():
    weight = torch.empty(128_256, 0)
    head = LinearLogits.from_linear(torch.empty(1, 0), weight, None)
    with override_device_profile(CPU, get_device_profile(torch.device("cuda"))):
        assert [rows.stop - rows.start for rows in head.split_rows(16_384)] == [2048] * 8
        assert [rows.stop - rows.start for rows in head.split_rows(2100)] == [1152] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": torch.zeros(49, dtype=torch.long)}, r"not \(50, 8\), \(67, 8\), \(49,\)"),
        ({"bias": torch.zeros(1)}, r"bias \(classes,\)"),
        ({"targets": torch.zeros(50)}, "torch.int64, not torch.float32"),
        ({"soft_cap": 0.0}, "soft_cap must be positive"),
        ({"targets": torch.full((50,), 67)}, "out of bounds"),
    ],
)
def test_invalid_arguments_are_rejected(change, message):
    (hidden, weight, bias), targets = make_inputs()
    with pytest.raises((ValueError, RuntimeError), match=message):
        linear_cross_entropy(hidden, weight, **{"targets": targets, "bias": bias} | change)


@pytest.mark.slow
def test_compiled_kernel_matches_the_eager_pass():
    transform, outputs = LogitTransform(0.5, 3.0), torch.randn(1024, 4099).bfloat16()
    labels, mask = torch.randint(4099, (1024, 1)), torch.rand(1024, 1) < 0.5
    arguments, expected_gradient = (labels, mask, transform, 2.0), outputs.clone()
    expected = fused_cross_entropy._process_eagerly(expected_gradient, *arguments)
    actual = fused_cross_entropy._process_with_kernel(outputs, *arguments)
    assert fused_cross_entropy.DISPATCHER.code_path == "compiled"
    assert_close(actual[mask], expected[mask])
    assert_close(outputs, expected_gradient)
    kernel_count = _compile_blockwise_kernel.cache_info().currsize
    fused_cross_entropy._process_with_kernel(outputs, labels, mask, LogitTransform(0.4, 2.0), 2.0)
    assert _compile_blockwise_kernel.cache_info().currsize == kernel_count


@pytest.mark.gpu
@pytest.mark.parametrize("soft_cap", [None, 5.0])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.02), (torch.float16, 0.004)]
)
def test_gpu_kernel_matches_the_reference(dtype, tolerance, soft_cap):
    operands, targets = make_inputs(3000, 64, 50_257, dtype=dtype, device="cuda")
    with limit_chunks(1 << 25, targets.device):
        assert_matches_reference(operands, targets, tolerance, soft_cap=soft_cap, loss_scale=1024.0)
    assert fused_cross_entropy.DISPATCHER.code_path == "compiled"


@pytest.mark.gpu
def test_gpu_holds_one_chunk_and_the_gradients():
    operands, targets = make_inputs(16_384, 2048, 128_256, 0, torch.bfloat16, "cuda")
    differentiate(linear_cross_entropy, operands, targets)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    differentiate(linear_cross_entropy, operands, targets)
    # An fp32 weight gradient is 1.05 GB, and a bf16 chunk 0.53 GB.
    assert torch.cuda.max_memory_allocated() - before < 1.9e9


@pytest.mark.gpu
def test_cuda_graph_replays_with_other_targets():
    operands, targets = make_inputs(1024, 64, 8192, masked=0.9, device="cuda")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        differentiate(linear_cross_entropy, operands, targets.abs())
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        results = differentiate(linear_cross_entropy, operands, targets)
    targets[:500] = 7
    graph.replay()
    expected = differentiate(compute_reference, operands, targets)
    assert_close(results, expected, rtol=1e-3, atol=1e-5)
