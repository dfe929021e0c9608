"""The check that decides whether a model may train on packed rows."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from nexus_bench.errors import InputError
from nexus_bench.harness.preflight.token_isolation import DependencyProbe
from tests.support.data_samples import (
    generate_chats,
    prepare_workload,
    save_tiny_model,
    write_lines,
)
from tests.support.export_models import build_model

EXPERTS = {"num_local_experts": 4}
ISOLATING = {
    "llama": {},
    "gpt2": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "head_dim": 16},
    "mixtral": EXPERTS,
}
LEAKING = {
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "mamba": {},
    "bloom": {},
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"],
        "mlp_only_layers": [0, 1],
        "head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
}


class GatedMixer(nn.Module):
    """Adds `mix` of the hidden states through a gate that starts at zero."""

    def __init__(self, mix):
        super().__init__()
        self.embedding, self.head, self.mix = nn.Embedding(67, 8), nn.Linear(8, 67), mix
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, input_ids, position_ids=None):
        hidden = self.embedding(input_ids)
        return self.head(hidden + self.gate.tanh() * self.mix(self, hidden))


def add_previous_token(module, hidden):
    return 1e-12 * F.pad(hidden, (0, 0, 1, -1))


def drop_tokens_over_capacity(module, hidden):
    assignments = F.one_hot(hidden.argmax(-1), 8)
    queue_lengths = (assignments.cumsum(1) * assignments).sum(-1, keepdim=True)
    return hidden * (queue_lengths <= 24) if module.training else hidden


@pytest.mark.parametrize("weight_scale", [1, 1e-6, 0])
@pytest.mark.parametrize("model_type", ISOLATING | LEAKING)
def test_result_is_independent_of_the_weight_scale(model_type, weight_scale):
    model = build_model(model_type, **(ISOLATING | LEAKING)[model_type])
    for parameter in model.parameters():
        parameter.data *= weight_scale
    probe = DependencyProbe(model, 67)
    assert probe.isolates_packed_examples(64) == (model_type in ISOLATING)
    assert probe.is_causal()


@pytest.mark.parametrize(
    ("mix", "expected"),
    [(add_previous_token, False), (drop_tokens_over_capacity, False), (lambda _, x: x, True)],
)
def test_leak_behind_a_zero_gate_is_found(mix, expected):
    torch.manual_seed(0)
    assert DependencyProbe(GatedMixer(mix), 67).isolates_packed_examples(64) == expected


def test_probe_leaves_the_model_and_the_rng_unchanged():
    model = build_model("gpt2")
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    rng_state = torch.get_rng_state()
    assert DependencyProbe(model, 67).isolates_packed_examples(16)
    assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_preparation_uses_the_probe(tmp_path):
    write_lines(tmp_path / "chats.jsonl", generate_chats(40))
    save_tiny_model(tmp_path / "hybrid", "lfm2", num_key_value_heads=2, **LEAKING["lfm2"])
    assert not prepare_workload(tmp_path, model="hf:hybrid", data="chats.jsonl", seq_len=32).packed
    save_tiny_model(tmp_path / "encoder", "bert", initializer_range=1e-6)
    with pytest.raises(InputError, match="not a causal language model"):
        prepare_workload(tmp_path, model="hf:encoder", data="synthetic")
