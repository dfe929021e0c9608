"""Converts whole models to low precision, and trains them together with other techniques."""

import copy
import io
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from nexus.training import Recipe, SelectiveCheckpointConfig, apply_recipe
from nexus.training.distributed import FSDP2Config, TensorParallelConfig, wrap_model_fsdp2
from nexus.training.gradient_methods import apply_selective_checkpointing
from nexus.training.mixed_precision import (
    FP4Config,
    FP8Format,
    FP8Linear,
    MXFP8Linear,
    PrecisionConfig,
    account_of,
    convert_to_fp4,
    convert_to_fp8,
    convert_to_mxfp8,
    unpacked,
)
from nexus.training.mixed_precision.conversion import get_hidden_weights
from nexus.training.optimizers import AdamW
from nexus_bench.workloads.decoder import Decoder
from tests.support.quantization import (
    compute_relative_error,
    generate_heavy_tailed,
    run_forward_backward,
)

CONVERTERS = [convert_to_fp8, convert_to_mxfp8, convert_to_fp4]
TOKENS = torch.arange(60).view(4, 15) * 7 % 50


def build_decoder(layers=2, tied=False):
    torch.manual_seed(0)
    return Decoder(layers, width=32, heads=2, vocab_size=50, tied=tied)


def compute_gradients(model):
    model(TOKENS).square().mean().backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("tied", [False, True])
def test_all_but_the_head_is_converted_in_place(tied):
    model = build_decoder(tied=tied)
    before, calls = list(model.parameters()), []
    model.blocks[0].mlp.up.register_forward_hook(lambda *_: calls.append(1))
    assert convert_to_fp8(model, fp8_format=FP8Format.E4M3) is model
    assert all(a is b for a, b in zip(model.parameters(), before, strict=True))
    assert type(model.blocks[1].mlp.down) is FP8Linear
    assert str(account_of(model)) == (
        "Converted 14 of 15 layers, 0 without master weights.\n"
        "head: it is the head (convert_head=True converts it)"
    )
    assert 0 < compute_relative_error(model(TOKENS), build_decoder(tied=tied)(TOKENS)) < 0.05
    assert calls == [1]


def test_weight_tying_is_preserved_and_a_tied_embedding_is_not_quantized():
    model = build_decoder(tied=True)
    first, second = (block.mlp.up for block in model.blocks)
    second.weight = first.weight
    report = account_of(convert_to_mxfp8(model, master_weights=False, convert_head=True))
    assert model.head.weight is model.embedding.weight
    assert second.weight is first.weight
    assert set(report.converted) - set(report.quantized) == {"head"}


def test_a_filter_and_patterns_choose_the_layers():
    model = convert_to_fp8(
        build_decoder(layers=11),
        keep_wide=["blocks.1", "mlp.*e"],
        filter=lambda name, layer: "attention" not in name and layer.in_features == 32,
    )
    report = account_of(model)
    assert report.converted == [f"blocks.{i}.mlp.up" for i in range(11) if i != 1]
    assert report.skipped["blocks.0.mlp.gate"] == "it matches keep_wide"
    assert report.skipped["blocks.0.mlp.down"] == "the filter rejected it"


@pytest.mark.parametrize(("layers", "skipped_blocks"), [(2, set()), (4, {3}), (12, {10, 11})])
def test_fp4_keeps_the_last_blocks_in_high_precision(layers, skipped_blocks):
    skipped = account_of(convert_to_fp4(build_decoder(layers))).skipped
    assert {int(name.split(".")[1]) for name in skipped if name != "head"} == skipped_blocks


def test_head_is_detected_in_plain_models():
    def get_converted_names(*layers):
        return account_of(convert_to_fp8(nn.Sequential(*layers))).converted

    assert get_converted_names(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)) == ["0"]
    assert get_converted_names(nn.Linear(4, 4)) == ["0"]
    assert len(get_converted_names(*build_decoder().blocks)) == 14
    unordered = nn.ModuleDict({"lm_head": nn.Linear(4, 2), "body": nn.Linear(4, 4)})
    assert account_of(convert_to_fp8(unordered)).converted == ["body"]
    assert type(convert_to_fp8(nn.Linear(4, 4))) is FP8Linear


@pytest.mark.parametrize("master_weights", [True, False])
def test_gpt2_conv1d_is_quantized(master_weights):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_positions=16, n_embd=32, n_layer=1, n_head=2)
    model = convert_to_mxfp8(transformers.GPT2LMHeadModel(config), master_weights=master_weights)
    report, conv = account_of(model), model.transformer.h[0].mlp.c_fc
    assert (len(report.converted), list(report.skipped)) == (4, ["lm_head"])
    linear = MXFP8Linear(32, 128)
    linear.load_state_dict({"weight": unpacked(conv.weight).T, "bias": conv.bias})
    x, gradient = generate_heavy_tailed(9, 32), generate_heavy_tailed(9, 128)
    output, input_grad, weight_grad = run_forward_backward(conv, x, gradient)
    assert_close((output, input_grad, weight_grad.T), run_forward_backward(linear, x, gradient))
    assert model(TOKENS, labels=TOKENS).loss.isfinite()


def test_torch_encoder_is_quantized_in_eval_mode_and_attention_is_reported():
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
    model = convert_to_fp4(nn.TransformerEncoder(layer, 2))
    report = account_of(model)
    assert report.converted == [f"layers.{i}.linear{j}" for i in (0, 1) for j in (1, 2)]
    assert list(report.skipped)[:2] == ["layers.0.self_attn", "layers.0.self_attn.out_proj"]
    x, padding = generate_heavy_tailed(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    training_output = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        assert (
            compute_relative_error(model.eval()(x, src_key_padding_mask=padding), training_output)
            < 1e-3
        )


def test_customized_linear_layers_are_skipped_and_reported():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    patched = nn.Linear(4, 4)
    patched.forward = torch.sin
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    hooked = nn.utils.spectral_norm(nn.Linear(4, 4))
    model = nn.Sequential(nn.Linear(4, 4), Doubled(4, 4), patched, normed, hooked)
    assert list(account_of(convert_to_fp8(model)).skipped) == ["1", "2", "3", "4"]


def test_forward_pass_reports_a_layer_whose_weight_is_read_directly():
    model = convert_to_fp8(build_decoder(layers=1))
    mlp = model.blocks[0].mlp
    mlp.forward = lambda x: mlp.down(mlp.gate(x) * (x @ mlp.up.weight.T))
    report = account_of(model, lambda: model(TOKENS))
    assert len(report.converted) == 6
    assert "never called" in report.skipped["blocks.0.mlp.up"]


def inspect_tensor_parallel_layers(name):
    options = {"precision": PrecisionConfig(name), "tensor_parallel": TensorParallelConfig(2)}
    model = apply_recipe(
        build_decoder(), Recipe(lambda model: AdamW(model.parameters()), **options)
    ).model
    return len(get_hidden_weights(model)), account_of(model).skipped["head"]


def test_tensor_parallelism_hides_no_layer(ranks):
    assert ranks.run(2, inspect_tensor_parallel_layers, "bf16")[0][0] == 14
    assert ranks.run(2, inspect_tensor_parallel_layers, "fp8")[0] == (
        14,
        "it is the head (convert_head=True converts it)",
    )


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (partial(nn.Conv2d, 1, 1, 1), {}, "Conv2d has no nn.Linear"),
        (build_decoder, {"filter": lambda *_: False}, "15 because the filter"),
        (build_decoder, {"keep_wide": "mpl"}, "'mpl' matches no layer"),
        (lambda: convert_to_fp4(build_decoder()), {}, "14 because it is in low precision already"),
        (partial(nn.MultiheadAttention, 4, 1), {}, "projects inside one function"),
    ],
)
def test_conversion_without_a_convertible_layer_is_rejected(model, options, message):
    with pytest.raises(ValueError, match=message):
        convert_to_fp8(model(), **options)


@pytest.mark.parametrize("master_weights", [True, False])
@pytest.mark.parametrize("convert", CONVERTERS)
def test_state_dict_round_trips_through_an_unconverted_model(convert, master_weights):
    model, baseline, file = (
        convert(build_decoder(), master_weights=master_weights),
        build_decoder(),
        io.BytesIO(),
    )
    torch.save(model.state_dict(), file)
    file.seek(0)
    baseline.load_state_dict(torch.load(file, weights_only=True))
    other = convert(Decoder(2, 32, 2, 50, tied=False), master_weights=master_weights)
    other.load_state_dict(baseline.state_dict())
    assert torch.equal(other(TOKENS), model(TOKENS))
    assert torch.equal(copy.deepcopy(model)(TOKENS), model(TOKENS))


@pytest.mark.parametrize("policy", ["all", "heavy_ops"])
@pytest.mark.parametrize("convert", CONVERTERS)
def test_checkpointing_changes_no_gradient(convert, policy):
    model = convert(build_decoder())
    apply_selective_checkpointing(model, SelectiveCheckpointConfig(policy=policy))
    assert all(
        map(torch.equal, compute_gradients(model), compute_gradients(convert(build_decoder())))
    )


def compute_sharded_gradients(convert, master_weights):
    model = wrap_model_fsdp2(convert(build_decoder(), master_weights=master_weights), FSDP2Config())
    with pytest.raises(ValueError, match="convert before sharding"):
        convert(wrap_model_fsdp2(build_decoder(), FSDP2Config()), master_weights=False)
    return [gradient.full_tensor() for gradient in compute_gradients(model)]


@pytest.mark.parametrize("master_weights", [True, False])
@pytest.mark.parametrize("convert", CONVERTERS)
def test_sharding_changes_no_gradient(ranks, convert, master_weights):
    sharded, _ = ranks.run(2, compute_sharded_gradients, convert, master_weights)
    assert_close(
        sharded, compute_gradients(convert(build_decoder(), master_weights=master_weights))
    )


@pytest.mark.parametrize("master_weights", [True, False])
@pytest.mark.parametrize("name", ["fp8", "mxfp8", "fp4", "mxfp4"])
def test_low_precision_recipe_reduces_the_loss(name, master_weights):
    precision = PrecisionConfig(name, master_weights)
    recipe = Recipe(lambda model: AdamW(model.parameters(), lr=0.01), precision=precision)
    step = apply_recipe(build_decoder(layers=1), recipe)
    weight = step.model.blocks[0].mlp.up.weight
    before, losses = unpacked(weight).clone(), [step((TOKENS, TOKENS)).loss for _ in range(12)]
    assert losses[-1] < 0.7 * losses[0]
    assert compute_relative_error(unpacked(weight), before) > 0.5
    assert len(account_of(step.model).quantized) == (0 if master_weights else 7)


@pytest.mark.slow
@pytest.mark.parametrize("master_weights", [True, False])
@pytest.mark.parametrize("convert", CONVERTERS)
def test_a_whole_model_is_one_graph_under_autocast(convert, master_weights):
    torch.compiler.reset()
    model = convert(build_decoder(layers=1), master_weights=master_weights)
    compiled = torch.compile(copy.deepcopy(model), backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        losses = [variant(TOKENS).float().square().mean() for variant in (model, compiled)]
    assert_close(*losses)
    losses[1].backward()
    assert all(parameter.grad.isfinite().all() for parameter in compiled.parameters())


def test_bf16_without_master_weights_keeps_batch_norm_statistics_in_fp32():
    model, precision = (
        nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)),
        PrecisionConfig("bf16", False),
    )
    precision.apply(model, torch.device("cpu"))
    with precision.autocast(torch.device("cpu")):
        model(generate_heavy_tailed(3, 4)).sum().backward()
    assert model[1].weight.grad.dtype == torch.bfloat16
    assert model[1].running_var.dtype == torch.float32


def test_precision_name_and_layer_options_must_match():
    with pytest.raises(ValueError, match="mxfp4 takes layers such as"):
        PrecisionConfig("mxfp4", layers=FP4Config(use_microscaling=False))
    with pytest.raises(ValueError, match="bf16 converts no layer"):
        PrecisionConfig("bf16", convert_head=True)
