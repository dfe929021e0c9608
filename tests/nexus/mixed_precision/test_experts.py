"""Precision, FLOPs and the head of real mixture-of-experts and PEFT models."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from nexus._torch import OperatorMode
from nexus.training import Objective, Recipe, apply_recipe
from nexus.training._utils.outer_layers import find_outer_layers
from nexus.training._utils.weight_layouts import WeightLayout, get_weight_layout
from nexus.training.gradient_methods import SelectiveCheckpointConfig, flop_counter
from nexus.training.mixed_precision import PrecisionConfig, account_of, convert_to_fp8
from nexus.training.optimizers import Muon, muon_groups
from tests.support.jobs import create_small_job, estimate_in_process, measure_in_process

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

TOKENS = torch.arange(32).view(2, 16) * 7 % 50
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "mixtral": _LOCAL_EXPERTS,
    "gpt_oss": _LOCAL_EXPERTS,
    "granitemoe": _LOCAL_EXPERTS,
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20},
    "deepseek_v3": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    | {"moe_intermediate_size": 16, "first_k_dense_replace": 0, "q_lora_rank": 16}
    | {"kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
}
each_family = pytest.mark.parametrize("family", FAMILIES)


def build_model(family, device="cpu", **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 8}
    options = sizes | heads | {"pad_token_id": None} | FAMILIES.get(family, {}) | options
    config = transformers.AutoConfig.for_model(family, use_cache=False, **options)
    return transformers.AutoModelForCausalLM.from_config(config).to(device)


def compute_loss(model, tokens):
    return model(tokens, labels=tokens).loss


class MatmulDtypes(OperatorMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def dispatch_operator(self, op, args, kwargs):
        if "grouped_mm" in str(op):
            self.dtypes |= {args[0].dtype, args[1].dtype}
        return op(*args, **kwargs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("family", "precision"),
    [*((family, "bf16") for family in FAMILIES), ("gpt_oss", "fp16"), ("qwen3_moe", "fp8")],
)
def test_expert_matmuls_use_the_autocast_dtype(family, precision, device):
    recipe = Recipe(partial(Muon, lr=0.01), precision=PrecisionConfig(precision))
    step = apply_recipe(build_model(family, device), recipe, objective=Objective(compute_loss))
    with MatmulDtypes() as mode:
        first = step(TOKENS.to(device)).loss
    assert mode.dtypes == {recipe.precision.dtype}
    assert_close(first.cpu(), compute_loss(build_model(family), TOKENS), atol=0.02, rtol=0)


def test_unaligned_grouped_matmul_equals_separate_matmuls():
    inputs, weights = torch.randn(6, 12, requires_grad=True), torch.randn(2, 12, 20)
    offsets = torch.tensor([2, 6], dtype=torch.int32)
    with PrecisionConfig("bf16").autocast(inputs.device):
        actual = F.grouped_mm(inputs, weights, offs=offsets)
        expected = torch.cat([inputs[:2] @ weights[0], inputs[2:] @ weights[1]])
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in (actual, expected)))
    assert F.grouped_mm(inputs, weights, offs=offsets).dtype == torch.float32


@pytest.mark.parametrize("policy", ["all", "heavy_ops"])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_checkpointing_changes_no_expert_update(family, policy):
    def train_once(checkpointing):
        model = build_model(family)
        recipe = Recipe(Muon, precision=PrecisionConfig("bf16"), checkpointing=checkpointing)
        apply_recipe(model, recipe, objective=Objective(compute_loss))(TOKENS)
        return model.state_dict()

    expected = train_once(None)
    assert_close(train_once(SelectiveCheckpointConfig(policy=policy)), expected, rtol=0, atol=0)


@each_family
def test_grouped_flops_equal_those_of_a_loop_over_experts(family):
    def count_flops(implementation):
        model = build_model(family)
        model.set_experts_implementation(implementation)
        with flop_counter() as counter:
            compute_loss(model, TOKENS).backward()
        return counter.get_total_flops()

    assert count_flops("grouped_mm") == count_flops("eager")


@pytest.mark.parametrize("family", [*FAMILIES, "jamba"])
def test_conversion_reports_every_matrix_and_skips_routers(family):
    model = convert_to_fp8(build_model(family), keep_wide="experts")
    report = account_of(model)
    named = {name.removesuffix(".weight") for name in (*report.converted, *report.skipped)}
    for name, weight in model.named_parameters():
        if weight.ndim >= 2 and "embed" not in name and not name.endswith("bias"):
            assert name.removesuffix(".weight") in named
    assert not [name for name in report.converted if name.endswith(("router", ".gate"))]


@pytest.mark.parametrize("precision", [pytest.param("fp32", marks=pytest.mark.slow), "fp8"])
@pytest.mark.slow
def test_suite_counts_and_names_experts(tmp_path, precision):
    build_model("mixtral", vocab_size=256).save_pretrained(tmp_path)
    job = create_small_job("memory", model=f"hf:{tmp_path}", precision=precision, optimizer="muon")
    measured, traced = measure_in_process(job), estimate_in_process(job)
    assert measured.memory.flops == traced.memory.flops
    for outcome in (measured, traced):
        is_named = "layers.*.mlp.experts.down_proj" in outcome.code_path.get("not quantized", "")
        assert is_named == (precision == "fp8")


def test_gpt_oss_experts_have_a_stacked_transposed_layout():
    model = build_model("gpt_oss")
    hidden, mlp = set(muon_groups(model)[0]["params"]), model.model.layers[0].mlp
    assert get_weight_layout(mlp.experts.down_proj) is WeightLayout.STACKED_TRANSPOSED
    assert {mlp.router.weight, mlp.experts.gate_up_proj} <= hidden
    assert hidden.isdisjoint({mlp.experts.gate_up_proj_bias, mlp.experts.down_proj_bias})


ADAPTERS = {
    "lora": {"target_modules": ["up_proj", "lm_head", "embed_tokens"]},
    "dora": {"target_modules": ["up_proj", "lm_head"], "use_dora": True},
    "copies": {"target_modules": ["up_proj"], "modules_to_save": ["lm_head", "embed_tokens"]},
    "tokens": {"target_modules": ["up_proj"], "trainable_token_indices": [1, 2]},
}


class PlainModel(nn.Module):
    """It has no `get_output_embeddings`, so only its position makes `lm_out` the head."""

    def __init__(self):
        super().__init__()
        self.embed_tokens, self.up_proj = nn.Embedding(50, 8), nn.Linear(8, 8)
        self.lm_out = nn.Linear(8, 50)

    def forward(self, tokens):
        return self.lm_out(self.up_proj(self.embed_tokens(tokens)))


def assert_outer_layers_are_excluded(model, head_name):
    modules = list(model.named_modules(remove_duplicate=False))
    embeddings, heads, _ = find_outer_layers(model)
    assert heads == {module for name, module in modules if head_name in name}
    assert embeddings == {module for name, module in modules if "embed_tokens" in name}
    hidden = set(muon_groups(model)[0]["params"])
    for name, weight in model.named_parameters():
        is_outer = head_name in name or "embed_tokens" in name
        assert (weight in hidden) == (weight.ndim == 2 and not is_outer), name
    converted = account_of(convert_to_fp8(model)).converted
    assert converted
    assert not [name for name in converted if head_name in name]


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_outer_layers_are_found_through_peft(adapter, tied):
    model = build_model("llama", tie_word_embeddings=tied)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, **ADAPTERS[adapter]))
    assert_outer_layers_are_excluded(nn.ModuleDict({"module": torch.compile(model)}), "lm_head")


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["up_proj", "lm_out", "embed_tokens"]},
        {"target_modules": ["up_proj"], "modules_to_save": ["lm_out"]},
    ],
)
def test_undeclared_head_is_found_through_peft(options):
    model = peft.get_peft_model(PlainModel(), peft.LoraConfig(r=4, **options))
    assert_outer_layers_are_excluded(model, "lm_out")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_lora_on_experts_trains_and_is_named_as_unconverted():
    config = peft.LoraConfig(r=4, target_modules=[], target_parameters=["experts.down_proj"])
    model = peft.get_peft_model(build_model("mixtral"), config)
    recipe = Recipe(Muon, precision=PrecisionConfig("fp8", master_weights=False))
    step = apply_recipe(model, recipe, objective=Objective(compute_loss))
    with MatmulDtypes() as mode:
        losses = [step(TOKENS).loss for _ in range(3)]
    assert (mode.dtypes, bool(losses[-1] < losses[0])) == ({torch.bfloat16}, True)
    assert not [name for name in account_of(model).converted if "lora" in name]
