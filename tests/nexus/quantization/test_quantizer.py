"""The formats and the quantizer, bit for bit against gfloat, ml_dtypes and torchao."""

import math
from unittest import mock

import gfloat
import gfloat.formats
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nexus.kernels import can_compile
from nexus.kernels import compile as switch
from nexus.training.mixed_precision import Quantizer
from nexus.training.quantization import stochastic_rounding
from nexus.training.quantization.formats import FORMATS, pack_bits, unpack_bits
from nexus.training.quantization.stochastic_rounding import (
    derive_hash_coefficients,
    fold_key,
    generate_dither,
)
from tests.support.quantization import DTYPES, MAX_VALUES, generate_heavy_tailed, round_reference

GFLOAT = {
    "e4m3": gfloat.formats.format_info_ocp_e4m3,
    "e5m2": gfloat.formats.format_info_ocp_e5m2,
    "e2m1": gfloat.formats.format_info_ocp_e2m1,
}
quantizers = st.builds(
    Quantizer,
    st.sampled_from(list(FORMATS)),
    st.sampled_from([1, 7, 32, 64, "row", "tensor"]),
    st.sampled_from(["e8m0", "e8m0_floor", "bf16", "fp32"]),
)


def list_finite_codes(name):
    codes = np.arange(1 << FORMATS[name].bits, dtype=np.uint8)
    if name == "ue5m3":  # the high bits of an fp16, without its sign
        values = (codes.astype(np.uint16) << 7).view(np.float16).astype(np.float32)
    else:
        values = codes.view(DTYPES[name]).astype(np.float32)
    finite = np.isfinite(values)
    return torch.from_numpy(codes[finite]), torch.from_numpy(values[finite])


def list_edge_cases(name):
    """Return every value, tie and power of two, 20 fp32 numbers on each side, and overflows."""
    grid = list_finite_codes(name)[1].abs().unique()
    boundaries = torch.cat(
        [grid, (grid[1:] + grid[:-1]) / 2, grid[-1] * torch.tensor([1.04, 1.2, 2])]
    )
    near = (boundaries.view(torch.int32)[:, None] + torch.arange(-20, 21).int()).clamp(min=0)
    values = torch.cat([near.flatten().view(torch.float32), torch.tensor([3e38, math.inf])])
    return torch.cat([values, -values, generate_heavy_tailed(5000, orders=12)])


def are_bitwise_equal(first, second):
    return torch.equal(first.view(torch.int32), second.view(torch.int32))


@pytest.mark.parametrize("name", [*DTYPES, "ue5m3"])
def test_every_code_round_trips(name):
    codes, values = list_finite_codes(name)
    assert are_bitwise_equal(FORMATS[name].decode(codes), values)
    assert torch.equal(FORMATS[name].encode(values), codes)
    assert FORMATS[name].max_value == values.max()


def test_cpp_kernel_decodes_every_e4m3_code_like_the_cast(monkeypatch):
    monkeypatch.setattr("nexus.training.quantization.formats.is_being_compiled_to_cpp", lambda _: 1)
    codes = torch.arange(256).to(torch.uint8)
    actual, expected = FORMATS["e4m3"].decode(codes), codes.view(torch.float8_e4m3fn).float()
    assert torch.equal(actual.isnan(), expected.isnan())
    assert are_bitwise_equal(actual.nan_to_num(), expected.nan_to_num())


@pytest.mark.parametrize("name", DTYPES)
def test_ties_and_overflows_match_gfloat(name):
    values = list_edge_cases(name)
    expected = gfloat.round_ndarray(GFLOAT[name], values.double().numpy(), sat=True)
    element, saturated = FORMATS[name], FORMATS[name].saturate(values)
    assert are_bitwise_equal(element.round(saturated), torch.from_numpy(expected).float())
    codes = (
        values.clamp(-MAX_VALUES[name], MAX_VALUES[name])
        .numpy()
        .astype(DTYPES[name])
        .view(np.uint8)
    )
    for cast in (True, False):
        assert torch.equal(element.encode(saturated, cast=cast), torch.from_numpy(codes))


def test_the_unsigned_format_rounds_to_its_nearest_value():
    element, values, grid = (
        FORMATS["ue5m3"],
        list_edge_cases("ue5m3"),
        list_finite_codes("ue5m3")[1],
    )
    saturated, values = values.clamp(0, 61440).double(), element.saturate(values)
    actual = element.round(values)
    assert torch.equal((actual - saturated).abs(), (grid - saturated[:, None]).abs().amin(1))
    assert torch.equal(element.decode(element.encode(values)), actual)


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_integers_are_symmetric_twos_complement(bits):
    element, max_value = FORMATS[f"int{bits}"], 2 ** (bits - 1) - 1
    values = torch.arange(-2 * max_value - 3, 2 * max_value + 4) / 2
    expected = [max(-max_value, min(max_value, round(value))) for value in values.tolist()]
    values = element.saturate(values)
    assert element.encode(values).tolist() == [value % 2**bits for value in expected]
    assert element.decode(element.encode(values)).tolist() == expected


def test_the_first_code_takes_the_lowest_bits():
    codes = torch.tensor([[1, 2, 3, 0, 2]], dtype=torch.uint8)
    assert pack_bits(codes, 4).tolist() == [[0x21, 0x03, 0x02]]
    assert pack_bits(codes, 2).tolist() == [[0b00111001, 0b10]]
    assert all(
        torch.equal(unpack_bits(pack_bits(codes, bits), bits)[:, :5], codes) for bits in (4, 2)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("scale", "mode"), [("e8m0", "RCEIL"), ("e8m0_floor", "FLOOR")])
@pytest.mark.parametrize("name", DTYPES)
def test_mx_blocks_match_torchao(name, scale, mode, dtype):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    matrix = (generate_heavy_tailed(64, 256, orders=6) * torch.logspace(-25, 25, 64)[:, None]).to(
        dtype
    )
    matrix[0] = 0
    matrix[1, :32] = torch.linspace(0, MAX_VALUES[name], 32)
    torch_dtype = FORMATS[name].dtype or torch.float4_e2m1fn_x2
    for block in (32, 64):
        scales, codes = mx.to_mx(matrix, torch_dtype, block, mx.ScaleCalculationMode[mode])
        actual = Quantizer(name, block, scale).quantize(matrix)
        assert torch.equal(actual.scales, scales.view(torch.uint8))
        assert torch.equal(actual.codes, codes.view(torch.uint8))


def test_scale_rounds_up_at_the_next_fp32_value():
    max_value = torch.tensor(448.0 * 2**20)
    amax = torch.stack([max_value, max_value.nextafter(2 * max_value)])[:, None]
    assert Quantizer().quantize(amax).scales.flatten().tolist() == [147, 148]


@given(st.sampled_from(list(DTYPES)), st.sampled_from([32, "row", "tensor"]), st.integers(1, 70))
def test_partial_blocks_match_the_reference(name, block, columns):
    quantizer, matrix = Quantizer(name, block), generate_heavy_tailed(37, columns, orders=5)
    assert torch.equal(quantizer.round(matrix).double(), round_reference(matrix, quantizer))
    assert torch.equal(
        quantizer.round(matrix, axis=0).double(), round_reference(matrix.T, quantizer).T
    )


@given(quantizers, st.lists(st.sampled_from([0, 1, 3, 33]), max_size=3), st.data())
def test_round_equals_quantize_then_dequantize_for_any_shape(quantizer, shape, data):
    tensor, key = generate_heavy_tailed(*shape), data.draw(st.none() | st.integers(0, 99))
    axis, before = data.draw(st.integers(-1, max(len(shape) - 1, 0))), tensor.clone()
    codes, scales = quantizer.quantize(tensor, key, axis)
    values = quantizer.dequantize(codes, scales, shape[-1] if shape else 1, axis)
    assert torch.equal(values.view(shape), quantizer.round(tensor, key, axis))
    assert (codes.dtype, scales.dtype) == (torch.uint8, quantizer.scale_dtype)
    assert torch.equal(tensor, before)


@given(quantizers, st.sampled_from([math.nan, math.inf, -math.inf]), st.none() | st.just(1))
def test_non_finite_value_decodes_to_nan_within_its_block(quantizer, invalid, key):
    matrix = generate_heavy_tailed(2, 64)
    matrix[0, 5] = invalid
    decoded = quantizer.dequantize(*quantizer.quantize(matrix, key))
    for values in (decoded, quantizer.round(matrix, key)):
        assert values[0, 5].isnan()
        assert values[1].isfinite().all() == (quantizer.block != "tensor")


@given(quantizers, st.none() | st.just(1))
def test_zeros_stay_zeros(quantizer, key):
    assert not quantizer.dequantize(*quantizer.quantize(torch.zeros(2, 64), key)).any()


def test_scale_bytes_0_and_255_decode_to_a_subnormal_and_nan():
    ones = torch.full((2, 32), 0x38, dtype=torch.uint8)
    values = Quantizer().dequantize(ones, torch.tensor([[0], [255]], dtype=torch.uint8))
    assert (values[0] == 2.0**-127).all()
    assert values[1].isnan().all()


@pytest.mark.parametrize("block", [32, "row"])
@pytest.mark.parametrize("name", DTYPES)
def test_rows_are_independent_and_quantizing_again_changes_nothing(name, block):
    quantizer, matrix = Quantizer(name, block), generate_heavy_tailed(9, 70)
    full = quantizer.round(matrix)
    assert torch.equal(quantizer.round(matrix[2:5]), full[2:5])
    assert torch.equal(quantizer.round(full, key=3), full)


@pytest.mark.parametrize("name", FORMATS)
def test_stochastic_rounding_is_unbiased(name):
    element, keys = FORMATS[name], 1000
    values = torch.cat([torch.linspace(0, element.max_value, 97), torch.logspace(-6, 0, 31)])
    values = values if name == "ue5m3" else torch.cat([values, -values])
    samples = torch.stack(
        [element.round(values, generate_dither(values, key)) for key in range(keys)]
    )
    grid = list_finite_codes(name)[1] if "int" not in name else torch.arange(-127.0, 128)
    below = grid.where(grid <= values[:, None], -math.inf).amax(1)
    above = grid.where(grid >= values[:, None], math.inf).amin(1)
    assert ((samples == below) | (samples == above)).all()
    errors = (samples.double().mean(0) - values).abs()
    assert (errors <= 4.5 * (above - below) / 2 / keys**0.5).all()


@pytest.mark.parametrize("stride", [1, 32, 4096])
def test_errors_average_out_along_any_axis_as_if_independent(stride):
    like = torch.empty(16, stride)
    sums = torch.stack([generate_dither(like, key)[:, 0].sum() for key in range(600)])
    assert sums.var() == pytest.approx(16 / 12, rel=0.45)


def test_same_key_reproduces_rounding_without_using_the_generator():
    quantizer, matrix, state = (
        Quantizer("e2m1"),
        generate_heavy_tailed(8, 64),
        torch.get_rng_state(),
    )
    key = fold_key(7, 100, 3)
    first = quantizer.round(matrix, key)
    for same in (key, fold_key(torch.tensor(7), 100, 3), derive_hash_coefficients(key)):
        assert torch.equal(quantizer.round(matrix, same), first)
    assert not torch.equal(quantizer.round(matrix, fold_key(7, 3, 100)), first)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_second_moment_keeps_eight_orders_of_magnitude_in_a_block():
    moments = torch.logspace(-20, -12, 32)
    assert (Quantizer("ue5m3").round(moments) / moments - 1).abs().max() <= 1 / 16


def check_compiled(monkeypatch, call, shapes, dtype):
    for shape in shapes:
        matrix = generate_heavy_tailed(*shape, orders=8).to(dtype)
        eager = call(matrix)
        with monkeypatch.context() as patch:
            patch.setattr(switch, "MIN_ELEMENTS_TO_FUSE", 0)
            assert all(map(torch.equal, call(matrix), eager))
        assert switch._FUSION_DISPATCHER.code_path == "compiled"


@pytest.mark.skipif(not can_compile("cpu"), reason="needs a C++ compiler")
@pytest.mark.slow
def test_one_compiled_kernel_matches_eager_at_every_size(monkeypatch):
    built = switch._compile_blockwise_kernel.cache_info().misses
    shapes = [(64, 64), (100, 7), (96, 3)]
    check_compiled(monkeypatch, lambda x: Quantizer().quantize(x, 5, 0), shapes, torch.bfloat16)
    assert switch._compile_blockwise_kernel.cache_info().misses <= built + 1


@pytest.mark.skipif(not can_compile("cpu"), reason="needs a C++ compiler")
def test_compiled_caller_keeps_every_element_of_a_sliced_block():
    def round_and_slice(short, full):
        return Quantizer().round(short), Quantizer().round(full)[:, :40] + 1

    matrices = generate_heavy_tailed(3, 37), generate_heavy_tailed(5, 64)
    assert all(
        map(
            torch.equal,
            torch.compile(round_and_slice, fullgraph=True)(*matrices),
            round_and_slice(*matrices),
        )
    )


@pytest.mark.slow
def test_block_size_equal_to_the_tracing_example_matches_eager(monkeypatch):
    quantizer = Quantizer(block=switch._EXAMPLE_BLOCK_SHAPE[0])
    check_compiled(monkeypatch, lambda x: quantizer.quantize(x, axis=0), [(100, 7)], torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "quantizer",
    [Quantizer("e2m1"), Quantizer("e5m2", "tensor"), Quantizer("int4", "row", "bf16")],
    ids=str,
)
def test_every_compiled_kernel_matches_eager(monkeypatch, quantizer, axis):
    def call(matrix):
        codes, scales = quantizer.quantize(matrix, None, axis)
        values = quantizer.dequantize(codes, scales, matrix.shape[1], axis)
        return codes, scales, values, *(quantizer.round(matrix, key, axis) for key in (None, 1))

    check_compiled(monkeypatch, call, [(300, 301), (320, 512)], torch.float32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "e3m4"}, "format 'e3m4' is unknown"),
        ({"scale": "fp8"}, "scale 'fp8' is unknown"),
        *(({"block": invalid}, "block must be") for invalid in (0, -32, 32.0, True, "column")),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        Quantizer(**options)


def test_dither_is_the_same_in_a_gpu_kernel_with_64_bit_indices(monkeypatch):
    expected = generate_dither(torch.empty(1000), key=1)
    indices = torch.arange(1000, dtype=torch.int64)  # Inductor ignores the requested dtype
    monkeypatch.setattr(torch, "arange", lambda *_, **__: indices)
    monkeypatch.setattr(stochastic_rounding, "is_being_compiled", lambda: True)
    assert torch.equal(generate_dither(mock.Mock(shape=(1000,), is_cpu=False), key=1), expected)
