"""Every combination of parallelisms matches single-process losses, gradients and weights."""

from functools import partial

import pytest
import torch
from torch import nn

from nexus.training import CompileConfig, Recipe, SelectiveCheckpointConfig, Switches
from nexus.training.optimizers import SOAP, AdamW, Lion, Muon, Prodigy, ScheduleFreeAdamW, Sophia
from tests.support.parallel_training import (
    MESHES,
    VOCAB_SIZE,
    assert_matches_single_process,
    build_decoder,
    build_hf_model,
    build_model_and_step,
    build_sgd,
    make_batch,
    make_zero_options,
    parametrize_meshes,
)

slow = partial(pytest.param, marks=pytest.mark.slow)
MAIN_MESHES = ["cp", "tp", "1f1b", "pp tp", "fsdp2 tp", "fsdp2 cp tp", "zero++ cp tp"]


@parametrize_meshes("cp 3", "tp", "1f1b", "ddp pp", "fsdp2 cp", "fsdp2 tp", "zero++ cp tp")
def test_mesh_matches_single_process(ranks, mesh):
    assert_matches_single_process(ranks, *MESHES[mesh])


@parametrize_meshes("pp tp", slow=[*MAIN_MESHES, "ddp pp", "pp cp"])
def test_tied_weights_match_single_process(ranks, mesh):
    assert_matches_single_process(ranks, *MESHES[mesh], partial(build_decoder, tied=True))


class Encoder(nn.Module):
    """torch's built-in layers, with learned positions as a parameter of the root module."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB_SIZE, 8)
        self.position = nn.Parameter(torch.zeros(16, 8))
        layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
        self.head = nn.Linear(8, VOCAB_SIZE)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        x = self.embedding(tokens) + self.position[: tokens.shape[1]]
        return 8 * self.head(self.encoder(x, mask, is_causal=True))


def test_pipelined_transformer_encoder_matches_single_process(ranks):
    assert_matches_single_process(ranks, *MESHES["1f1b"], Encoder)


def build_partly_frozen_model():
    model = build_decoder(tied=True)
    for module in (model.embedding, model.blocks[0], model.blocks[2].mlp.up):
        module.requires_grad_(False)
    return model


@parametrize_meshes(slow=[*MAIN_MESHES, "ddp pp"])
def test_frozen_layers_match_single_process(ranks, mesh):
    assert_matches_single_process(ranks, *MESHES[mesh], build_partly_frozen_model)


@pytest.mark.parametrize("policy", ["heavy_ops", slow("all"), slow("alternate")])
@parametrize_meshes("fsdp2 cp tp", "gpipe", slow=["cp 3", "tp", "pp cp"])
def test_checkpointing_matches_single_process(ranks, mesh, policy):
    world_size, options = MESHES[mesh]
    checkpointing = SelectiveCheckpointConfig(policy)
    assert_matches_single_process(ranks, world_size, {**options, "checkpointing": checkpointing})


@parametrize_meshes(slow=MAIN_MESHES)
def test_runtime_switches_match_single_process(ranks, mesh):
    switches = Switches(set_to_none=False, inference_mode=True)
    assert_matches_single_process(ranks, *MESHES[mesh], switches=switches)


@parametrize_meshes(slow=["cp", "tp", "gpipe"])
def test_compiled_model_matches_single_process(ranks, mesh):
    world_size, options = MESHES[mesh]
    assert_matches_single_process(
        ranks, world_size, {**options, "compile": CompileConfig()}, steps=1
    )


def build_optimizer(optimizer_class, kwargs, model):
    return optimizer_class(model if optimizer_class is Muon else model.parameters(), **kwargs)


# A large epsilon keeps rounding errors in the smallest gradients from becoming full-size updates.
OPTIMIZERS = {
    "torch": (torch.optim.AdamW, {"lr": 0.01, "eps": 1e-4, "fused": True}),
    "adamw": (AdamW, {"lr": 0.01, "eps": 1e-4}),
    "lion": (Lion, {"lr": 1e-4}),
    "muon": (Muon, {"lr": 0.01, "eps": 1e-4, "product_dtype": "float32"}),
    "prodigy": (Prodigy, {"d0": 1e-3, "eps": 1e-4, "d_coef": 10}),
    "schedule_free": (ScheduleFreeAdamW, {"lr": 0.01, "eps": 1e-4}),
    # Eigenbases of rank-deficient factors depend on rounding. test_training_step.py covers them.
    "soap": (SOAP, {"lr": 0.01, "eps": 1e-2, "max_precond_dim": 24}),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@parametrize_meshes(slow=MAIN_MESHES)
def test_every_optimizer_matches_single_process(ranks, mesh, name):
    optimizer, tied = partial(build_optimizer, *OPTIMIZERS[name]), partial(build_decoder, tied=True)
    assert_matches_single_process(ranks, *MESHES[mesh], tied, 2e-3, steps=3, optimizer=optimizer)


@pytest.mark.parametrize("name", ["prodigy", "muon"])
def test_pipelined_prodigy_and_muon_match_single_process(ranks, name):
    optimizer = partial(build_optimizer, *OPTIMIZERS[name])
    assert_matches_single_process(
        ranks, *MESHES["gpipe"], tolerance=1e-3, steps=3, optimizer=optimizer
    )


@parametrize_meshes("tp", slow=["tp 4"])
def test_tensor_parallel_sophia_matches_single_process(ranks, mesh):
    """Only tensor parallelism is exact: ranks with different tokens sample different labels."""
    assert_matches_single_process(
        ranks, *MESHES[mesh], optimizer=partial(build_optimizer, Sophia, {})
    )


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["zero++ cp", "zero++ tp", "zero++ cp tp"])
def test_quantized_collectives_stay_close(ranks, mesh):
    world_size, options = MESHES[mesh]
    quantized = make_zero_options(quantized=True, gradient_bits=8, ranks_per_node=2)
    assert_matches_single_process(ranks, world_size, options | quantized, tolerance=0.15, steps=1)


def build_lora_model(task):
    import peft

    config = peft.LoraConfig(r=2, target_modules="all-linear", task_type=task)
    return peft.get_peft_model(build_hf_model(), config)


@pytest.mark.parametrize("task", ["CAUSAL_LM", None])  # the suite sets no task type
@parametrize_meshes(slow=["cp", "gpipe"])
def test_lora_matches_single_process(ranks, mesh, task):
    assert_matches_single_process(
        ranks, *MESHES[mesh], partial(build_lora_model, task), tolerance=3e-4
    )


def _compute_packed_losses(options):
    _, step = build_model_and_step(build_hf_model, Recipe(build_sgd, **options))
    tokens, targets = make_batch(5, 12, 0)
    packed = {"input_ids": tokens, "position_ids": (torch.arange(12) % 5).expand(5, -1)}
    packed["use_cache"] = False
    return [step((packed, targets)).loss.item() for _ in range(2)]


@parametrize_meshes(slow=["tp", "gpipe"])
def test_packed_sequences_match_single_process(ranks, mesh):
    world_size, options = MESHES[mesh]
    for losses in ranks.run(world_size, _compute_packed_losses, options):
        assert losses == pytest.approx(_compute_packed_losses({}), rel=1e-5)


@parametrize_meshes(slow=["cp", "tp", "gpipe", "fsdp2 tp", "fsdp2 cp tp", "pp tp"])
@pytest.mark.parametrize(
    "model",
    [
        partial(build_hf_model, "Llama"),
        partial(build_hf_model, "Llama", attention_bias=True, mlp_bias=True),
        partial(build_hf_model, "Qwen3", tie_word_embeddings=True),  # a norm inside each head
    ],
    ids=["llama", "biases", "qwen3"],
)
def test_hf_models_match_single_process(ranks, mesh, model):
    assert_matches_single_process(ranks, *MESHES[mesh], model, tolerance=3e-4)
