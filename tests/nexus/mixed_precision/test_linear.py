"""The low-precision layers against float64 matmuls of operands that ml_dtypes has rounded."""

import copy
import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from nexus.training.mixed_precision import (
    FP4Config,
    FP4Linear,
    FP8Config,
    FP8Format,
    FP8Linear,
    MXFP8Config,
    MXFP8Linear,
    unpacked,
)
from nexus.training.quantization.hadamard import apply_hadamard_transform
from nexus_bench.harness.probes.memory_tracker import count_storage_bytes
from tests.support.quantization import (
    compute_reference_matmuls,
    compute_relative_error,
    generate_heavy_tailed,
    round_reference,
    run_forward_backward,
)

NEAREST = {"stochastic_rounding": False, "hadamard": False}
DETERMINISTIC_LAYERS = {
    "fp8": partial(FP8Linear, fp8_format=FP8Format.E4M3),
    "fp8-e5m2": partial(FP8Linear, fp8_format=FP8Format.E5M2),
    "fp8-rows": partial(FP8Linear, config=FP8Config(gradient_format="e4m3", scaling="row")),
    "mxfp8": partial(MXFP8Linear, config=MXFP8Config(block_size=32, e4m3_forward=True)),
    "mxfp8-64": partial(MXFP8Linear, config=MXFP8Config(64, e4m3_forward=False)),
    "mxfp4-nearest": partial(FP4Linear, config=FP4Config(**NEAREST)),
    "fp4-nearest": partial(FP4Linear, config=FP4Config(use_microscaling=False, **NEAREST)),
}
LAYER_CLASSES = [FP8Linear, MXFP8Linear, FP4Linear]
sizes = st.sampled_from([1, 2, 17, 32, 75])


@given(st.sampled_from(list(DETERMINISTIC_LAYERS)), sizes, sizes, sizes, st.booleans())
def test_all_three_matmuls_are_quantized(layer_class, tokens, inputs, outputs, master_weights):
    layer = DETERMINISTIC_LAYERS[layer_class](
        inputs, outputs, bias=False, master_weights=master_weights
    )
    x, gradient = (
        generate_heavy_tailed(tokens, inputs, orders=5),
        generate_heavy_tailed(tokens, outputs, seed=1, orders=5),
    )
    expected = compute_reference_matmuls(x, unpacked(layer.weight), gradient, layer.scheme)
    for actual, reference in zip(run_forward_backward(layer, x, gradient), expected, strict=True):
        assert_close(actual.double(), reference, rtol=1e-5, atol=1e-6 * reference.abs().max())


def test_the_options_choose_the_formats():
    def get_formats(config):
        return config.scheme.forward.format, config.scheme.backward.format

    assert get_formats(FP8Config()) == ("e4m3", "e5m2")
    assert get_formats(FP8Config(FP8Format.E5M2, "E4M3")) == ("e5m2", "e4m3")
    assert get_formats(MXFP8Config()) == ("e4m3", "e4m3")
    assert get_formats(MXFP8Config(e4m3_forward=False)) == ("e5m2", "e4m3")
    assert get_formats(MXFP8Config(e4m3_backward=False)) == ("e4m3", "e5m2")
    assert MXFP8Config(scale_rounding="down").scheme.forward.scale == "e8m0_floor"


@pytest.mark.parametrize("shape", [(20,), (0, 20), (3, 0, 20), (2, 3, 5, 20)])
@pytest.mark.parametrize("layer_class", LAYER_CLASSES)
def test_any_input_shape_supports_bias_and_in_place_mutation(layer_class, shape):
    layer, x = layer_class(20, 7), generate_heavy_tailed(*shape).requires_grad_()
    output = layer(x)
    assert output.shape == (*shape[:-1], 7)
    output.mul_(2).sum().backward()
    assert x.grad.shape == shape
    assert_close(layer.bias.grad, torch.full((7,), 2.0 * math.prod(shape[:-1])))
    assert_close(layer(torch.zeros(20)), layer.bias)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_quantizes_from_high_precision_tensors(dtype):
    layer, x, gradient = (
        MXFP8Linear(64, 48, bias=False),
        generate_heavy_tailed(40, 64),
        generate_heavy_tailed(40, 48).to(dtype),
    )
    with torch.autocast("cpu", dtype):
        results = run_forward_backward(layer, x, gradient)
    assert [result.dtype for result in results] == [dtype, torch.float32, torch.float32]
    for actual, expected in zip(
        results, compute_reference_matmuls(x, layer.weight, gradient, layer.scheme), strict=True
    ):
        assert compute_relative_error(actual, expected) < torch.finfo(dtype).eps / 2


@pytest.mark.parametrize(
    ("layer_class", "size"), [(FP8Linear, 1), (MXFP8Linear, 33 / 32), (FP4Linear, 17 / 32)]
)
def test_activations_are_saved_quantized_and_only_if_needed(layer_class, size):
    def measure_saved_bytes():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            layer(x)
        return count_storage_bytes([tensor for tensor in saved if tensor is not layer.weight])

    layer, x = layer_class(64, 32), generate_heavy_tailed(128, 64).requires_grad_()
    assert measure_saved_bytes() == pytest.approx(size * x.numel(), abs=1)
    layer.weight.requires_grad_(False)
    assert measure_saved_bytes() == 0


@pytest.mark.parametrize(
    ("layer_class", "size"), [(FP8Linear, 1.0), (MXFP8Linear, 1.03), (FP4Linear, 0.53)]
)
def test_bytes_per_weight_match_the_format(layer_class, size):
    layer = layer_class(768, 64, bias=False, master_weights=False)
    assert round(count_storage_bytes(layer.state_dict()) / (768 * 64), 2) == size


@pytest.mark.parametrize("layer_class", LAYER_CLASSES)
def test_an_overflow_reaches_every_gradient(layer_class):
    gradient = generate_heavy_tailed(8, 32)
    gradient[3, 4] = math.inf
    _, *gradients = run_forward_backward(
        layer_class(32, 32), generate_heavy_tailed(8, 32), gradient
    )
    assert not any(values.isfinite().all() for values in gradients)


def test_hadamard_transform_is_orthogonal_and_spreads_outliers():
    a, b = generate_heavy_tailed(100, 5).double(), generate_heavy_tailed(100, 3, seed=1).double()
    assert_close(apply_hadamard_transform(a).T @ apply_hadamard_transform(b), a.T @ b)
    assert (apply_hadamard_transform(torch.eye(64)).abs() == 1 / 8).all()
    assert (apply_hadamard_transform(torch.ones(64, 1)).abs() == 1).all()


def test_fp4_gradients_are_unbiased_over_seeds():
    x, gradient, weight = (
        generate_heavy_tailed(64, 32),
        generate_heavy_tailed(64, 32, seed=1),
        generate_heavy_tailed(32, 32, seed=2),
    )

    def compute_mean_gradients(**options):
        results = []
        for seed in range(100):
            layer = FP4Linear(32, 32, config=FP4Config(seed=seed, **options))
            layer.weight.data = weight
            results.append(run_forward_backward(layer, x, gradient)[1:])
        return [torch.stack(values).mean(0) for values in zip(*results, strict=True)]

    quantizer, fp64_gradient = FP4Config().scheme.forward, gradient.double()
    expected = (
        fp64_gradient @ round_reference(weight.T, quantizer).T,
        apply_hadamard_transform(fp64_gradient).T
        @ round_reference(apply_hadamard_transform(x).T, quantizer).T,
    )
    assert max(map(compute_relative_error, compute_mean_gradients(), expected)) < 0.025
    assert (
        min(
            map(compute_relative_error, compute_mean_gradients(stochastic_rounding=False), expected)
        )
        > 0.08
    )


def test_fp4_gradients_are_unbiased_over_batches_that_all_sum_to_zero():
    layer, x, results = FP4Linear(32, 2), generate_heavy_tailed(65, 32), []
    fixed = (generate_heavy_tailed(64, 1, seed=1) * 64).round()
    # As in the gradient of a two-class softmax. Only the last token differs.
    for batch in range(200):
        column = torch.cat([fixed, torch.tensor([[batch]])])
        results.append(run_forward_backward(layer, x, torch.cat([column, -column], 1))[1][:64])
    weight = round_reference(layer.weight.T, layer.scheme.forward).T
    assert (
        compute_relative_error(torch.stack(results).mean(0), fixed * (weight[0] - weight[1])) < 0.02
    )


def test_fp4_rounding_is_reproducible_and_varies_by_batch():
    layer, x, gradient = (
        FP4Linear(32, 32),
        generate_heavy_tailed(64, 32),
        generate_heavy_tailed(64, 32, seed=1),
    )
    state = torch.get_rng_state()
    first = run_forward_backward(layer, x, gradient)
    assert torch.equal(torch.get_rng_state(), state)
    resumed = FP4Linear(32, 32)
    resumed.load_state_dict(layer.state_dict())
    assert all(map(torch.equal, run_forward_backward(resumed, x, gradient), first))
    gradient[-1] += 1
    assert not torch.equal(run_forward_backward(layer, x, gradient)[1][:8], first[1][:8])


@pytest.mark.parametrize("master_weights", [True, False])
@pytest.mark.parametrize("layer_class", LAYER_CLASSES)
def test_recomputation_and_new_weights_leave_nothing_stale(layer_class, master_weights):
    layer, fresh = layer_class(40, 24, master_weights=master_weights), layer_class(40, 24)
    x, gradient = generate_heavy_tailed(9, 40), generate_heavy_tailed(9, 24)
    run_forward_backward(layer, x * 100, gradient)
    layer.load_state_dict(fresh.state_dict())
    fresh.load_state_dict(layer.state_dict())
    recomputed = partial(checkpoint, layer, use_reentrant=False)
    recomputed.weight = layer.weight
    assert_close(
        run_forward_backward(recomputed, x, gradient), run_forward_backward(fresh, x, gradient)
    )


def check_compiled(layer, backend):
    torch.compiler.reset()
    compiled = torch.compile(copy.deepcopy(layer), backend=backend, fullgraph=True)
    x, gradient = generate_heavy_tailed(50, 40), generate_heavy_tailed(50, 24)
    assert_close(
        run_forward_backward(compiled, x, gradient), run_forward_backward(layer, x, gradient)
    )


@pytest.mark.parametrize(
    ("layer_class", "master_weights"), [(FP8Linear, True), (MXFP8Linear, False), (FP4Linear, True)]
)
def test_layer_compiles_without_graph_breaks(layer_class, master_weights):
    check_compiled(layer_class(40, 24, master_weights=master_weights), "aot_eager")


@pytest.mark.slow
@pytest.mark.parametrize("master_weights", [True, False])
@pytest.mark.parametrize("layer_class", LAYER_CLASSES)
def test_compiled_kernels_equal_eager_code(layer_class, master_weights):
    check_compiled(layer_class(40, 24, master_weights=master_weights), "inductor")


@pytest.mark.slow
def test_compiled_layer_handles_partial_blocks():
    layer, x, gradient = (
        MXFP8Linear(37, 69, master_weights=False),
        generate_heavy_tailed(35, 37),
        generate_heavy_tailed(35, 69),
    )
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True)
    assert_close(
        run_forward_backward(compiled, x, gradient), run_forward_backward(layer, x, gradient)
    )


def test_second_derivative_is_rejected():
    layer, x = FP8Linear(8, 8), generate_heavy_tailed(2, 8).requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)


def test_layer_is_an_nn_linear_whose_repr_reports_emulation():
    assert all(isinstance(layer_class(4, 4), nn.Linear) for layer_class in LAYER_CLASSES)
    assert repr(MXFP8Linear(4, 4)).endswith("formats=e4m3/e4m3, block=32, emulated)")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FP8Linear(4, 4, fp8_format="e3m4"), "fp8_format 'e3m4' is unknown"),
        (lambda: FP8Config(scaling="delayed"), "scaling must be"),
        (lambda: MXFP8Config(block_size=48), "block_size must be 32"),
        (lambda: FP4Config(block_size=0), "block_size must be 32"),
        (lambda: FP4Config(wide_share=1), "wide_share must be"),
        (lambda: MXFP8Config(scale_rounding="nearest"), "scale_rounding must be"),
        (lambda: FP8Linear(4, 4)(torch.ones(4, 2)), r"4 features.*shape \(4, 2\)"),
        (lambda: FP8Linear(4, 4)(torch.ones(4).long()), "floating-point inputs"),
        (lambda: FP8Linear(4, 4, config=FP8Config(triton=True))(torch.ones(4)), "cpu has none"),
    ],
)
def test_invalid_options_and_inputs_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_config_of_another_format_is_rejected():
    with pytest.raises(TypeError, match="MXFP8Linear takes an MXFP8Config, not FP4Config"):
        MXFP8Linear(4, 4, config=FP4Config())
