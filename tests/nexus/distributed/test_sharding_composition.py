"""Sharding combined with activation checkpointing, low precision and third-party models."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.testing import assert_close

from nexus.training import optimizers
from nexus.training.distributed import FSDP2Config, ZeroPlusPlusOptimizer, wrap_model_fsdp2
from nexus.training.loop import cross_entropy
from nexus.training.mixed_precision import account_of, convert_to_fp8, convert_to_mxfp8
from nexus_bench.harness.probes.collectives import CollectiveCounter
from nexus_bench.workloads.decoder import Decoder
from tests.nexus.distributed import sharded_training as models
from tests.nexus.distributed.sharded_training import (
    VOCAB_SIZE,
    build_seeded,
    build_sgd,
    compute_max_relative_error,
    train_model,
)
from tests.nexus.distributed.zero_builders import (
    PAPER_CONFIG,
    UNQUANTIZED_CONFIG,
    build_zero_training,
)
from tests.support.docs import list_block_texts


def build_decoder():
    return Decoder(2, 32, 2, VOCAB_SIZE, tied=False)


def _measure_fp8_all_gather():
    reference = convert_to_fp8(build_seeded(build_decoder))
    model = wrap_model_fsdp2(build_seeded(build_decoder), FSDP2Config(fp8=True))
    assert account_of(model).converted == account_of(reference).converted
    with CollectiveCounter() as counter:
        cross_entropy(model, models.make_batch(0)).backward()
    cross_entropy(reference, models.make_batch(0)).backward()
    gathered = sum(size for kind, _, size in counter.transfers if kind == "all_gather")
    return compute_max_relative_error(
        models.gather_gradients(model), models.gather_gradients(reference)
    ), gathered


def test_fp8_layers_gather_a_byte_for_each_weight(ranks):
    error, gathered = ranks.run(2, _measure_fp8_all_gather)[0]
    block = (4 * 32 * 32 + 3 * 32 * 96) * (1 + 1 / 128) + 4 * 2 * 32
    assert gathered == (2 * 2 * block + 4 * (2 * VOCAB_SIZE + 2 + 1) * 32) / 2
    assert error < 0.25


def _train_quantized_weights():
    model = wrap_model_fsdp2(convert_to_mxfp8(build_seeded(build_decoder), master_weights=False))
    optimizer = ZeroPlusPlusOptimizer(model.parameters(), optimizers.AdamW, lr=0.01)
    return [step["loss"] for step in train_model(model, optimizer, 4, accumulation=1)]


@pytest.mark.slow
def test_loss_falls_with_quantized_weights(ranks):
    losses = ranks.run(2, _train_quantized_weights)[0]
    assert losses[-1] < losses[0] - 0.2


def _compare_optimizer_with_config():
    config = FSDP2Config("full", mixed_precision=True, activation_checkpointing=True)
    model = wrap_model_fsdp2(build_seeded(), config)
    optimizer = ZeroPlusPlusOptimizer(model.parameters(), torch.optim.AdamW, PAPER_CONFIG, lr=1e-4)
    other = build_zero_training("config", PAPER_CONFIG, mixed_precision=True)[0]
    actual = train_model(model, optimizer)
    assert_close(
        actual, train_model(other, torch.optim.AdamW(other.parameters(), lr=1e-4)), rtol=0, atol=0
    )


def test_zero_optimizer_on_sharded_model_matches_zero_config(ranks):
    ranks.run(4, _compare_optimizer_with_config)


def _run_examples(examples):
    variables = {}
    for example in examples:
        exec(example, variables)
    return models.is_equal_on_all_ranks(models.gather_weights(variables["model"]))


def test_documentation_examples_run_in_order(ranks):
    assert all(ranks.run(2, _run_examples, list_block_texts("sharding.md", "python")))


def _check_zero_optimizer_with_ddp():
    reference, model = (
        build_seeded(build_decoder),
        nn.parallel.DistributedDataParallel(build_seeded(build_decoder)),
    )
    optimizer = ZeroPlusPlusOptimizer(
        model.parameters(), torch.optim.SGD, UNQUANTIZED_CONFIG, lr=0.1
    )
    train_model(model, optimizer)
    train_model(reference, torch.optim.SGD(reference.parameters(), lr=0.1), single_process=True)
    assert_close(models.gather_weights(model.module), models.gather_weights(reference))


def test_redundant_ddp_wrapper_does_not_change_training(ranks):
    ranks.run(2, _check_zero_optimizer_with_ddp)


def build_hf_model(name):
    import peft
    import transformers

    sizes = {"vocab_size": VOCAB_SIZE, "num_hidden_layers": 2, "num_attention_heads": 2}
    if name == "gpt2":
        dropout_rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        return transformers.GPT2LMHeadModel(
            transformers.GPT2Config(n_embd=18, **sizes, **dropout_rates)
        )
    config = transformers.LlamaConfig(hidden_size=20, intermediate_size=27, **sizes)
    model = transformers.LlamaForCausalLM(config)
    if name == "lora":
        lora = peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, lora)
    return model


def _check_hf_models():
    for name in ("gpt2", "llama", "lora"):
        for zero_config, limit in ((None, 1e-4), (UNQUANTIZED_CONFIG, 1e-4), (PAPER_CONFIG, 0.3)):
            reference, model = (build_seeded(lambda: build_hf_model(name)) for _ in range(2))  # noqa: B023
            config = FSDP2Config(
                activation_checkpointing=zero_config is UNQUANTIZED_CONFIG,
                zero_plusplus=zero_config,
            )
            wrap_model_fsdp2(model, config)
            assert sum(isinstance(module, FSDPModule) for module in model.modules()) == 3
            actual, expected = (
                train_model(model, build_sgd(model)),
                train_model(reference, build_sgd(reference), single_process=True),
            )
            assert (
                compute_max_relative_error(actual[1]["gradients"], expected[1]["gradients"]) < limit
            ), (name, zero_config)

    bf16_base = build_seeded(lambda: build_hf_model("lora"))
    for parameter in bf16_base.parameters():
        parameter.data = parameter.data if parameter.requires_grad else parameter.data.bfloat16()
    wrap_model_fsdp2(bf16_base, FSDP2Config(mixed_precision=True, zero_plusplus=PAPER_CONFIG))
    assert (
        compute_max_relative_error(
            train_model(bf16_base, build_sgd(bf16_base), 1)[0]["gradients"],
            expected[0]["gradients"],
        )
        < 0.3
    )

    with torch.device("meta"):
        meta_model = build_hf_model("llama")
    wrap_model_fsdp2(meta_model)
    assert models.gather_weights(meta_model)["lm_head.weight"].std() == pytest.approx(0.02, rel=0.1)
    assert_close(
        meta_model.model.rotary_emb.inv_freq, build_hf_model("llama").model.rotary_emb.inv_freq
    )


@pytest.mark.slow
def test_hf_and_peft_models_match_single_process(ranks):
    pytest.importorskip("peft")
    ranks.run(2, _check_hf_models)
