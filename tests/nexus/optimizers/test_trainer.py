"""Every optimizer, with a nexus schedule, inside Hugging Face's Trainer."""

import pytest
import torch

from nexus.training.optimizers import Sophia
from nexus.training.schedulers import WSDScheduler
from tests.support.optimizers import OPTIMIZERS, each_optimizer

transformers = pytest.importorskip("transformers")


class SophiaTrainer(transformers.Trainer):
    def training_step(self, model, inputs, *args, **kwargs):
        sophia = self.optimizer.optimizer
        if sophia.hessian_due:
            tokens = self._prepare_inputs(inputs)["input_ids"]
            self.accelerator.backward(sophia.sampled_label_loss(model(tokens).logits))
            sophia.update_hessian(tokens=tokens.numel() * self.args.world_size)
        return super().training_step(model, inputs, *args, **kwargs)


@each_optimizer
def test_trainer_reduces_the_loss_and_saves_a_loadable_state(name, tmp_path):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = transformers.LlamaForCausalLM(config)
    optimizer = OPTIMIZERS[name](model if name == "muon" else model.parameters())
    counting = (torch.arange(16)[:, None] + torch.arange(8)) % 16
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=20, save_steps=20, report_to=[], use_cpu=True, disable_tqdm=True
    )
    trainer = (SophiaTrainer if isinstance(optimizer, Sophia) else transformers.Trainer)(
        model,
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in counting],
        optimizers=(optimizer, WSDScheduler(optimizer, 2, 14, 4)),
    )
    before = model(counting, labels=counting).loss
    trainer.train()
    assert model(counting, labels=counting).loss < 0.85 * before
    optimizer.load_state_dict(torch.load(tmp_path / "checkpoint-20/optimizer.pt"))
